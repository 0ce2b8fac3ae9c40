default: &default
  policy: MlpPolicy
  n_timesteps: 20000

CartPole-v1: *default

# The defaults solve each of these in seconds. The entries trade time for the last few points.
Pendulum-v1:
  <<: *default
  n_timesteps: 40000
  n_steps: 256
  batch_size: 128

Acrobot-v1:
  <<: *default
  n_timesteps: 300000
  n_envs: 8
  n_steps: 32
  batch_size: 128
  branch_steps: 1
  gamma: 0.98
  ent_coef: lin_0.3

MountainCar-v0:
  <<: *default
  n_timesteps: 75000

# With less discount, hurrying is no longer worth the fuel.
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 120000
  gamma: 0.9998

# Shorter episodes show more terrains, and less discount brings the landing into view.
# Box2D is slow to branch, so a run takes about 20 minutes. docs/results.md has a quick one without groups.
LunarLander-v3:
  <<: *default
  n_timesteps: 36000
  env_kwargs: {max_episode_steps: 400}
  n_envs: 8
  n_steps: 16
  n_epochs: 8
  revisits: 1
  gamma: 0.995
  learning_rate: lin_0.001
  value_learning_rate: lin_0.003

LostSales-v0: *default

# Thousands of starts, each of which has to be visited. Short branches will do, since the critic carries the news.
Maze-v0:
  <<: *default
  n_timesteps: 50000
  branch_steps: 4
  revisits: 1
  n_steps: 256
  batch_size: 128
  gamma: 0.95
  ent_coef: lin_0.2

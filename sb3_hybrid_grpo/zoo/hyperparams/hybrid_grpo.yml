# With no policy, an entry gets the one that suits the observations.
default: &default {}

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
  learn_from: first_action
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

LunarLander-v3: *default

LostSales-v0: *default

# Thousands of starts, each of which has to be visited. Short branches will do, since the critic carries the news.
Maze-v0:
  <<: *default
  n_timesteps: 50000
  learn_from: first_action
  branch_steps: 4
  revisits: 1
  n_steps: 256
  batch_size: 128
  gamma: 0.95
  ent_coef: lin_0.2

Largest-v0:
  policy: CausalLMPolicy
  policy_kwargs: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
  n_timesteps: 3000

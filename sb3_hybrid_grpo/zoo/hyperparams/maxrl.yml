# With no policy, an entry gets the one that suits the observations.
# An entry with a learning rate was tuned with Adam, and with that rate as it is.
default: &default
  n_timesteps: 150000

CartPole-v1: *default

# A random policy seldom gets there in 500 steps, and equal outcomes teach nothing, so training episodes may run longer.
Acrobot-v1:
  <<: *default
  n_timesteps: 250000
  env_kwargs: {max_episode_steps: 1000}
  group_size: 4
  batch_size: 256

# Short episodes make it clearer which actions were to blame.
Pendulum-v1:
  <<: *default
  n_timesteps: 800000
  n_envs: 16
  n_steps: 200
  batch_size: 512
  group_size: 4
  max_episode_steps: 50
  learning_rate: lin_0.003
  desired_kl: 0
  policy_kwargs: dict(optimizer_class=th.optim.Adam)

# The goal takes a sustained push, which gSDE gives and white noise does not.
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 100000
  n_envs: 4
  group_size: 4
  learning_rate: lin_0.002
  desired_kl: 0
  use_sde: true
  policy_kwargs: dict(log_std_init=-1, optimizer_class=th.optim.Adam)

LunarLander-v3:
  <<: *default
  n_timesteps: 1500000
  n_envs: 4
  batch_size: 512
  group_size: 4
  max_episode_steps: 300
  learning_rate: lin_0.002
  desired_kl: 0
  policy_kwargs: dict(optimizer_class=th.optim.Adam)

LostSales-v0:
  <<: *default
  n_timesteps: 1000000
  n_envs: 16
  n_steps: 256
  max_episode_steps: 32
  learning_rate: lin_0.003
  desired_kl: 0
  policy_kwargs: dict(optimizer_class=th.optim.Adam)

Maze-v0: &critic
  n_timesteps: 500000
  n_envs: 8
  critic: true

FrozenLake-v1: &lake
  <<: *critic
  n_timesteps: 150000

FrozenLake8x8-v1: *lake

Largest-v0:
  policy: CausalLMPolicy
  policy_kwargs: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
  n_timesteps: 3000

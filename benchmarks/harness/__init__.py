"""What the scripts share. This file imports nothing, since RLtools' process must stay free of torch."""

# Settings are chosen on seeds below 100.
FIRST_SEED = 400
SEEDS = range(800, 805)
# PPO's defaults, where HybridGRPO's differ.
PPO_SETTINGS = {"learning_rate": 3e-4, "n_steps": 2048, "n_epochs": 10, "ent_coef": 0.0}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Gymnasium's. It has none for Pendulum, and tuned PPO never reaches its −110 on MountainCar.
THRESHOLDS = {
    "CartPole-v1": 475,
    "Pendulum-v1": -200,
    "Acrobot-v1": -100,
    "MountainCar-v0": -115,
    "MountainCarContinuous-v0": 90,
}

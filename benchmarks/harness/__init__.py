"""What the scripts share. This file imports nothing, since RLtools' process must stay free of torch."""

# Settings are chosen on seeds below 100.
FIRST_SEED = 400
# PPO's defaults, where HybridGRPO's differ.
PPO_SETTINGS = {"learning_rate": 3e-4, "n_steps": 2048, "n_epochs": 10, "ent_coef": 0.0}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

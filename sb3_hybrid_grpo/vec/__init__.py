"""Envs as SB3 holds them: their wrappers, their workers, and batches of their observations and masks."""

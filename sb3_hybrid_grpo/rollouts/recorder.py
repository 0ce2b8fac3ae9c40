from sb3_hybrid_grpo.data import Episode

__all__ = ["Episode"]

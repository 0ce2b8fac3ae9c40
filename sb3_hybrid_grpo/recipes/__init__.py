"""The ways of learning. To add an estimator to HybridGRPO, write its file and name it here."""

from sb3_hybrid_grpo.recipes import every_step, first_action, q_critic  # noqa: F401

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.data import Batch

__all__ = ["Batch", "GroupRolloutBuffer"]

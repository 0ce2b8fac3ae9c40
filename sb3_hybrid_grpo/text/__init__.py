"""A language model as the policy. It needs the extra "text"."""

from sb3_hybrid_grpo.errors import needs_extra

with needs_extra("text"):
    from sb3_hybrid_grpo.text.env import TextEnv
    from sb3_hybrid_grpo.text.policy import CausalLMPolicy

__all__ = ["CausalLMPolicy", "TextEnv"]

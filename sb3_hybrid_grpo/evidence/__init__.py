"""``model.evaluate``: the result and the user's controller on the same fresh episodes, and the report of them."""

from sb3_hybrid_grpo.evidence.report import Report

__all__ = ["Report"]

"""Hybrid GRPO, GRPO and MaxRL for Stable-Baselines3. The names below are the public API."""

from pathlib import Path

from sb3_hybrid_grpo import envs, migrations, zoo  # noqa: F401  # Importing envs registers them.
from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.check import BranchingReport, check_branching
from sb3_hybrid_grpo.data import Batch, Episode
from sb3_hybrid_grpo.errors import BranchingError, DivergenceError, OptionError, WorkerError
from sb3_hybrid_grpo.evaluation import PassAtKCallback, evaluate_pass_at_k
from sb3_hybrid_grpo.grpo import GRPO
from sb3_hybrid_grpo.guidance.planner import Planner
from sb3_hybrid_grpo.hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.maths.groups import group_advantages
from sb3_hybrid_grpo.maths.pass_at_k import pass_at_k
from sb3_hybrid_grpo.maxrl import MaxRL
from sb3_hybrid_grpo.plan.plan import Plan
from sb3_hybrid_grpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_hybrid_grpo.simulators.base import Simulator, Transitions
from sb3_hybrid_grpo.simulators.function import FunctionSimulator
from sb3_hybrid_grpo.vec.batched import BatchedVecEnv

migrations.alias_modules()

__version__ = Path(__file__).with_name("version.txt").read_text().strip()

__all__ = [
    "GRPO",
    "Batch",
    "BatchedVecEnv",
    "BranchingError",
    "BranchingReport",
    "CnnPolicy",
    "DivergenceError",
    "Episode",
    "FunctionSimulator",
    "GroupRolloutBuffer",
    "HybridGRPO",
    "MaxRL",
    "MlpPolicy",
    "MultiInputPolicy",
    "OptionError",
    "PassAtKCallback",
    "Plan",
    "Planner",
    "Simulator",
    "Transitions",
    "WorkerError",
    "check_branching",
    "evaluate_pass_at_k",
    "group_advantages",
    "pass_at_k",
    "zoo",
]

"""Which simulator an env gets."""

from typing import Literal

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.classic import ClassicSimulator
from sb3_hybrid_grpo.simulators.snapshot import SnapshotSimulator
from sb3_hybrid_grpo.wrappers import steps_like

SimulatorName = Literal["auto", "snapshot"]


def _steps_plainly(venv: VecEnv) -> bool:
    return steps_like(venv.unwrapped, (DummyVecEnv, SubprocVecEnv))


def has_array_code(venv: VecEnv) -> bool:
    return _steps_plainly(venv) and ClassicSimulator(venv).fits()


def make_simulator(venv: VecEnv, choice: SimulatorName | Simulator, may_reset: bool) -> Simulator:
    """A simulator that has passed its check on this env, or the user's own."""
    if isinstance(choice, Simulator):
        return choice
    if not _steps_plainly(venv):
        raise BranchingError(
            f"{type(venv.unwrapped).__name__} steps its envs in a way of its own, which branches cannot follow."
        )
    if choice == "auto" and has_array_code(venv):
        return ClassicSimulator(venv)
    return SnapshotSimulator(venv, may_reset)


def describe_exactness(exact: bool | None) -> str:
    return {True: "exact", False: "approximate", None: "taken on trust"}[exact]

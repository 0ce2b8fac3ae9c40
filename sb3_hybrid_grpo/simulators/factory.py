"""Which simulator an env gets."""

from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_hybrid_grpo.errors import BranchingError, OptionError, WayOut
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.classic import ClassicSimulator
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.wrappers import steps_like


def _steps_plainly(venv: VecEnv) -> bool:
    return steps_like(venv.unwrapped, (DummyVecEnv, SubprocVecEnv))


def has_array_code(venv: VecEnv) -> bool:
    try:
        VecView(venv)
    except BranchingError:
        return False
    return _steps_plainly(venv) and ClassicSimulator(venv).fits()


def make_simulator(venv: VecEnv, choice: SimulatorName | Simulator, masked: bool, signal_keys: tuple[str, ...]) -> Simulator:
    if (batched := batched_of(venv)) and (isinstance(choice, str) or batched.mode is AutoresetMode.NEXT_STEP):
        raise BranchingError(
            f'{batched.name} is a vector env, which is branched by copying its slots, under learn_from="every_step". '
            "A simulator of your own needs an autoreset mode other than NEXT_STEP."
        ).offering(WayOut.REAL_STEPS)
    if isinstance(choice, Simulator):
        if signal_keys:
            raise OptionError(
                f"Training needs info[{signal_keys[0]!r}] of each step, but the branches of a {type(choice).__name__} have no "
                "infos. Leave out simulator, so that the env itself is branched."
            )
        return choice
    if not _steps_plainly(venv):
        raise BranchingError(
            f"{type(venv.unwrapped).__name__} steps its envs in a way of its own, which branches cannot follow."
        ).offering(WayOut.MODEL, WayOut.REAL_STEPS, WayOut.SUCCESS_CRITIC)
    if choice == "auto" and not masked and not signal_keys and has_array_code(venv):
        return ClassicSimulator(venv)
    return EnvSimulator(venv, choice, masked, signal_keys)


def describe(name: str, method: str, exact: bool | None, reason: str) -> str:
    exactness = {True: "exact", False: "approximate", None: "not proven" if reason else "taken on trust"}[exact]
    return f"{name} is branched through {method} ({exactness})" + (f", because {reason}." if reason else ".")

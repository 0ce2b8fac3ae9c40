"""Branches pass through SB3's VecEnv wrappers, or are refused."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import BranchingError
from tests import user_envs
from tests.branching import SOUND, assert_branches_are_real, wrapped_pendulum
from tests.helpers import branches
from tests.toy_envs import AnySpaces


def frozen_normalize(venv, **options):
    venv = vec_env.VecNormalize(venv, **options)
    venv.reset()
    for _ in range(20):
        venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)]))
    venv.training = False
    return venv


def picture_and_vector():
    return AnySpaces(spaces.Dict(picture=spaces.Box(0, 255, (8, 6, 3), np.uint8), vector=spaces.Box(-1, 4, (2,))), length=11)


STACKS = {
    "normalize, stack": (wrapped_pendulum, lambda venv: vec_env.VecFrameStack(frozen_normalize(vec_env.VecMonitor(venv)), 2)),
    "stack, normalize": (SOUND["CartPole-v1"], lambda venv: frozen_normalize(vec_env.VecFrameStack(venv, 4))),
    "images": (SOUND["MiniGrid obstacles"], lambda venv: vec_env.VecTransposeImage(vec_env.VecFrameStack(venv, 2))),
    "dict": (
        picture_and_vector,
        lambda venv: vec_env.VecFrameStack(frozen_normalize(vec_env.VecTransposeImage(venv), norm_obs_keys=["vector"]), 3),
    ),
    "extracted": (picture_and_vector, lambda venv: vec_env.VecFrameStack(vec_env.VecExtractDictObs(venv, "vector"), 2)),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("workers", [False, True])
def test_a_branch_sees_what_the_vec_wrappers_would_show(name, workers, real_randomness):
    make, wrap = STACKS[name]
    venv = wrap(SubprocVecEnv([make] * 2, start_method="fork") if workers else DummyVecEnv([make] * 2))
    assert_branches_are_real(venv, tolerance=1e-6)
    venv.close()


class Doubling(vec_env.VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return 2 * observations, *rest


class Reversing(DummyVecEnv):
    def step_async(self, actions):
        super().step_async(2 - actions)


def test_a_vec_env_or_wrapper_with_a_step_of_its_own_is_refused():
    for venv in (Doubling(DummyVecEnv([user_envs.Walk])), Reversing([user_envs.Walk])):
        with pytest.raises(BranchingError, match=type(venv).__name__):
            branches(venv, group_size=2).learn(16)

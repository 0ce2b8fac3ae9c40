"""With several envs, the Q critic learns while they step."""

from functools import partial

import gymnasium as gym
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.learners.q_function import QFunction
from sb3_hybrid_grpo.vec.workers import step_during
from tests.helpers import weights

FORKED = partial(SubprocVecEnv, start_method="fork")


class OwnStep(DummyVecEnv):
    calls = 0

    def step(self, actions):
        self.calls += 1
        return super().step(actions)


def trained(kind):
    venv = make_vec_env("CartPole-v1", 4, vec_env_cls=kind)
    return HybridGRPO("MlpPolicy", venv, n_steps=16, seed=0).learn(simulator_steps=320)


def test_workers_are_busy_during_most_replays_and_there_are_no_more_than_with_one_env(monkeypatch):
    venv, lessons, fit = make_vec_env("Pendulum-v1", 8, vec_env_cls=FORKED), [], QFunction.fit

    def noting(critic, lesson, *arguments):
        lessons.append((lesson.targets.size, venv.waiting))
        return fit(critic, lesson, *arguments)

    monkeypatch.setattr(QFunction, "fit", noting)
    HybridGRPO("MlpPolicy", venv, n_steps=8, seed=0).learn(simulator_steps=640)
    venv.close()
    total, hidden = sum(size for size, _ in lessons), sum(size for size, is_busy in lessons if is_busy)
    lessons.clear()
    HybridGRPO("MlpPolicy", gym.make("Pendulum-v1"), n_steps=64, seed=0).learn(simulator_steps=640)
    assert hidden > 0.75 * total and total == pytest.approx(sum(size for size, _ in lessons), rel=0.05)


def test_what_is_learned_does_not_depend_on_how_the_envs_step():
    plain, forked, own = map(trained, (DummyVecEnv, FORKED, OwnStep))
    forked.env.close()
    assert_array_equal(weights(forked.policy), weights(plain.policy))
    assert_array_equal(weights(own.policy), weights(plain.policy))
    assert own.env.calls == 80


def test_a_failure_meanwhile_leaves_the_workers_ready():
    venv = make_vec_env("CartPole-v1", 2, vec_env_cls=FORKED)
    venv.reset()
    with pytest.raises(ZeroDivisionError):
        step_during(venv, [0, 0], (1 / each for each in [0]))
    assert venv.get_attr("render_mode") == ["rgb_array"] * 2
    venv.close()

"""An env that seeds its own generator is branched as the env that it is."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_hybrid_grpo import HybridGRPO, check_branching
from tests.branching import RNG, assert_replay_is_the_same, opened, record_training
from tests.helpers import every_step


class Scenario(gym.Env):
    """Guess each number that is drawn. ``source(env)`` runs at each reset, and gives the function that draws."""

    observation_space, action_space = spaces.Box(0, 1, (21,)), spaces.Discrete(4)

    def __init__(self, source):
        self.source, self.day, self.seeds = source, 0, np.random.SeedSequence(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.day = 0, self.day + 1
        self.draw = self.source(self)
        return np.eye(21, dtype=np.float32)[0], {}

    def step(self, action):
        self.time, number = self.time + 1, self.draw()
        return np.eye(21, dtype=np.float32)[self.time], (action == int(4 * number)) + number / 100, self.time == 20, False, {}


FIXED = {
    "a new generator": lambda env: np.random.default_rng(42).random,
    "np_random": lambda env: gym.Env.reset(env, seed=42) or env.np_random.random,
    "NumPy's global one": lambda env: np.random.seed(42) or np.random.random,
    "Python's global one": lambda env: random.seed(42) or random.random,
    "a seed sequence": lambda env: np.random.default_rng(env.seeds).random,
    "by the day": lambda env: np.random.default_rng(env.day).random,
    "one of five": lambda env: np.random.default_rng(env.np_random.integers(5)).random,
    "one of five, globally": lambda env: np.random.seed(env.np_random.integers(5)) or np.random.random,
}
FRESH = {
    "a drawn seed": lambda env: np.random.default_rng(env.np_random.integers(2**31)).random,
    "spawned": lambda env: np.random.default_rng(env.seeds.spawn(1)[0]).random,
    "spawned by np_random": lambda env: np.random.default_rng(env.np_random.bit_generator._seed_seq.spawn(1)[0]).random,
}


@pytest.mark.parametrize("name", FIXED | FRESH)
@pytest.mark.parametrize("requested", ["snapshot", "replay"])
def test_branches_keep_a_scenario_and_draw_all_else_anew(name, requested):
    venv = DummyVecEnv([lambda: Scenario((FIXED | FRESH)[name])])
    venv.seed(0)
    simulator, actions = opened(venv, requested), np.zeros(2, int)
    venv.reset()
    venv.step(actions[:1])
    simulator.start(list(simulator.snapshot(None)) * 2, 1, RNG)
    one, other = np.float32([simulator.step(np.arange(2), actions).rewards for _ in range(3)]).T.tolist()
    simulator.stop()
    real = [venv.step(actions[:1])[1].item() for _ in range(3)]
    assert len({str(one), str(other), str(real)}) == (1 if name in FIXED else 3)


@pytest.mark.parametrize("name", ["a new generator", pytest.param("NumPy's global one", marks=pytest.mark.slow)])
def test_a_fixed_scenario_is_learned_by_heart(name):
    model = HybridGRPO("MlpPolicy", Scenario(FIXED[name]), learn_from="every_step", seed=0)
    assert model.learn(simulator_steps=30_000).group_size == 2
    draw = FIXED[name](None)
    assert model.predict(np.eye(21)[:20], deterministic=True)[0].tolist() == [int(4 * draw()) for _ in range(20)]


@pytest.mark.parametrize("name", FRESH)
def test_a_seed_sequence_is_saved_and_branches_use_up_none_of_it(name):
    assert check_branching(Scenario(FRESH[name])).method == "snapshots"
    steps = record_training(every_step(Scenario(FRESH[name]), simulator="auto"), 64)
    assert_replay_is_the_same(DummyVecEnv([lambda: Scenario(FRESH[name])]), steps)


def test_the_check_leaves_global_generators_out_of_branch_steps_where_the_env_does_not_draw_from_them(monkeypatch):
    """Seeding them takes longer than a step of a quick env."""
    model, seeds = every_step(Scenario(lambda env: env.np_random.random)).learn(16), []
    monkeypatch.setattr(random.Random, "seed", lambda self, seed: seeds.append(seed))
    model.learn(8, reset_num_timesteps=False)
    assert 0 < len(seeds) < 10

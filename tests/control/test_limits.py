"""``limits``, with and without a controller."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError
from tests.helpers import scalars


class Throttle(gym.Env):
    """Five steps that pay the throttle. Beyond 60% it wears the engine, and each step burns fuel."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(0, 100, (1,))

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time, throttle = self.time + 1, float(action[0])
        info = {"fuel": self.unit * throttle} | ({"wear": throttle - 60} if throttle > 60 else {})
        return np.float32([0]), throttle / 500, False, self.time == 5, info


def throttle_of(model):
    return model.predict(np.float32([0]), episode_start=True, deterministic=True)[0].item()


def steady(observation, percent=10.0):
    return percent


@pytest.mark.parametrize(
    "algorithm, make, options, steps",
    [
        (HybridGRPO, Throttle, {}, 3000),
        pytest.param(
            HybridGRPO, lambda: VecNormalize(make_vec_env(Throttle, 2), norm_obs=False), {}, 3000, marks=pytest.mark.slow
        ),
        (HybridGRPO, Throttle, {"learn_from": "every_step", "group_size": 2, "n_steps": 5, "branch_steps": 5}, 8000),
        (HybridGRPO, lambda: gym.vector.SyncVectorEnv([Throttle] * 4), {"learn_from": "every_step"}, 5000),
        (HybridGRPO, Throttle, {"controller": steady, "tune": ["percent"], "correction": 0}, 1000),
        (HybridGRPO, Throttle, {"controller": steady}, 5000),
        (GRPO, Throttle, {}, 8000),
        (MaxRL, Throttle, {"critic": True}, 5000),
    ],
)
def test_it_ends_a_little_inside_the_limit(algorithm, make, options, steps):
    model = algorithm("MlpPolicy", make(), limits={"fuel": 150}, seed=0, **options).learn(simulator_steps=steps)
    assert 20 < throttle_of(model) <= 30 and model.num_simulator_steps <= 1.05 * steps


@pytest.mark.filterwarnings("ignore:No policy met the limits")
def test_the_episodes_of_branches_steer_the_multiplier_too():
    options = {"learn_from": "every_step", "group_size": 2, "n_steps": 1, "branch_steps": 4}
    model = HybridGRPO("MlpPolicy", Throttle(), limits={"fuel": 150}, learning_rate=0, seed=0, **options)
    costs = model.learn(4)._state.limits["costs"]["fuel"]["episodes"]  # No real episode has ended yet.
    assert len(costs) > 3 and np.mean(costs) == pytest.approx(5 * 50, rel=0.25)


def test_the_unit_of_a_cost_changes_nothing():
    def learned(unit):
        return throttle_of(GRPO("MlpPolicy", Throttle(unit), limits={"fuel": 150 * unit}, seed=0).learn(simulator_steps=1500))

    assert learned(2.0**20) == pytest.approx(learned(2.0**-20), abs=0.01)


def test_a_limit_of_zero_on_a_rare_key_holds_beside_another_and_both_are_logged(tmp_path):
    model = GRPO("MlpPolicy", Throttle(), limits={"wear": 0, "fuel": 450}, seed=0, tensorboard_log=tmp_path)
    assert 35 < throttle_of(model.learn(simulator_steps=5000)) <= 60
    curves = scalars(tmp_path / "GRPO_1")
    assert curves["limits/fuel/limit"][-1][1] == 450 and 0 < curves["limits/fuel/cost"][-1][1] < 450


def test_a_controller_that_breaks_a_limit_gives_way_to_constants_that_earn_less():
    options = {"controller": lambda _, percent=90.0: percent, "tune": "percent", "correction": 0, "seed": 0}
    assert 40 < throttle_of(HybridGRPO("MlpPolicy", Throttle(), limits={"wear": 0}, **options).learn(1000)) <= 60


@pytest.mark.parametrize("options", [{}, {"controller": steady, "tune": "percent", "correction": 0}])
def test_if_nothing_meets_a_limit_the_run_ends_on_the_closest_and_says_so(options):
    model = GRPO("MlpPolicy", Throttle(), limits={"fuel": -1}, seed=0, **options)
    with pytest.warns(UserWarning, match="No policy met the limits.*fuel is .* for a limit of -1"):
        assert throttle_of(model.learn(simulator_steps=2000)) < 5


def test_a_target_is_not_reached_by_breaking_a_limit():
    model = GRPO("MlpPolicy", Throttle(), limits={"fuel": 150}, seed=0).learn(3000, target_return=0.4)
    assert model.num_timesteps >= 3000 and throttle_of(model) <= 30


@pytest.mark.parametrize("options", [{}, {"controller": steady}])
@pytest.mark.parametrize("key, most_steps", [("Fuel", 5), ("smoke", 500)])
def test_a_key_that_the_env_never_reports_is_an_error_that_lists_its_keys(options, key, most_steps):
    model = HybridGRPO("MlpPolicy", Throttle(), limits={key: 1}, seed=0, **options)
    with pytest.raises(OptionError, match=f"limits names '{key}'.*Its keys were: 'fuel'"):
        model.learn(simulator_steps=400)
    assert model.num_simulator_steps <= most_steps


@pytest.mark.parametrize("limits", [{}, {"fuel": "much"}, {"fuel": np.inf}, ["fuel"], 3])
def test_what_is_no_limit_is_refused(limits):
    with pytest.raises(OptionError, match=r"limits=.*a dict from keys of info to numbers"):
        HybridGRPO("MlpPolicy", Throttle(), limits=limits)

"""``tune`` alone, with ``correction=0``."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError
from tests.control.tasks import PID, PIDS_ERROR, Heater, by_itself, by_model, error_of
from tests.helpers import ALGORITHMS


def tuned(controller, tune, env=None, algorithm=HybridGRPO, steps=1500, **options):
    model = algorithm("MlpPolicy", env or Heater(), controller=controller, tune=tune, correction=0, seed=0, **options)
    return model.learn(simulator_steps=steps)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_gives_better_constants_and_no_network_and_counts_every_step(algorithm):
    pid, env = PID(), Heater()
    model = tuned(pid, ["kp", "ki"], env, algorithm)
    assert error_of(model) < PIDS_ERROR / 4 and vars(pid) == vars(PID())
    assert np.array_equal(by_model(model)[0], by_itself(PID(**model.tuned))[0])
    assert (model.controller.kp, model.controller.ki) == (model.tuned["kp"], model.tuned["ki"])
    assert 1200 < env.steps == model.num_simulator_steps <= 1500


def test_a_group_shares_its_seed_and_the_verdict_has_fresh_ones():
    env = Heater()
    tuned(PID(), ["kp"], env)
    seeds = [seed for seed in env.seeds if seed is not None]
    group, verdict = seeds[3:7], seeds[-8:]
    assert len(set(group)) == 1 and verdict[::2] == verdict[1::2] and len(set(verdict)) == 4
    assert all(seeds.count(seed) == 2 for seed in verdict)


def test_a_constant_of_zero_gets_its_size_from_its_effect():
    def controller(observation, bias=0):
        return 0.5 * (330 - observation) + 1e4 * bias

    model = tuned(controller, ["bias"], steps=3000)
    assert model.tuned["bias"] == pytest.approx(0.004, rel=0.3)  # 40% holds 330 K.


def test_a_set_point_in_kelvin_is_tried_in_small_steps():
    class Thermostat:
        target = 320.0

        def __call__(self, observation):
            return 40 + 5 * (self.target - observation)

    assert tuned(Thermostat(), ["target"], steps=800).tuned["target"] == pytest.approx(330, abs=2)


def test_whole_negative_and_array_constants_stay_what_they_are_and_ranges_hold():
    seen = set()

    class Rule:
        notches, slope, offsets = 2, -0.5, np.float32([1, 1])

        def __call__(self, observation):
            assert type(self.notches) is int and self.slope < 0 and self.offsets.shape == (2,)
            type(self).seen.update(self.offsets.tolist())
            return 5 * self.notches + self.slope * (observation - 330) + self.offsets.sum()

    Rule.seen = seen
    model = tuned(Rule(), {"notches": None, "slope": None, "offsets": (0.5, 3)}, steps=3000)
    assert error_of(model) < PIDS_ERROR / 3 and type(model.tuned["notches"]) is int and Rule.notches == 2
    assert len(seen) > 20 and 0.5 <= min(seen) and max(seen) <= 3


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: np.nan, lambda: None])
@pytest.mark.parametrize("n_envs", [1, 4])
def test_a_candidate_that_fails_loses_and_the_users_own_constants_may_not(fault, n_envs):
    def controller(observation, kp=0.5):
        return fault() if kp > 3 else kp * (330 - observation)

    assert 1.5 < tuned(controller, ["kp"], make_vec_env(Heater, n_envs), steps=2000).tuned["kp"] <= 3
    with pytest.raises((ZeroDivisionError, OptionError)):
        tuned(lambda observation, kp=4.0: controller(observation, kp), ["kp"])


def test_a_candidate_that_blows_the_plant_up_loses():
    env = gym.wrappers.TransformReward(Heater(), lambda reward: np.nan if env.unwrapped.kelvin > 345 else reward)
    assert error_of(tuned(PID(), ["kp", "ki"], env)) < PIDS_ERROR / 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_vec_env(Heater, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
        lambda: gym.vector.SyncVectorEnv([Heater] * 3),
        lambda: VecNormalize(make_vec_env(Heater, 2)),
    ],
    ids=["workers", "vector env", "VecNormalize"],
)
def test_members_play_side_by_side(make):
    model = tuned(PID(), ["kp", "ki"], make(), steps=2000)
    model.env.close()
    assert 2000 - by_itself(model.controller)[1] < PIDS_ERROR / 3 and model.num_simulator_steps <= 2100


def test_it_goes_by_the_outcome_that_grpo_is_given():
    model = tuned(PID(), ["kp", "ki"], algorithm=GRPO, reward_funcs=[lambda episode: -episode.actions.sum()])
    assert model.tuned["kp"] < 0.25


def test_a_controller_that_lasts_longer_gets_the_steps_for_its_verdict():
    class Failing(Heater):
        """It ends once it has been cold for three steps."""

        def step(self, action):
            observation, _, _, is_over, info = super().step(action)
            return observation, 1.0, self.time >= 3 and self.kelvin < 315, is_over, info

    assert by_itself(PID(1.5, 0.1), Failing())[1] < 5
    assert by_model(tuned(PID(1.5, 0.1), ["kp", "ki"], Failing(), steps=1000), Failing())[1] == 20


def test_gains_typed_as_0_and_1_take_fractions():
    model = tuned(PID(1, 0), {"kp": (0, 10), "ki": (0, 1)})
    assert 0 < model.tuned["ki"] < 1 and model.tuned["kp"] % 1


def test_what_a_dataclass_works_out_follows_and_a_constant_with_no_effect_is_named():
    @dataclass
    class Standard(PID):
        kp: float = 0.5
        ti: float = 10.0
        unused: float = 1.0

        def __post_init__(self):
            self.ki = self.kp / self.ti

    with pytest.warns(UserWarning, match="A change of unused changed none"):
        model = tuned(Standard(), ["kp", "ti", "unused"])
    assert np.array_equal(by_model(model)[0], by_itself(Standard(**model.tuned))[0]) and model.tuned["ti"] != 10


def test_other_names_keep_what_was_tuned_and_a_narrower_range_holds():
    model = tuned(PID(), ["ki"], steps=800)
    first, model.tune = model.tuned["ki"], ["kp"]
    assert model.learn(simulator_steps=800).tuned["ki"] == model.controller.ki == first != 0.05
    model.tune = {"ki": (0, 0.06)}
    with pytest.warns(UserWarning, match="outside its range"):
        assert model.tuned == {"ki": 0.05}


@pytest.mark.parametrize("n_envs, limits", [(3, None), (1, {"gas": 30})])
def test_a_run_goes_on_with_other_envs_or_limits(n_envs, limits, tmp_path):
    tuned(PID(), ["kp", "ki"], steps=700).save(tmp_path / "model")
    model = HybridGRPO.load(tmp_path / "model", make_vec_env(Heater, n_envs), limits=limits)
    assert error_of(model.learn(simulator_steps=1500, reset_num_timesteps=False)) < PIDS_ERROR / 3

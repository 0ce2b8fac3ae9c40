"""``predict`` with a controller of each kind."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import HybridGRPO, OptionError
from tests.control.tasks import PID, Heater, by_itself, by_model, with_correction
from tests.helpers import ALGORITHMS

SHARED_PID, TOTAL = PID(), 0.0


def through_a_global_object(observation):
    return SHARED_PID(observation)


def through_a_global_number(observation):
    global TOTAL
    TOTAL += 330 - float(observation[0])
    return 0.5 * (330 - float(observation[0])) + 0.05 * TOTAL


def through_a_closure():
    pid = PID()
    return lambda observation: pid(observation)


def through_a_state(observation, state=None):
    state = (state or 0.0) + 330 - float(observation[0])
    return 0.5 * (330 - float(observation[0])) + 0.05 * state, state


class ThroughItsClass:
    errors = []  # noqa: RUF012

    def __call__(self, observation):
        self.errors.append(330 - float(observation[0]))
        return 0.5 * self.errors[-1] + 0.05 * sum(self.errors)


KINDS = [
    ThroughItsClass(),
    PID(),
    PID().__call__,
    through_a_global_object,
    through_a_global_number,
    through_a_closure(),
    through_a_state,
]


@pytest.mark.parametrize("controller", [*KINDS, partial(through_a_global_number), f"{__name__}.SHARED_PID"])
def test_a_new_model_acts_as_the_controller_in_every_episode_and_leaves_it_alone(controller):
    model = HybridGRPO("MlpPolicy", Heater(), controller=controller)
    for seed in (1, 2):
        assert np.array_equal(by_model(model, seed=seed)[0], by_itself(PID(), seed=seed)[0])
    assert SHARED_PID.integral == TOTAL == getattr(controller, "integral", 0) == len(ThroughItsClass.errors) == 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_evaluate_policy_carries_each_envs_memory(algorithm):
    model, venv = algorithm("MlpPolicy", Heater(), controller=PID()), make_vec_env(Heater, 3, seed=5)
    returns, _ = evaluate_policy(model, venv, 3, return_episode_rewards=True)
    assert returns == pytest.approx([by_itself(PID(), seed=seed)[1] for seed in (5, 6, 7)])


def test_a_state_can_be_used_twice_and_an_episode_start_drops_it():
    model, cold = HybridGRPO("MlpPolicy", Heater(), controller=PID()), np.float32([310])
    first, state = model.predict(cold)
    assert [first, model.predict(cold, state)[0], model.predict(cold, state)[0]] == [11, 12, 12]
    assert model.predict(cold, state, np.array([True]))[0] == 11
    with pytest.raises(ValueError, match="as many observations"):
        model.predict(np.float32([[310], [310]]), state)


@pytest.mark.filterwarnings("error")
def test_a_loop_that_drops_the_state_is_warned_of_only_where_it_matters():
    forgetful = HybridGRPO("MlpPolicy", Heater(), controller=lambda observation: 330 - observation)
    assert [forgetful.predict(np.float32([310]))[0] for _ in range(3)] == [20] * 3
    model = HybridGRPO("MlpPolicy", Heater(), controller=PID())
    model.predict(np.float32([310]))
    with pytest.warns(UserWarning, match="got no state"):
        model.predict(np.float32([310]))


def test_later_changes_to_the_users_object_do_not_reach_the_model():
    pid = PID()
    model = HybridGRPO("MlpPolicy", Heater(), controller=pid)
    pid.kp = model.controller.kp = 9.0
    assert type(model.controller) is PID and np.array_equal(by_model(model)[0], by_itself(PID())[0])


def test_the_tuned_copy_keeps_its_memory_when_it_is_read_at_each_step():
    model = HybridGRPO("MlpPolicy", Heater(), controller=PID())
    assert np.array_equal(by_itself(lambda observation: model.controller(observation))[0], by_itself(PID())[0])


def test_a_controller_of_several_arguments_is_refused_with_their_names():
    model = HybridGRPO("MlpPolicy", Heater(), controller=lambda set_point, measurement, *more: 0)
    with pytest.raises(OptionError, match=r"but also needs measurement\."):
        model.learn(simulator_steps=500)


@pytest.mark.parametrize("output, bias, action", [(250, 0, 100), (-3, 0, 0), (250, -9, 90), (40, 0.5, 45), (95, 9, 100)])
def test_the_output_is_clipped_and_then_corrected_by_at_most_the_given_share(output, bias, action):
    model = with_correction(HybridGRPO("MlpPolicy", Heater(), controller=lambda _: output, correction=0.2), [bias])
    assert model.predict(np.float32([300]), deterministic=True)[0] == pytest.approx(action)


@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize("lead, action", [(0, 2), (2.1, 2), (2.3, 0)])
def test_a_discrete_policy_overrules_only_by_more_than_the_bonus(learner, lead, action):
    env = Heater()
    env.action_space = spaces.Discrete(4, start=-1)
    # With a quarter for the three others, the odds are 9 to 1 against each, and log 9 is 2.2.
    model = HybridGRPO("MlpPolicy", env, controller=lambda _: 7, correction=0.25, learner=learner)
    assert with_correction(model, [0, lead, 0, 0]).predict(np.float32([300]), deterministic=True)[0] == action


def test_it_sees_raw_observations_through_normalising_and_stacking_and_after_a_load(tmp_path):
    def wrapped():
        return VecFrameStack(VecNormalize(make_vec_env(Heater, seed=3), clip_obs=1e6), 3)

    venv = wrapped()
    venv.venv.obs_rms.mean[:], venv.venv.obs_rms.var[:], venv.venv.training = 310, 50, False
    HybridGRPO("MlpPolicy", venv, controller=PID()).save(tmp_path / "model")
    venv.seed(3)
    assert evaluate_policy(HybridGRPO.load(tmp_path / "model"), venv, 1)[0] == pytest.approx(by_itself(PID(), seed=3)[1])


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_sb3_model_acts_as_in_its_own_env_also_after_a_load(algorithm, tmp_path):
    own = VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1", seed=0), 2))
    expert = algorithm("MlpPolicy", own, seed=0, **{"n_steps": 64} if algorithm is PPO else {}).learn(64)
    HybridGRPO("MlpPolicy", "Pendulum-v1", controller=expert).save(tmp_path / "model")
    own.training = False
    own.seed(4)
    model = HybridGRPO.load(tmp_path / "model")
    ours = evaluate_policy(model, make_vec_env("Pendulum-v1", seed=4), 1)[0]
    assert ours == pytest.approx(evaluate_policy(expert, own, 1)[0], rel=1e-4) and type(model.controller) is algorithm


def test_dict_observations_reach_it_as_dicts():
    space = spaces.Dict({"kelvin": Heater.observation_space, "mode": spaces.Discrete(2)})

    def make():
        return gym.wrappers.TransformObservation(Heater(), lambda kelvin: {"kelvin": kelvin, "mode": 1}, space)

    model = HybridGRPO("MultiInputPolicy", make(), controller=lambda seen: seen["mode"] * (330 - seen["kelvin"]), seed=0)
    before = evaluate_policy(model, Monitor(make()), 2)[0]
    assert evaluate_policy(model.learn(simulator_steps=1200), Monitor(make()), 2)[0] > before + 10


@pytest.mark.parametrize(
    "options, message",
    [
        ({"controller": PID}, "controller="),
        ({"controller": partial(lambda lock, _: 0, threading.Lock())}, "cannot be copied.*lock"),
        ({"tune": ["kp"]}, "there is no controller"),
        ({"correction": 0.1}, "there is no controller"),
        ({"controller": PID(), "correction": -1}, "correction=-1"),
        ({"controller": PID(), "correction": 0, "tune": "kp", "n_epochs": 3}, "n_epochs=3 would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(options, message):
    with pytest.raises(OptionError, match=message):
        HybridGRPO("MlpPolicy", Heater(), **options)

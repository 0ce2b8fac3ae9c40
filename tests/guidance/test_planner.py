"""``model.planner``."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import GRPO, BranchingError, FunctionSimulator, HybridGRPO, MaxRL
from sb3_hybrid_grpo.errors import OptionError
from tests.guidance.tasks import Room, returns_of, thermostat
from tests.helpers import ALGORITHMS
from tests.masked_envs import SPACES, Strict
from tests.outside_envs import HeldFile, Logged, Plain
from tests.toy_envs import Scripted
from tests.user_envs import FreshEntropy, GlobalGenerators, Walk


def always(action, env, algorithm=HybridGRPO, **options):
    """A model whose policy prefers one action, and whose critic says 0."""
    model = algorithm("MlpPolicy", env, seed=0, **options)
    model.policy.action_net.bias.data[action] = 3
    model.policy.value_net.weight.data.zero_()
    model.num_timesteps = 1
    return model


def planned(model, env, episodes=1, **options):
    with model.planner(env, **options) as planner:
        return returns_of(planner.act, env, episodes).mean(), planner


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_finds_a_reward_that_comes_later(algorithm):
    def script(env, action):
        env.level = action if env.time == 1 else env.level
        return float(env.level * (env.time == 12)), env.time == 12, False

    total, planner = planned(always(0, env := Scripted(script), algorithm), env)
    assert total == 1 and (planner.num_decisions, planner.num_overruled) == (12, 1)


def test_the_critic_stands_for_what_lies_beyond_a_branch():
    model = HybridGRPO("MlpPolicy", Room(), seed=0, reward_transform=np.zeros_like, policy_kwargs={"net_arch": []})
    model.num_timesteps = 1
    for warmer in (1, -1):
        model.policy.action_net.weight.data.zero_()
        model.policy.value_net.weight.data.fill_(warmer)
        with model.planner(env := Room(), 40) as planner:
            assert np.sign(planner.act(env.reset(seed=0)[0])) == warmer


def test_continuous_actions_within_the_budget():
    model = HybridGRPO("MlpPolicy", Room(), seed=0).imitate(thermostat, 800)
    total, planner = planned(model, env := Room(), 3, simulator_steps=100)
    assert total > 0.7 * returns_of(thermostat, Room(), 3).mean()
    assert planner.num_simulator_steps <= 100 * 60 and env.steps == 60


@pytest.mark.parametrize("kind", SPACES)
def test_only_legal_actions_are_tried(kind):
    model = HybridGRPO("MlpPolicy", env := Strict(SPACES[kind]), seed=0, use_masking=True)
    alone = returns_of(lambda seen: model.predict(seen, deterministic=True, action_masks=env.action_masks())[0], env, 4)
    assert planned(model, env, 4)[0] > alone.mean()


def test_common_luck_shows_a_small_gain_through_loud_noise():
    env = Scripted(lambda env, action: (0.01 * action + 100 * env.np_random.normal(), env.time == 10, False))
    assert planned(always(0, env), env)[1].num_overruled == 9  # The first decision finds the noise.


def test_it_cannot_see_the_real_future_and_needs_evidence():
    """Either action wins half the time. Foresight would win all 200, and following luck would overrule in 100."""
    env = Scripted(lambda env, action: (float(action == env.np_random.integers(2)), env.time == 200, False))
    total, planner = planned(always(0, env), env, simulator_steps=100)
    assert 75 < total < 125 and planner.num_overruled < 50


def test_a_gamble_that_mostly_pays_is_not_taken_for_certain():
    env = Scripted(lambda env, action: (action * (1.0 if env.np_random.random() < 0.8 else -20.0), True, False))
    assert planned(always(0, env), env, 100)[1].num_overruled <= 2


@pytest.mark.parametrize("noise", [0, 1])
def test_with_no_critic_a_quick_reward_does_not_hide_a_late_one(noise):
    def script(env, action):
        env.level = action if env.time == 1 else env.level
        paid = env.level * (env.time == 1) + 10 * (1 - env.level) * (env.time == 70)
        return paid + noise * env.np_random.normal(0, 0.01), env.time == 70, False

    for model in (always(0, env := Scripted(script), GRPO), always(0, env)):
        model.num_timesteps *= isinstance(model, GRPO)
        with pytest.warns(UserWarning, match="no trained critic"):
            assert planned(model, env)[0] == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize("make", [Walk, GlobalGenerators, Staffing, lambda: gym.make("CartPole-v1")])
def test_the_real_episode_is_the_one_that_it_would_have_been(make):
    def trajectory(env, act):
        for seed in (np.random.seed, random.seed, th.manual_seed, env.action_space.seed):
            seed(0)
        rows = [env.reset(seed=1)[0].copy()]
        for step in range(6):
            act(rows[-1])
            rows.append(env.step(step % 2)[0].copy())
        return np.array(rows)

    model, env = always(0, make()), make()
    with model.planner(env, 40) as planner:
        assert np.array_equal(trajectory(env, planner.act), trajectory(make(), lambda _: None))
    assert planner.num_simulator_steps > 100 and not vars(env).keys() & {"step", "reset"}


def test_it_joins_an_episode_that_snapshots_can_hold_and_says_when_replay_cannot():
    observation = (env := Plain()).reset()[0]
    with always(0, Plain()).planner(env) as planner:
        assert planner.act(observation) == 1 and env.time == 0
    observation = (env := Staffing()).reset()[0]
    with HybridGRPO("MlpPolicy", Staffing()).planner(env, 40) as planner:
        with pytest.raises(BranchingError, match="reset the env inside the planner's block"):
            planner.act(observation)
        assert planner.act(env.reset()[0]) in env.action_space


@pytest.mark.parametrize("workers", [False, True])
def test_a_vec_env_with_wrappers(workers):
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if workers else {}
    venv = VecFrameStack(normalizer := VecNormalize(make_vec_env(Room, 2, **options)), 2)
    model, normalizer.training = HybridGRPO("MlpPolicy", venv, seed=0).imitate(thermostat, 800), False
    with model.planner(venv, 100) as planner:
        observations = venv.reset()
        for _ in range(30):
            observations = venv.step(planner.act(observations))[0]
    # Ten steps into the second episodes, the thermostat alone would have a third of its error left.
    assert np.abs(normalizer.get_original_obs() - 300).max() < 1.5
    venv.close()


def test_a_model_of_the_env_serves_as_simulator():
    env = gym.make("LostSales-v0")
    total, planner = planned(always(0, env), env, simulator=FunctionSimulator(env.unwrapped.model))
    assert total > 0.7 * returns_of(lambda _: 0, env, 1).mean() and planner.num_overruled > 10


@pytest.mark.parametrize("kind", [Logged, HeldFile])
def test_an_env_that_writes_is_refused_before_it_does(kind, tmp_path):
    env = kind(tmp_path / "log")
    with pytest.raises(BranchingError, match="no branch could take that back"):
        planned(always(0, Plain()), env)
    assert not env.path.exists() or env.rows() == 0


def test_refusals():
    with pytest.raises(BranchingError, match="does not repeat"):
        planned(HybridGRPO("MlpPolicy", Walk()), FreshEntropy())
    with pytest.raises(BranchingError, match="is a vector env") as caught:
        planned(HybridGRPO("MlpPolicy", "CartPole-v1"), gym.make_vec("CartPole-v1", 2))
    assert "group_size" not in str(caught.value)
    observations = (stacked := VecFrameStack(make_vec_env(Room), 2)).reset()
    with (
        pytest.raises(BranchingError, match="has not seen the frames"),
        GRPO("MlpPolicy", stacked).planner(stacked) as planner,
    ):
        planner.act(observations)
    with pytest.raises(ValueError, match="spaces do not match"):
        HybridGRPO("MlpPolicy", Walk()).planner(Room())
    with pytest.raises(OptionError, match="at least 40"):
        GRPO("MlpPolicy", Walk()).planner(Walk(), 10)
    with pytest.raises(OptionError, match="goes by the env's rewards"):
        MaxRL("MlpPolicy", Walk(), success="terminated").planner(Walk())
    with pytest.raises(OptionError, match="trained under VecNormalize"):
        HybridGRPO("MlpPolicy", VecNormalize(make_vec_env(Room))).planner(Room())
    with pytest.raises(RuntimeError, match="within its block"):
        GRPO("MlpPolicy", Walk()).planner(Walk()).act(np.zeros(1))

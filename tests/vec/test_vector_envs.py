"""Gymnasium's vector envs and EnvPool's: what enters the loss, and all that a run does besides."""

import importlib
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_hybrid_grpo import GRPO, BatchedVecEnv, HybridGRPO, MaxRL, OptionError
from tests.helpers import Hook, scalars, weights
from tests.toy_envs import AnySpaces
from tests.vec.vector_envs import Copyable, Guessing, Numbered, guesses_right

NUMBERED = [partial(Numbered, index) for index in range(3)]
ALGORITHMS = [HybridGRPO, GRPO, MaxRL, partial(MaxRL, critic=True)]


def targets(env, steps, learn_from):
    """By observation: the reward plus the next value, from a critic that has not learned yet."""
    options = {"gae_lambda": 0, "learning_rate": 0, "scale_observations": False, "normalize_value": False, "gamma": 0.9}
    model = HybridGRPO("MlpPolicy", env, learn_from=learn_from, group_size=1, n_steps=steps, seed=0, **options)
    batch = model.learn(3 * steps).rollout_buffer.batch
    assert len(np.unique(batch.observations, axis=0)) == len(batch.observations)
    return dict(zip(map(tuple, batch.observations.tolist()), batch.returns.tolist(), strict=True))


@pytest.mark.parametrize("learn_from", ["every_step", "first_action"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_same_transitions_enter_the_loss_as_under_dummy_vec_env(mode, learn_from):
    expected, found = (
        targets(DummyVecEnv(NUMBERED), 28, learn_from),
        targets(SyncVectorEnv(NUMBERED, autoreset_mode=mode), 28, learn_from),
    )
    if mode is AutoresetMode.NEXT_STEP:  # 8 episodes of each env, with their resets, take 28 steps.
        expected = {shown: value for shown, value in expected.items() if shown[1] < 8}
    assert found == pytest.approx(expected)


def test_the_q_critic_remembers_no_reset():
    model = HybridGRPO("MlpPolicy", SyncVectorEnv(NUMBERED), seed=0).learn(simulator_steps=150)
    shown, _, rewards, following = (
        field[: model._state.replay_buffer["added"]] for field in model._state.replay_buffer["ring"][:4]
    )
    assert_array_equal(following - shown, [[0, 0, 1]] * len(rewards))


@pytest.mark.parametrize(
    "mode",
    [
        AutoresetMode.NEXT_STEP,
        pytest.param(AutoresetMode.SAME_STEP, marks=pytest.mark.slow),
        pytest.param(AutoresetMode.DISABLED, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_all_learn_under_each_mode(algorithm, mode):
    model = algorithm(
        "MlpPolicy",
        Guessing(64, mode=mode),
        n_steps=16,
        seed=0,
        **{"learn_from": "every_step"} if algorithm is HybridGRPO else {},
    )
    assert guesses_right(model.learn(50_000))
    assert {each["l"] for each in model.ep_info_buffer} == {3} and np.mean(model.ep_success_buffer) > 0.5


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_other_arrays_give_the_same_weights(algorithm, library):
    one, other = (
        weights(algorithm("MlpPolicy", Copyable(16, xp), n_steps=4, seed=0).learn(200).policy)
        for xp in (np, importlib.import_module(library))
    )
    assert_array_equal(one, other)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_reported_and_judged_as_they_were_played(mode):
    seen = []
    env = SyncVectorEnv(NUMBERED, autoreset_mode=mode)
    model = MaxRL("MlpPolicy", env, critic=True, success=lambda episode: bool(seen.append(episode)), n_steps=20, seed=0).learn(
        60
    )
    assert len(seen) > 12
    for episode, report in zip(seen, model.ep_info_buffer, strict=True):
        index, number, _ = episode.observations[0]
        steps = list(range(1, 2 + int(index + number) % 4))
        assert episode.observations.tolist() == [[index, number, time] for time in [0, *steps]]
        assert [info["at"] for info in episode.infos] == steps == (episode.rewards - 1).tolist()
        assert (report["r"], report["l"], episode.terminated) == (episode.rewards.sum(), len(steps), number % 2 == 0)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "space",
    [gym.spaces.Dict(a=gym.spaces.Box(0, 1, (2,)), b=gym.spaces.Discrete(3)), gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)],
)
def test_dicts_and_pictures(space, mode):
    def make():
        return gym.wrappers.TimeLimit(AnySpaces(space, gym.spaces.Discrete(2)), 3)

    policy = "MultiInputPolicy" if isinstance(space, gym.spaces.Dict) else "CnnPolicy"
    model = HybridGRPO(policy, SyncVectorEnv([make] * 2, autoreset_mode=mode), learn_from="every_step", n_steps=8).learn(16)
    assert model.rollout_buffer.size() == (12 if mode is AutoresetMode.NEXT_STEP else 16)


class Masked(Guessing):
    def action_masks(self):
        return np.column_stack([self.state[:, 0] > 0, self.state[:, 0] <= 0]) & ~self.ended[:, None]


class MaskedAlone(Numbered):
    def action_masks(self):
        return [self.time % 2 == 0, self.time % 2 == 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_masks_of_the_batch_and_of_each_env(algorithm):
    batch = (
        algorithm("MlpPolicy", Masked(8, mode=AutoresetMode.NEXT_STEP), use_masking=True, n_steps=8).learn(64).rollout_buffer
    )
    assert (batch.actions[..., 0] == (batch.observations[:, :1] <= 0)).all()
    env = SyncVectorEnv([partial(MaskedAlone, 3)] * 2)
    batch = (
        algorithm("MlpPolicy", env, use_masking=True, n_steps=8, **{} if algorithm is HybridGRPO else {"success": 0})
        .learn(16)
        .rollout_buffer
    )
    assert (batch.actions[..., 0] == batch.observations[:, 2:3] % 2).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_goal_ends_the_run_and_the_curve_is_logged(algorithm, tmp_path):
    model = algorithm("MlpPolicy", Guessing(128, mode=AutoresetMode.NEXT_STEP), seed=0, tensorboard_log=tmp_path)
    assert model.learn(400_000, target_return=0.9).num_timesteps < 300_000
    assert scalars(next(tmp_path.iterdir()))["eval/policy_mean_reward"][-1][1] >= 0.9
    assert evaluate_policy(model, model.get_env(), 128)[0] > 0.75


def test_a_checkpoint_brings_back_the_statistics_of_wrappers_and_refuses_another_env(tmp_path):
    def job(env_id="CartPole-v1", **arguments):
        env = wrappers.NormalizeObservation(gym.make_vec(env_id, 8, **arguments))
        return env, HybridGRPO("MlpPolicy", env, learn_from="every_step", seed=0)

    env, model = job()
    model.learn(1600, Hook(step=lambda hook: hook.num_timesteps < 1200), checkpoint=tmp_path)
    with pytest.raises(OptionError, match="max_episode_steps"):
        job(max_episode_steps=7)[1].learn(1600, checkpoint=tmp_path)
    env, model = job()
    assert model.learn(1600, checkpoint=tmp_path).num_timesteps >= 1600 and 1600 < env.obs_rms.count < 1800


def test_a_checkpoint_tells_the_envs_inside_apart(tmp_path):
    def job(gravity):
        HybridGRPO("MlpPolicy", SyncVectorEnv([lambda: gym.make("Pendulum-v1", g=gravity)])).learn(5, checkpoint=tmp_path)

    job(10)
    with pytest.raises(OptionError, match=r"\.g\b"):
        job(2)


def test_load_and_set_env_take_one(tmp_path):
    HybridGRPO("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    model = HybridGRPO.load(tmp_path / "model", gym.make_vec("CartPole-v1", 256))
    model.set_env(gym.make_vec("CartPole-v1", 256))
    assert model.learn(256).num_simulator_steps == 256


@pytest.mark.parametrize("n_envs", [1, 100, 10_000])
def test_a_budget_holds_for_any_number_of_envs(n_envs):
    steps = max(2000, 30 * n_envs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = HybridGRPO("MlpPolicy", gym.make_vec("CartPole-v1", n_envs), learn_from="every_step").learn(steps)
    assert steps <= model.num_simulator_steps <= 1.05 * steps


def test_envpool():
    envpool = pytest.importorskip("envpool")
    model = HybridGRPO("MlpPolicy", envpool.make_gymnasium("CartPole-v1", num_envs=256, seed=0))
    model.learn(300_000, Hook(step=lambda hook: hook.num_timesteps < 120_000))
    assert_allclose(*np.transpose([(each["r"], each["l"]) for each in model.ep_info_buffer]))
    assert evaluate_policy(model, DummyVecEnv([lambda: gym.make("CartPole-v1")]), 3, warn=False)[0] > 100
    with pytest.raises(OptionError, match="leave out batch_size"):
        HybridGRPO("MlpPolicy", envpool.make_gymnasium("CartPole-v1", num_envs=8, batch_size=4))


def test_what_a_vector_env_leaves_unsaid_is_named():
    class Forgetful(Guessing):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with pytest.raises(OptionError, match="autoreset_mode"):
        HybridGRPO("MlpPolicy", Guessing(4, mode=None))
    with pytest.raises(OptionError, match="DictInfoToList"):
        HybridGRPO("MlpPolicy", wrappers.DictInfoToList(SyncVectorEnv(NUMBERED)))
    with pytest.raises(OptionError, match="VecFrameStack"):
        HybridGRPO("MlpPolicy", VecFrameStack(BatchedVecEnv(Guessing(4)), 2))
    with pytest.raises(OptionError, match="final_obs"):
        HybridGRPO("MlpPolicy", Forgetful(4)).learn(100)


def test_a_new_policys_rollouts_start_short_unless_n_steps_is_set():
    def lengths(**options):
        ends = [0]
        model = HybridGRPO("MlpPolicy", gym.make_vec("CartPole-v1", 256), seed=0, **options)
        model.learn(callback=Hook(lambda _: len(ends) < 14, rollout_end=lambda hook: ends.append(hook.num_timesteps // 256)))
        return np.diff(ends).tolist()

    assert lengths() == [6, *[7] * 10, 8, 8] and lengths(n_steps=10) == [10] * 13

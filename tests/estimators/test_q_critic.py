"""The estimator for few steps: its memory, its targets, what it learns, and when it is chosen."""

import io
import shutil

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_hybrid_grpo import DivergenceError, HybridGRPO, OptionError
from sb3_hybrid_grpo.data import Experience
from sb3_hybrid_grpo.estimators import replay_buffer
from sb3_hybrid_grpo.maths.advantages import lambda_targets
from tests import TESTS
from tests.helpers import Hook, assert_learns_to_act_large, saved_under_numpy_2, weights
from tests.toy_envs import AnySpaces, Scripted


def test_targets_by_hand():
    # Step 1 ends an episode by truncation, and step 3 the stretch.
    rewards, following, linked = np.array([[1.0, 2, 3, 4], [10, 20, 30, 40], [1, 0, 1, 1]])[..., None]
    assert_allclose(lambda_targets(rewards, following, linked, 0.5, 0.5).ravel(), [6.5, 12, 16.5, 24])


def counting(first, steps, branches=1):
    """Each step shows its number, which is its reward too. Nothing ends."""
    numbers = first + np.arange(steps * branches, dtype=float).reshape(branches, steps).T
    never = np.zeros(numbers.shape, bool)
    return Experience(
        numbers[..., None], numbers[..., None], numbers, never, never, np.zeros((0, 1)), numbers[-1, :, None] + 1
    )


def test_a_step_is_followed_by_its_own_episodes_next_observation():
    dones, truncated = np.array([[[0, 0], [1, 1], [0, 0]], [[0, 0], [0, 1], [0, 0]]], bool)
    steps = replay_buffer.steps_of(
        counting(0, 3, 2)._replace(dones=dones, truncated=truncated, final_observations=np.array([[99]]))
    )
    assert steps.following[~steps.terminated].ravel().tolist() == [1, 3, 4, 99, 6]
    assert (steps.terminated.nonzero()[0].tolist(), steps.linked.nonzero()[0].tolist()) == ([1], [0, 3])


def test_a_full_memory_keeps_the_latest_steps_in_order(monkeypatch):
    monkeypatch.setattr(replay_buffer, "MAX_BYTES", 50 * 22)
    ring, rng = replay_buffer.ReplayBuffer({}), np.random.default_rng(0)
    for first in range(0, 210, 7):
        ring.add(replay_buffer.steps_of(counting(first, 7)))
        drawn = ring.sequences(200, 4, rng)[0].rewards.reshape(4, -1)
        assert set(drawn.ravel()) == set(range(max(first + 7 - 50, 0), first + 7)) and (np.diff(drawn, axis=0) == 1).all()


@pytest.mark.parametrize("group_size, pairs", [(1, []), (2, [(0, 1), (2, 3), (4, 5)]), (3, [(0, 1), (3, 4)])])
def test_a_step_is_drawn_beside_its_siblings_at_the_same_depth(group_size, pairs):
    taken = np.ones((5, 6), bool)
    taken[3:, 1] = False  # This branch has stopped early.
    ring = replay_buffer.ReplayBuffer({})
    ring.add(replay_buffer.steps_of(counting(0, 5, 6)._replace(taken=taken), group_size=group_size))
    steps, are_siblings = ring.sequences(500, 2, np.random.default_rng(0))
    drawn = {tuple(sorted(pair)) for pair in steps.rewards.reshape(-1, 2)[are_siblings].tolist()}
    assert drawn == {(5 * one + t, 5 * other + t) for one, other in pairs for t in range(5) if taken[t, other]}


@pytest.mark.parametrize("options", [{}, {"simulator": "snapshot"}], ids=["real steps", "every_step"])
def test_the_critic_finds_the_value_of_a_reward_that_is_cut_but_never_ends(options):
    model = HybridGRPO("MlpPolicy", Scripted(lambda env, action: (1.0, False, env.time == 3)), gamma=0.8, seed=0, **options)
    assert_allclose(model.learn(simulator_steps=1200).rollout_buffer.returns, 5, rtol=0.1)
    assert (model.learn_from, model.group_size) == ("q_critic", 2 if options else 1)


@pytest.mark.parametrize("size", [1e-6, 1e9])
def test_it_gives_up_a_reward_for_a_greater_one_later(size):
    def wait_or_take(env, action):
        return size * (3.0 if env.time == 3 else 1.0 - action), env.time == 3 or action == 0, False

    model = HybridGRPO("MlpPolicy", Scripted(wait_or_take), seed=0).learn(simulator_steps=1000)
    assert model.predict(model.env.reset(), deterministic=True)[0] == 1 and model.learn_from == "q_critic"


def test_under_masks_it_gives_up_a_reward_for_a_greater_one_later():
    class Committed(Scripted):
        def action_masks(self):
            return [self.time == 0, True]

    def wait_or_take(env, action):
        return 3.0 if env.time == 3 else 1.0 - action, env.time == 3 or action == 0, False

    model = HybridGRPO("MlpPolicy", Committed(wait_or_take), use_masking=True, learn_from="q_critic", seed=0)
    model.learn(simulator_steps=1000)
    assert model.predict(model.env.reset(), deterministic=True, action_masks=[True, True])[0] == 1


class Layer(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 16)
        self.layer = th.nn.Linear(observation_space.shape[0], 16)

    def forward(self, observations):
        return self.layer(observations).tanh()


class OwnPolicy(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    "policy, size, arguments",
    [
        (OwnPolicy, 3, {}),
        ("MlpPolicy", 3, {"features_extractor_class": Layer}),
        pytest.param("MlpPolicy", 2000, {}, marks=pytest.mark.slow),
    ],
)
def test_it_serves_a_policy_or_an_extractor_of_the_users_and_large_observations(policy, size, arguments):
    env = AnySpaces(spaces.Box(-1, 1, (size,)), spaces.Box(-1, 1, (2,)))
    model = HybridGRPO(policy, env, policy_kwargs=arguments, group_size=1, seed=0)
    assert_learns_to_act_large(model, 400)
    assert model.learn_from == "q_critic"


@pytest.mark.parametrize(
    "observations, actions",
    [
        (spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2, 2))),
        (spaces.Box(-1, 1, (2, 2)), spaces.Discrete(40, start=-3)),
        (spaces.MultiBinary(3), spaces.MultiDiscrete([3, 4])),
        (spaces.Dict(a=spaces.Box(-5, 5, (2,)), b=spaces.Discrete(3)), spaces.MultiBinary(3)),
    ],
    ids=str,
)
def test_it_learns_in_every_space(observations, actions):
    policy = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    model = HybridGRPO(policy, make_vec_env(lambda: AnySpaces(observations, actions), 2), group_size=1, seed=0)
    assert_learns_to_act_large(model, 400)
    assert model.learn_from == "q_critic"


def test_a_seed_repeats_a_run_with_either_learner():
    runs = (
        HybridGRPO("MlpPolicy", "Pendulum-v1", learner=each, n_steps=16, seed=0) for each in ("fused", "fused", "autograd")
    )
    first, again, autograd = (weights(model.learn(simulator_steps=16).policy) for model in runs)
    assert_array_equal(first, again)
    assert np.abs(first - autograd).mean() < 1e-5


def trained_elsewhere():
    model = HybridGRPO("MlpPolicy", "LostSales-v0")
    th.nn.init.normal_(model.policy.action_net.bias)
    return model


@pytest.mark.parametrize(
    "make",
    [
        trained_elsewhere,
        lambda: HybridGRPO("MlpPolicy", "Pendulum-v1", use_sde=True),
        lambda: HybridGRPO("MlpPolicy", "LostSales-v0", advantage="value"),
        lambda: HybridGRPO("MlpPolicy", AnySpaces(spaces.Box(0, 255, (1, 6, 6), np.uint8))),
    ],
)
def test_where_it_does_not_suit_a_short_run_learns_from_every_step(make):
    assert make().learn(simulator_steps=30).learn_from == "every_step"


def test_what_it_cannot_do_is_refused():
    with pytest.raises(OptionError, match='q_critic" needs use_sde=False'):
        HybridGRPO("MlpPolicy", "Pendulum-v1", learn_from="q_critic", use_sde=True)


def test_a_rate_that_is_far_too_high_is_named():
    with pytest.raises(DivergenceError, match=r"diverged at a learning rate of 1e\+20"):
        HybridGRPO("MlpPolicy", "Pendulum-v1", value_learning_rate=1e20).learn(simulator_steps=300)


def test_noise_lasts_only_until_rewards_lead_the_way():
    def repeats(reward, terminates_at):
        actions, env = [], Scripted(lambda env, action: (reward, env.time == terminates_at, False))
        note = Hook(step=lambda hook: actions.append(hook.locals["actions"][0]) or len(actions) < 400)
        model = HybridGRPO("MlpPolicy", env, learning_rate=0, seed=0).learn(callback=note, simulator_steps=30_000)
        return np.mean(np.diff(actions[model.n_steps :]) == 0)

    assert repeats(-1.0, 20) > 0.85 and repeats(1.0, 20) < 0.6
    assert repeats(1.0, None) > 0.85  # With no termination, 1 is as good as any other constant.


@pytest.mark.parametrize("change", ["load", "load, then set_env", "set_env", "load for a new run"])
def test_the_critic_outlasts_saving_and_another_env(change):
    def paying(reward):
        return Scripted(lambda env, action: (reward, False, False))

    model, file = HybridGRPO("MlpPolicy", paying(1.0), gamma=0.8, seed=0).learn(simulator_steps=300), io.BytesIO()
    model.save(file)
    if change != "set_env":
        model = HybridGRPO.load(file, None if "set_env" in change else paying(3.0))
    if "set_env" in change:
        model.set_env(paying(3.0))
    model.learn(simulator_steps=25, reset_num_timesteps="new run" in change)
    # Its earlier steps paid 1, and stay only where the same run goes on.
    kept_steps = change in ("load", "load, then set_env")
    assert model.learn_from == "q_critic"
    assert model.rollout_buffer.returns.mean() == pytest.approx(5.8 if kept_steps else 15, abs=1.5)


def test_a_checkpoint_holds_the_critic_and_its_steps(tmp_path):
    def run(hook):
        env = Scripted(lambda env, action: (1.0, False, False))
        return HybridGRPO("MlpPolicy", env, gamma=0.8, seed=0).learn(callback=hook, simulator_steps=800, checkpoint=tmp_path)

    run(Hook(step=lambda hook: hook.num_timesteps < 600))
    seen = []
    run(Hook(rollout_end=lambda hook: seen.append((hook.model.learn_from, hook.model.rollout_buffer.returns.mean()))))
    assert seen[0] == ("q_critic", pytest.approx(5, rel=0.05))


@saved_under_numpy_2
def test_a_checkpoint_of_format_2_goes_on_with_it(tmp_path):
    """It was stopped at timestep 100. Never write it anew."""
    shutil.copy(TESTS / "checkpoints" / "v2" / "q_critic.zip", tmp_path / "checkpoint.zip")
    model, steps = HybridGRPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}, seed=0), []
    model.learn(callback=Hook(step=lambda hook: steps.append(hook.num_timesteps)), simulator_steps=200, checkpoint=tmp_path)
    assert (steps[0], model.learn_from) == (101, "q_critic")


def test_sigma_falls_to_a_fifth_of_what_the_user_started_it_at():
    model = HybridGRPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"log_std_init": -1})
    assert model.learn(simulator_steps=100).policy.log_std.exp().item() == pytest.approx(0.368 / 5, rel=0.1)


@pytest.mark.parametrize("own_std, expected", [(None, 25), (2, 2)])
def test_sigma_starts_wider_than_in_a_long_run_unless_the_user_has_set_it(own_std, expected):
    model, seen = HybridGRPO("MlpPolicy", AnySpaces(spaces.Box(-1, 1, (2,)), spaces.Box(0, 100, (8,)))), []
    if own_std:
        model.policy.log_std.data.fill_(np.log(own_std))
    model.learn(callback=Hook(step=lambda hook: seen.append(model.policy.log_std.exp().tolist()) or False), simulator_steps=99)
    assert_allclose(seen[0], expected, rtol=1e-5)


def test_the_values_are_those_of_a_policy_with_little_noise():
    env = Scripted(lambda env, action: (-float(action[0] ** 2), False, False))
    env.action_space = spaces.Box(-2, 2, (1,))
    options = {"policy_kwargs": {"log_std_init": -0.7}, "final_std_ratio": 1, "gamma": 0.9, "gae_lambda": 0}
    model = HybridGRPO("MlpPolicy", env, seed=0, **options).learn(simulator_steps=1500)
    # With its noise, the policy pays 0.25 in each step, and 2.5 in all.
    assert -0.9 < model.rollout_buffer.returns.mean() < -0.25


def test_a_new_actor_waits_for_its_critic():
    model, moved = HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0), {}
    before = weights(model.policy.action_net)

    def note(hook):
        moved[hook.num_timesteps] = not np.array_equal(weights(model.policy.action_net), before)
        return hook.num_timesteps < 450

    model.learn(callback=Hook(step=note), simulator_steps=10_000)
    assert not moved[300] and moved[450]


def test_at_a_rate_of_0_nothing_moves():
    model = HybridGRPO("MlpPolicy", "Pendulum-v1", learning_rate=0, group_size=1)
    before = weights(model.policy.mlp_extractor), model.policy.log_std.item()
    assert_array_equal(weights(model.learn(50).policy.mlp_extractor), before[0])
    assert (model.policy.log_std.item(), model.learn_from) == (before[1], "q_critic")

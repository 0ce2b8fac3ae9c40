"""No illegal action reaches an env, wherever actions are chosen."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, FunctionSimulator, HybridGRPO, MaxRL, OptionError, check_branching, evaluate_pass_at_k
from tests.helpers import Hook, branches, every_step, small, weights
from tests.masked_envs import SPACES, Strict

MAKERS = {
    "every_step": every_step,
    "replayed": partial(every_step, simulator="replay"),
    "no groups": partial(every_step, group_size=1),
    "branches": branches,
    "replayed branches": partial(branches, simulator="replay", n_steps=4),
    "tempered": partial(branches, sampling_temperature=5.0, n_steps=4),
    "paper": partial(branches, advantage="paper", branch_steps=1),
    "GRPO": partial(small, GRPO, beta=0.1),
    "MaxRL": partial(small, MaxRL),
    "critic": partial(small, MaxRL, critic=True, group_size=1, success="is_success"),
}
every_model = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


@every_model
@every_space
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_both_learners_keep_to_the_masks_and_agree(make, space):
    options = {
        "use_masking": True,
        "ent_coef": 0.1,
        "learning_rate": 3e-4,
        "policy_kwargs": {"optimizer_class": th.optim.Adam},
    }
    fused, autograd = (make(Strict(space), learner=name, **options).learn(16) for name in ("fused", "autograd"))
    assert_allclose(weights(fused.policy), weights(autograd.policy), atol=1e-4)
    assert all(np.isfinite(value) for key, value in fused.logger.name_to_value.items() if "explained" not in key)


@every_space
@pytest.mark.parametrize("options", [{}, {"group_size": 2}], ids=["real steps", "branches"])
def test_a_q_critic_keeps_to_them_under_vec_normalize(space, options):
    env = VecNormalize(DummyVecEnv([partial(Strict, space)]))  # It raises at an illegal action.
    model = HybridGRPO("MlpPolicy", env, use_masking=True, learn_from="q_critic", seed=0, **options)
    assert model.learn(simulator_steps=300).n_updates


@every_model
@every_space
def test_with_all_actions_legal_a_seed_gives_the_same_weights(make, space):
    masked, plain = (make(Strict(space, chance=1), use_masking=flag).learn(16) for flag in (True, False))
    assert_array_equal(weights(masked.policy), weights(plain.policy))


@pytest.mark.parametrize("make", [every_step, MAKERS["branches"], MAKERS["GRPO"]])
@pytest.mark.parametrize("kind", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")], ids=["dummy", "workers"])
def test_vec_wrappers_and_every_evaluation_keep_to_the_masks(make, kind, tmp_path):
    def wrapped(venv):
        return VecFrameStack(VecNormalize(venv), 2)

    model = make(env := wrapped(kind([Strict] * 2)), use_masking=True, tensorboard_log=tmp_path)
    evaluation = EvalCallback(wrapped(make_vec_env(Strict)), eval_freq=8, verbose=0)
    model.learn(32, [evaluation], keep_best=True)
    env.close()
    assert evaluation.last_mean_reward > 0
    assert evaluate_pass_at_k(model, wrapped(make_vec_env(Strict, 2)), k=8, n_starts=2)[8] == 1


@pytest.mark.parametrize("make", [every_step, MAKERS["branches"], MAKERS["GRPO"]])
def test_a_callback_may_change_what_is_legal(make):
    def forbid(hook):
        if hook.n_calls % 3 == 0:
            hook.training_env.envs[0].unwrapped.legal = [np.arange(7) == hook.n_calls % 7]

    assert make(Strict(), use_masking=True).learn(48, Hook(step=forbid)).num_timesteps >= 48


class Pair(Strict):
    """Only the first and the last choice are ever legal."""

    def _draw(self):
        observation = super()._draw()
        self.legal = [np.isin(np.arange(size), [0, size - 1]) for size in self.sizes]
        return observation


@pytest.mark.parametrize("learner", ["fused", "autograd"])
def test_entropy_counts_legal_actions_and_the_others_get_no_gradient(learner):
    model = every_step(Pair(), use_masking=True, learner=learner, learning_rate=0.0).learn(8)
    assert model.logger.name_to_value["train/entropy_loss"] == pytest.approx(-np.log(2), abs=1e-3)
    assert_array_equal(model.policy.action_net.bias.grad != 0, [1, 0, 0, 0, 0, 0, 1])


@pytest.mark.parametrize(("space", "last"), [(SPACES["Discrete"], 6), (SPACES["few"], 2)])
def test_a_group_enumerates_the_legal_actions(space, last):
    batch = branches(Pair(space), use_masking=True, branch_steps=1, normalize_advantage=False, gamma=0).learn(1).rollout_buffer
    assert (batch.actions[:, :2, 0] == [0, last]).all() and (batch.weights[:, 2:] == 0).all()
    assert_allclose(batch.weights[:, :2], 0.5, atol=0.02)
    assert_allclose(batch.advantages[:, :2] / last, np.tile([-0.5, 0.5], (len(batch.actions), 1)), atol=0.02)


class Signed(Strict):
    """The observation tells what is legal: 0, and 1 or 2 by its sign."""

    def _draw(self):
        observation = super()._draw()
        self.legal = list(masks_by_sign(observation[None]))
        return observation


def masks_by_sign(observations):
    return np.column_stack([np.ones(len(observations), bool), observations[:, 0] < 0, observations[:, 0] >= 0])


def model_of_signed(observations, actions, rng):
    assert masks_by_sign(observations)[np.arange(len(actions)), actions].all()
    return rng.uniform(-1, 1, observations.shape), actions * 1.0, rng.random(len(actions)) < 0.2


@pytest.mark.parametrize("learn_from", ["first_action", "every_step"])
def test_a_simulator_of_ones_own_gives_its_masks(learn_from):
    make = partial(small, HybridGRPO, Signed(SPACES["few"]), use_masking=True, learn_from=learn_from)
    model = make(simulator=FunctionSimulator(model_of_signed, masks_by_sign)).learn(160)
    assert model.predict(np.ones(2), deterministic=True, action_masks=[1, 0, 1])[0] == 2
    with pytest.raises(OptionError, match=r"FunctionSimulator\(fn, action_masks="):
        make(simulator=FunctionSimulator(model_of_signed)).learn(16)


@pytest.mark.parametrize("controller", [None, lambda _: 0])
def test_masks_with_a_row_for_each_choice_are_refused(controller):
    simulator = FunctionSimulator(model_of_signed, lambda observations: masks_by_sign(observations).T)
    model = small(HybridGRPO, Signed(SPACES["few"]), use_masking=True, simulator=simulator, controller=controller)
    with pytest.raises(OptionError, match=r"masks of shape \(3, "):
        model.learn(2000)


@pytest.mark.parametrize("simulator", ["auto", "replay"])
def test_the_check_takes_legal_actions(simulator):
    assert check_branching(make_vec_env(Strict, 2), simulator).exact


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_masking_is_off_unless_asked_for_and_the_user_hears_of_it_once(algorithm):
    with pytest.warns(UserWarning, match="Strict has action_masks.*use_masking=True") as caught:
        small(algorithm, Strict(chance=1)).learn(32).learn(32).predict(np.zeros(2))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="use_masking=True"), pytest.raises(RuntimeError, match="illegal"):
        small(algorithm, Strict()).learn(32)


class Faulty(Strict):
    def __init__(self, spoil):
        super().__init__(chance=1)
        self.spoil = spoil

    def action_masks(self):
        return self.spoil(super().action_masks()) if self.time == 3 else super().action_masks()


@pytest.mark.parametrize(("make", "when"), [(MAKERS["GRPO"], "timestep 3"), (every_step, "step 3 of the start-up check")])
@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda mask: mask[:3], r"shape \(3,\).*needs 7"), (np.zeros_like, "no legal")]
)
def test_a_bad_mask_is_refused_with_the_env_and_the_step(make, when, spoil, message):
    with pytest.raises(OptionError, match=f"At {when}, Faulty gave.*{message}"):
        make(Faulty(spoil), use_masking=True).learn(16)


def test_masking_needs_masks_and_discrete_actions():
    with pytest.raises(OptionError, match="CartPole-v1 does not have"):
        small(GRPO, use_masking=True).learn(1)
    with pytest.raises(OptionError, match="Discrete, MultiDiscrete or MultiBinary"):
        small(GRPO, "Pendulum-v1", use_masking=True)


def test_predict_takes_one_mask_or_a_batch_and_warns_of_none():
    model = small(GRPO, Strict(spaces.MultiBinary(2)), use_masking=True)
    assert_array_equal(model.predict(np.zeros(2), action_masks=[0, 1, 1, 0])[0], [1, 0])
    assert_array_equal(model.policy.predict(np.zeros((2, 2)), action_masks=[[1, 0, 1, 0], [0, 1, 0, 1]])[0], [[0, 0], [1, 1]])
    with pytest.raises(OptionError, match="for each of 3 states"):
        model.predict(np.zeros((3, 2)), action_masks=[1, 1, 1, 1])
    with pytest.warns(UserWarning, match="predict got none"):
        model.predict(np.zeros(2))


def test_dict_observations_keep_their_masks_in_evaluations():
    env = TransformObservation(Strict(), lambda each: {"x": each}, spaces.Dict(x=Strict.observation_space))
    assert small(GRPO, env, "MultiInputPolicy", use_masking=True).learn(16, target_return=99).num_timesteps >= 16

"""A language model as the policy: its passes, and what training changes."""

from functools import partial

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from transformers import AutoModelForCausalLM

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, evaluate_pass_at_k
from sb3_hybrid_grpo.learners.base import StepSettings
from sb3_hybrid_grpo.text import TextEnv
from tests.helpers import Hook, weights
from tests.text_models import CONFIGS, ROWS, has_it, repeats_it, save_tiny, writer

METHODS = {"GRPO": GRPO, "MaxRL": MaxRL, "critic": partial(MaxRL, critic=True), "HybridGRPO": HybridGRPO}


def plain_log_probs(lm, completion):
    """One sequence alone, with no padding and no cache."""
    tokens = th.tensor([[*completion.context, *completion.tokens]])
    return lm(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[-len(completion.tokens) :, 0]


@pytest.mark.parametrize("kind", CONFIGS)
def test_generation_and_the_update_agree_with_a_plain_pass(tmp_path, kind):
    model = writer(GRPO, save_tiny(tmp_path, kind), policy_kwargs={"lora": False}, learning_rate=0.0, n_steps=64).learn(1)
    batch, learner, lm = model.rollout_buffer.batch, model._learner(), model.policy.lm
    completions = batch.observations["completion"][batch.observations["position"] == 0]
    assert len({len(each.context) for each in completions}) > 1 and {2, 6} < {len(each.tokens) for each in completions}
    assert all(0 not in each.tokens[:-1] for each in completions)
    expected = th.cat([plain_log_probs(lm, each) for each in completions])
    with learner.updating(StepSettings(0, None, 1, False)):
        again = learner.forward(batch).log_probs
    assert_allclose(batch.log_probs[:, 0], expected.detach(), atol=1e-4)
    assert_allclose(again, batch.log_probs, atol=1e-4)
    ours, theirs = (th.autograd.grad(each.mean(), list(lm.parameters())) for each in (learner._graph[0], expected))
    th.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_the_entropy_has_the_gradient_of_a_plain_pass(tiny):
    model = writer(GRPO, tiny, policy_kwargs={"lora": False}, learning_rate=0.0).learn(1)
    batch, learner, lm = model.rollout_buffer.batch, model._learner(), model.policy.lm
    entropies = []
    for each in batch.observations["completion"][batch.observations["position"] == 0]:
        logits = lm(th.tensor([[*each.context, *each.tokens[:-1]]])).logits[0, -len(each.tokens) :]
        entropies.append(th.distributions.Categorical(logits=logits).entropy())
    with learner.updating(StepSettings(0, None, 1, False)):
        learner.forward(batch)
    ours, theirs = (th.autograd.grad(each.mean(), list(lm.parameters())) for each in (learner._graph[1], th.cat(entropies)))
    th.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_tokens_are_drawn_with_the_models_probabilities(tiny):
    policy = writer(GRPO, tiny).policy
    firsts = [each.tokens[0] for each in policy.sample([policy.encode("a:")] * 4000, limits=[1] * 4000)]
    expected = policy.lm(th.tensor([policy.encode("a:")])).logits[0, -1].softmax(0).detach()
    assert_allclose(np.bincount(firsts, minlength=8) / 4000, expected, atol=0.03)


def test_greedy_text_is_that_of_generate(tiny):
    model, lm = writer(GRPO, tiny), AutoModelForCausalLM.from_pretrained(tiny)
    prompts = [row["prompt"] for row in ROWS]
    tokens = [th.tensor([model.policy.encode(prompt)]) for prompt in prompts]
    expected = [model.policy.decode(lm.generate(each, max_new_tokens=6)[0, each.shape[1] :].tolist()) for each in tokens]
    assert list(model.predict(prompts, deterministic=True)[0]) == expected
    assert model.predict([{"role": "user", "content": "fb"}], deterministic=True) == (expected[1], None)


@pytest.mark.parametrize("method", METHODS)
def test_it_learns_with_its_adapters_and_its_critic_alone(tiny, method):
    env = TextEnv(ROWS, repeats_it, 3)
    model = writer(METHODS[method], tiny, env, learning_rate="lin_0.005", ent_coef="lin_0.05")
    before = {name: parameter.clone() for name, parameter in model.policy.named_parameters()}
    first = evaluate_pass_at_k(model, env, 1, 4, 32)[1]
    model.learn(1600)
    changed = {name for name, parameter in model.policy.named_parameters() if not th.equal(parameter, before[name])}
    assert changed == {
        name for name in before if "lora_" in name or ("value_net" in name and method in ("critic", "HybridGRPO"))
    }
    assert first < 0.3 and evaluate_pass_at_k(model, env, 1, 4, 32)[1] > 0.7


def test_completions_that_teach_nothing_may_be_left_out(tiny):
    def train(ent_coef):
        return writer(GRPO, tiny, ent_coef=ent_coef, group_size=2, policy_kwargs={"optimizer_class": th.optim.SGD}).learn(64)

    skipping, whole = train(0.0), train(1e-30)
    assert (skipping.rollout_buffer.advantages == 0).any()
    assert_allclose(weights(skipping.policy), weights(whole.policy), atol=1e-7)


def test_hybrid_grpo_branches_from_prefixes_and_learns_only_what_follows_them(tiny):
    texts, model = [], writer(HybridGRPO, tiny, reward_transform="tanh")
    model.learn(64, Hook(step=lambda hook: texts.extend(hook.locals["actions"])))
    states = model.rollout_buffer.observations
    completions = states["completion"][states["position"] == 0]
    prompts = {model.policy.encode(row["prompt"]) for row in ROWS}
    assert [each.context in prompts for each in completions] == [True] * 16 + [False] * 16
    assert len(states["position"]) == sum(len(each.tokens) for each in completions)
    for text, each in zip(texts[48:], completions[16:], strict=True):
        assert len(text) <= 6 and model.policy.decode([*each.context, *each.tokens]).split(":", 1)[1] == text


@pytest.mark.parametrize("lora", [True, False])
def test_beta_measures_the_distance_to_the_base_model(tiny, lora):
    model = writer(GRPO, tiny, beta=0.1, policy_kwargs={"lora": lora}).learn(96)
    batch, base = model.rollout_buffer, AutoModelForCausalLM.from_pretrained(tiny)
    completions = batch.observations["completion"][batch.observations["position"] == 0]
    expected = th.cat([plain_log_probs(base, each) for each in completions]).detach()
    assert_allclose(batch.reference_log_probs[:, 0], expected, atol=1e-4)
    assert model.logger.name_to_value["train/reference_kl"] > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "importance_sampling_level": "episode", "n_epochs": 2, "batch_size": 20},
        {"loss_type": "dapo", "dynamic_sampling": True, "group_size": 2, "clip_range_high": 0.28},
        {"reward_funcs": [lambda episode: len(episode.actions[0])], "leave_one_out": True},
        {"policy_kwargs": {"model_kwargs": {"dtype": "bfloat16"}, "lora": {"r": 2}}},
    ],
)
def test_grpos_options_apply_with_several_envs_too(tiny, options):
    def train():
        return writer(GRPO, tiny, make_vec_env(lambda: TextEnv(ROWS, has_it, 6), 2), **options).learn(64)

    model = train()
    assert any(each.any() for name, each in model.policy.state_dict().items() if "lora_B" in name)
    assert_array_equal(*(th.cat([each.ravel() for each in one.policy.state_dict().values()]) for one in (model, train())))


def test_a_short_run_of_a_real_model(tmp_path):
    options = {"policy_kwargs": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "n_steps": 4, "group_size": 4, "seed": 0}
    rows = [{"prompt": [{"role": "user", "content": "Name a colour."}]}]
    model = MaxRL("CausalLMPolicy", TextEnv(rows, lambda completion: len(completion), 3), **options).learn(4)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-6
    assert any(each.any() for name, each in model.policy.state_dict().items() if "lora_B" in name)
    assert "Paris" in model.predict("The capital of France is", deterministic=True)[0]

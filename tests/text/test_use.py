"""A language model in SB3's tools and ours, and what is refused."""

import subprocess
import sys
from pathlib import Path

import datasets
import gymnasium as gym
import peft
import pytest
import torch as th
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError, cli
from sb3_hybrid_grpo.compare import Variant, training
from sb3_hybrid_grpo.text import TextEnv
from tests.comparison_helpers import job_of
from tests.helpers import ALGORITHMS, Hook, scalars, weights
from tests.text_models import ROWS, has_it, repeats_it, save_tiny, writer


def test_the_package_imports_none_of_it():
    code = "import sys, sb3_hybrid_grpo; print({'transformers', 'peft', 'sb3_hybrid_grpo.text'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_dataset_of_chats_with_weighted_rewards():
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "a"}], "letter": "a", "completion": "?"}] * 2)
    env = TextEnv(rows, [repeats_it, lambda completion, **row: len(row)], reward_weights=[1, 0.5])
    assert env.reset(seed=3)[0] == [{"role": "user", "content": "a"}]
    assert env.step("ab")[1:] == (2.0, True, False, {"is_success": True, "rewards": {"repeats_it": 1, "lambda": 2}})


def test_the_shipped_task_holds_its_test_prompts_out():
    train, test = (gym.make("Largest-v0", split=split) for split in ("train", "test"))
    assert not set.intersection(*({frozenset(row["numbers"]) for row in each.unwrapped.rows} for each in (train, test)))
    small, _, large = sorted(test.unwrapped.rows[0]["numbers"])
    for text, scores in ((f" {large}, 3", [1, 1]), (f"{small} {large}", [0, 1]), (f"{large}0", [0, 0]), ("", [0, 0])):
        test.reset(seed=0)
        assert list(test.step(text)[4]["rewards"].values()) == scores


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_saved_model_holds_its_adapters_alone_and_goes_on(tiny, tmp_path, algorithm):
    model = writer(algorithm, tiny).learn(64)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", TextEnv(ROWS, has_it, 2))
    assert all("lora_" in name or "value_net" in name for name in model.get_parameters()["policy"])
    assert_array_equal(weights(loaded.policy), weights(model.policy))
    assert max(map(len, loaded.predict(["a:"] * 20)[0])) == 2
    assert loaded.learn(32, reset_num_timesteps=False).num_timesteps == 96
    assert 0 <= evaluate_policy(loaded, make_vec_env(lambda: TextEnv(ROWS, has_it), 3), 6)[0] <= 1


def test_plain_peft_opens_the_exported_adapters(tiny, tmp_path):
    policy, tokens = writer(MaxRL, tiny).learn(64).policy, th.tensor([[1, 2, 7]])
    policy.save_pretrained(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tiny)
    assert not th.allclose(base(tokens).logits, policy.lm(tokens).logits, atol=1e-3)
    th.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(tokens).logits, policy.lm(tokens).logits)


@pytest.mark.parametrize("algorithm", [HybridGRPO, MaxRL])
def test_logs_budgets_checkpoints_and_targets(tiny, tmp_path, algorithm):
    def learn(callback=None):
        model = writer(algorithm, tiny, tensorboard_log=tmp_path)
        return model.learn(callback=callback, simulator_steps=600, checkpoint=tmp_path / "job", keep_best=True)

    stopped, model = learn(Hook(step=lambda hook: hook.num_timesteps < 70)), learn()
    assert stopped.num_timesteps == 70 and 480 <= model.num_simulator_steps < 800 and model.num_timesteps < 400
    folder = tmp_path / f"{algorithm.__name__}_1"
    assert scalars(folder).keys() > {
        "text/pass@1",
        "text/pass@8",
        "text/mean_length",
        "rewards/has_it",
        "eval/policy_mean_reward",
    }
    assert (
        "→"
        in EventAccumulator(str(folder)).Reload().Tensors("text/samples/text_summary")[0].tensor_proto.string_val[0].decode()
    )


def test_yaml_train_enjoy_and_compare(tiny, project, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [])
    Path("text.yml").write_text(f"Largest-v0:\n  n_timesteps: 32\n  policy_kwargs: {{model: {tiny}}}\n")
    cli.main("train --algo maxrl --env Largest-v0 -conf text.yml --eval-freq 16 --seed 0".split())
    cli.main("enjoy --algo maxrl --env Largest-v0 -f logs -n 3 --no-render".split())
    assert "Mean episode length: 1.00" in capsys.readouterr().out
    outcome = training.train(job_of(Variant("a", "hybrid_grpo", conf="text.yml"), "Largest-v0"))
    assert outcome["curve"][-1]["timesteps"] == 32 < outcome["curve"][-1]["simulator_steps"]


REFUSALS = {
    "has 30 tokens.*room for 1 to 26": lambda tiny: writer(
        GRPO, tiny, TextEnv([*ROWS * 50, {"prompt": "a" * 30}], len, 6)
    ).learn(1),
    "Row 1 has no column 'letter', which the reward function has_it": lambda _: TextEnv([ROWS[0], {"prompt": "a"}], has_it),
    "Row 0 has no column 'prompt'.*question": lambda _: TextEnv([{"question": "a"}], len),
    "prompt of row 0 is ''": lambda _: TextEnv([{"prompt": ""}], len),
    "take one split": lambda _: TextEnv({"train": ROWS}, has_it),
    "cannot load './no such model'": lambda _: writer(GRPO, "./no such model"),
    "NAME_OR_FOLDER": lambda _: GRPO("CausalLMPolicy", TextEnv(ROWS, has_it)),
    "go only with each other": lambda _: GRPO("MlpPolicy", TextEnv(ROWS, has_it)),
    "needs learn_from='every_step'": lambda tiny: writer(HybridGRPO, tiny, learn_from="first_action"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_is_named(tiny, message):
    with pytest.raises(OptionError, match=message):
        REFUSALS[message](tiny)


def test_a_model_that_could_never_stop_is_refused(tmp_path):
    with pytest.raises(OptionError, match="no pad token and no end token"):
        writer(GRPO, save_tiny(tmp_path, eos_token=None))


@pytest.mark.parametrize("bad", [None, float("nan")])
def test_a_reward_that_is_no_number_is_refused_before_any_update(tiny, bad):
    model = writer(GRPO, tiny, TextEnv(ROWS, lambda completion: bad if "a" in completion else len(completion)))
    before = weights(model.policy)
    with pytest.raises(ValueError, match=f"lambda returned {bad} for '.*a.*' in row"):
        model.learn(64)
    assert_array_equal(weights(model.policy), before)


def test_rewards_that_never_differ_are_reported_once(tiny):
    with pytest.warns(UserWarning, match="nothing to learn from") as caught:
        writer(GRPO, tiny, TextEnv(ROWS, lambda completion: 0, 1), group_size=2).learn(200)
    assert len(caught) == 1


def test_hybrid_grpo_takes_one_step_and_branches_with_many_envs_too(tiny):
    model = writer(HybridGRPO, tiny, make_vec_env(lambda: TextEnv(ROWS, has_it, 6), 4)).learn(128)
    contexts = {model.policy.decode(each.context) for each in model.rollout_buffer.observations["completion"]}
    assert model._n_updates == 2 and contexts - {row["prompt"] for row in ROWS}


def test_a_checkpoint_knows_its_prompts_and_a_policy_file_its_model(tiny, tmp_path):
    policy = writer(GRPO, tiny).learn(1, checkpoint=tmp_path).policy
    with pytest.raises(OptionError, match="env was"):
        writer(GRPO, tiny, TextEnv(ROWS[:2], has_it, 6)).learn(1, checkpoint=tmp_path)
    for env in (TextEnv([row | {"letter": "e"} for row in ROWS], has_it, 6), TextEnv(ROWS, repeats_it, 6)):
        with pytest.raises(OptionError, match="env was"):
            writer(GRPO, tiny, env).learn(1, checkpoint=tmp_path)
    policy.save(tmp_path / "policy")
    assert_array_equal(weights(type(policy).load(tmp_path / "policy")), weights(policy))

"""Prompts and reward functions as people bring them from TRL."""

import asyncio
import sys
from functools import partial

import pandas as pd
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv
from transformers import AutoModelForCausalLM

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError
from sb3_hybrid_grpo.text import TextEnv
from tests.helpers import weights
from tests.text.chatty import CHAT, ROWS, writer
from tests.text_models import has_it


def test_chats_rendered_beforehand_continued_and_with_arguments_for_the_template(chatty):
    policy = writer(chatty, chat_template_kwargs={"lead": "f"}).policy
    assert policy.encode(CHAT) == policy.encode("<s>fab:") == policy.encode("fab:") == (1, 7, 2, 3, 8)
    assert policy.encode([*CHAT, {"role": "assistant", "content": "c"}]) == (1, 7, 2, 3, 4)


def score(row, reward, completion):
    (env := TextEnv([row], reward)).reset(seed=0)
    return env.step(completion)[1]


def test_chats_from_parquet(chatty, tmp_path):
    pd.DataFrame([{"prompt": CHAT, "letter": "a"}]).to_parquet(tmp_path / "rows.parquet")
    (row,) = pd.read_parquet(tmp_path / "rows.parquet").to_dict("records")
    model = GRPO("CausalLMPolicy", TextEnv([row], has_it, 3), policy_kwargs={"model": chatty}).learn(32)
    assert score(row, has_it, "a") == 1 and isinstance(model.predict(row["prompt"])[0], str)


def test_the_models_text_and_fixed_arguments_come_before_columns():
    row = {"prompt": "a:", "completion": "a", "letter": "a", "weight": 5.0}
    assert score(row, lambda prompt, completion, letter: letter in completion, "fff") == 0
    assert score(row, partial(lambda completion, weight, **others: weight, weight=0.1), "a") == 0.1
    with pytest.raises(OptionError, match='other argument "completion"'):
        score(row, lambda prompt, response: 0, "a")
    with pytest.raises(OptionError, match="takes no argument"):
        score(row, lambda: 0, "a")


async def awaited(completions, **columns):
    return [len(each[0]["content"]) for each in completions]


@pytest.mark.parametrize(
    ("prompt", "reward", "expected"),
    [
        (CHAT, lambda completions, **kwargs: [each[0]["content"].count("a") for each in completions], 2),
        ("a:", lambda prompts, completions, letter: [len(prompts[0] + completions[0] + letter[0])], 6),
        ("a:", lambda completions, **kwargs: [None], 0),
        ("a:", lambda **kwargs: map(len, kwargs["completions"]), 3),
        ("a:", lambda prompts, **kwargs: [len(prompts[0])], 2),
        (CHAT, awaited, 3),
    ],
)
def test_rewards_written_for_trl(prompt, reward, expected):
    assert score({"prompt": prompt, "letter": "a"}, reward, "aba") == expected


def test_an_async_reward_works_inside_a_running_loop():
    async def alone(completion):
        return len(completion)

    async def notebook():
        return score({"prompt": CHAT}, [awaited, alone], "aba")

    assert asyncio.run(notebook()) == 6


def test_an_async_reward_may_keep_a_semaphore():
    semaphore = asyncio.Semaphore(1)

    async def judge():
        async with semaphore:
            return await asyncio.sleep(0, 1)

    async def votes(completions):
        return [sum(await asyncio.gather(judge(), judge()))]

    assert [score({"prompt": "a:"}, votes, "a") for _ in range(3)] == [2, 2, 2]


def test_an_async_reward_may_raise_anything_and_works_in_a_forked_worker():
    async def leaving(completions):
        sys.exit(3)

    with pytest.raises(SystemExit):
        score({"prompt": "a:"}, leaving, "a")
    assert score({"prompt": CHAT}, awaited, "ab") == 2
    env = SubprocVecEnv([lambda: TextEnv([{"prompt": CHAT}], awaited)], start_method="fork")
    env.reset()
    assert env.step(["abc"])[1] == 3
    env.close()


def test_a_reward_of_tokens_alone_serves_training_and_evaluation(chatty):
    seen = []

    def brevity(completion_ids, **kwargs):
        seen.extend(zip(kwargs["completions"], completion_ids, strict=True))
        return [-len(tokens) for tokens in completion_ids]

    model = GRPO("CausalLMPolicy", TextEnv(ROWS, brevity, 3), policy_kwargs={"model": chatty}, seed=0).learn(32)
    assert evaluate_policy(model, model.get_env(), 1)[0] == -len(seen[-1][1])
    assert len(seen) == 33 and all(type(text) is str and model.policy.decode(tokens) == text for text, tokens in seen)
    with pytest.raises(ValueError, match="only a model's own text"):
        score(ROWS[0], brevity, "a")


@pytest.mark.parametrize(
    ("other", "expected"),
    [(lambda completions: [None] * 5, [-2, -4, -3, -9, 0]), (lambda completion: 0, [-2, -4, 0, -9, 0])],
)
def test_a_completion_that_no_function_scores_is_neither_favoured_nor_punished(other, expected):
    env = TextEnv(ROWS, [lambda completions: [-2, -4, None, -9, None], other])
    completions = [(0, "a"), (0, "b"), (0, "c"), (1, "a"), (2, "a")]
    env.score_ahead(completions)
    assert [env.reset(seed=seed) and env.step(text)[1] for seed, text in completions] == expected


def test_what_only_trl_has_is_named(chatty):
    with pytest.raises(OptionError, match="log_metric, trainer_state, which only TRL"):
        TextEnv(ROWS, lambda completions, trainer_state, log_metric: [0])
    with pytest.raises(OptionError, match="is a model"):
        TextEnv(ROWS, AutoModelForCausalLM.from_pretrained(chatty))


def test_a_list_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"got 1 completions, and returned 0\.5"):
        score({"prompt": "a:"}, lambda completions: 0.5, "a")


@pytest.mark.parametrize(("algorithm", "n_envs"), [(GRPO, 1), (HybridGRPO, 2)])
def test_one_call_scores_an_envs_whole_rollout_and_trains_the_same(algorithm, n_envs, chatty):
    calls = []

    def in_lists(completions, completion_ids, letter, **others):
        calls.append(len(completions))
        assert all(len(text) <= len(tokens) for text, tokens in zip(completions, completion_ids, strict=True))
        return list(map(has_it, completions, letter))

    def trained(reward):
        env = make_vec_env(lambda: TextEnv(ROWS, reward, 6), n_envs)
        return weights(algorithm("CausalLMPolicy", env, policy_kwargs={"model": chatty}, seed=0).learn(64).policy)

    assert (trained(in_lists) == trained(has_it)).all() and calls == [32 // n_envs] * 2 * n_envs

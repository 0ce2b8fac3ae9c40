"""A Hugging Face token reaches the hub's client, and no file or message."""

import base64
import inspect
import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch as th
from numpy.testing import assert_array_equal
from transformers import AutoModelForCausalLM, AutoTokenizer

from sb3_hybrid_grpo import GRPO, MaxRL, OptionError
from sb3_hybrid_grpo.common.tokens import without_tokens
from tests import TESTS
from tests.helpers import ALGORITHMS, Hook, saved_under_numpy_2, weights
from tests.text_models import writer

TOKEN = "a-made-up-token"


def holds_token(data):
    if zipfile.is_zipfile(io.BytesIO(data)):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return any(holds_token(archive.read(name)) for name in archive.namelist())
    pickles = map(base64.b64decode, re.findall(rb'":serialized:": "(.*?)"', data))
    return any(TOKEN.encode() in each for each in (data, *pickles))


class WithoutHooks(pickle.Pickler):
    """Transformers hooks local functions into most of its models, which pickle refuses."""

    def persistent_id(self, thing):
        return "hook" if inspect.isfunction(thing) and "<locals>" in thing.__qualname__ else None


def with_token(token=TOKEN):
    return {"model_kwargs": {"token": token}}


@pytest.fixture
def sent(monkeypatch):
    """The token of each call that might go to the hub."""
    tokens = []
    for loader in (AutoModelForCausalLM, AutoTokenizer):

        def noting(*args, load=loader.from_pretrained, **kwargs):
            tokens.append(kwargs.get("token"))
            return load(*args, **kwargs)

        monkeypatch.setattr(loader, "from_pretrained", noting)
    return tokens


@pytest.mark.parametrize(
    "algorithm, arguments",
    [
        *[(algorithm, with_token()) for algorithm in ALGORITHMS],
        (GRPO, {"model_kwargs": {"use_auth_token": TOKEN, "dtype": th.float32}, "lora": False}),
        (GRPO, {"model_kwargs": {"token": TOKEN, "adapter_kwargs": {"token": TOKEN}}}),
    ],
)
def test_no_file_holds_it(tiny, tmp_path, sent, algorithm, arguments):
    given = repr(arguments)
    model = writer(algorithm, tiny, policy_kwargs=arguments).learn(1, checkpoint=tmp_path)
    assert sent == [TOKEN, TOKEN] and repr(arguments) == given
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.policy.save_pretrained(tmp_path / "export")
    with open(tmp_path / "pickle", "wb") as file:
        WithoutHooks(file).dump(model)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and holds_token(path.read_bytes())] == []
    assert_array_equal(weights(algorithm.load(tmp_path / "model").policy), weights(model.policy))


def test_it_can_be_passed_again_to_load(tiny, tmp_path, sent):
    writer(GRPO, tiny, policy_kwargs=with_token()).save(tmp_path / "model")
    GRPO.load(tmp_path / "model")
    GRPO.load(tmp_path / "model", token="second")
    GRPO.load(tmp_path / "model", policy_kwargs={"model": tiny} | with_token("third"))
    assert sent[::2] == sent[1::2] == [TOKEN, None, "second", "third"]
    with pytest.raises(ValueError, match="do not equal") as error:
        GRPO.load(tmp_path / "model", policy_kwargs={"model": "another"} | with_token())
    assert TOKEN not in str(error.value)


@saved_under_numpy_2
def test_the_token_in_a_file_of_an_earlier_release_is_not_passed_on(monkeypatch):
    monkeypatch.chdir(TESTS / "models" / "v2")
    MaxRL.load("text").save(file := io.BytesIO())
    assert holds_token(Path("text.zip").read_bytes()) and not holds_token(file.getvalue())


@pytest.mark.parametrize("later", [with_token("another"), {}])
def test_a_job_goes_on_with_another_token_or_none(tiny, tmp_path, later):
    writer(GRPO, tiny, policy_kwargs=with_token()).learn(64, Hook(step=lambda hook: hook.n_calls < 40), checkpoint=tmp_path)
    # Format 1 had the token in the job, and always a clip_range.
    with zipfile.ZipFile(tmp_path / "checkpoint.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["job.json"]) | {"format_version": 1}
    header["job"]["clip_range"] = 0.2
    header["job"]["policy_kwargs"] |= with_token()
    with zipfile.ZipFile(tmp_path / "checkpoint.zip", "w") as archive:
        for name, content in (members | {"job.json": json.dumps(header)}).items():
            archive.writestr(name, content)

    with pytest.raises(OptionError, match="policy_kwargs was") as error:
        writer(GRPO, tiny, policy_kwargs={"lora": False} | with_token()).learn(64, checkpoint=tmp_path)
    assert TOKEN not in str(error.value)
    writer(GRPO, tiny, policy_kwargs=later).learn(64, steps := Hook(), checkpoint=tmp_path)
    assert steps.num_timesteps == steps.n_calls + 40 and not holds_token((tmp_path / "checkpoint.zip").read_bytes())


@pytest.mark.parametrize(
    "value, clean",
    [
        ("dict(model_kwargs=dict(token='x', revision='y'))", "dict(model_kwargs=dict(token=None, revision='y'))"),
        ('{"use_auth_token": "x", "eos_token": "y"}', '{"use_auth_token": None, "eos_token": "y"}'),
        (f"dict(key='hf_{'x' * 34}')", "dict(key=None)"),
        ({"features_extractor_kwargs": {"token": "hf_x"}}, {"features_extractor_kwargs": {"token": None}}),
        ({"features_extractor_kwargs": {"token": "[CLS]"}}, {"features_extractor_kwargs": {"token": "[CLS]"}}),
        ({"model_kwargs": {"token": False}}, {"model_kwargs": {"token": False}}),
    ],
)
def test_tokens_are_told_from_what_only_has_that_name(value, clean):
    assert without_tokens(value) == clean

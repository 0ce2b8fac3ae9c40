"""A checkpoint holds nothing of what its env was given, in clear or as something that would confirm a guess."""

import base64
import json
import re
import shutil
import stat
import struct
import zipfile

import gymnasium as gym
import pytest

from sb3_hybrid_grpo import GRPO, FunctionSimulator, HybridGRPO, OptionError
from tests import TESTS
from tests.helpers import small
from tests.run.plants import Plant, go_on, made, new

SECRETS = {"login": "hunter22", "code": 90417733, "accounts": {"sk-live-KEY123": "lab"}}
TRACES = [b"hunter22", b"90417733", struct.pack("<i", 90417733), b"sk-live-KEY123"]


def traces_in(folder):
    with zipfile.ZipFile(folder / "checkpoint.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    content += b"".join(map(base64.b64decode, re.findall(rb'":serialized:": "(.*?)"', content)))
    return [trace for trace in TRACES if trace in content]


class Logs(gym.Wrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env, **arguments):
        gym.utils.RecordConstructorArgs.__init__(self, **arguments)
        super().__init__(env)


@pytest.mark.parametrize("make", [Plant, made, lambda **given: Logs(Plant(), **given)], ids=["init", "make", "wrapper"])
def test_no_member_holds_an_argument(tmp_path, make):
    go_on(new(make(**SECRETS)), tmp_path)
    assert traces_in(tmp_path) == []


def test_whoever_has_the_folder_cannot_tell_a_right_guess_from_a_wrong_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "owner"))
    go_on(new(made(code=1234)), tmp_path / "job")
    with pytest.raises(OptionError, match="code differs") as refusal:
        go_on(new(made(code=4321)), tmp_path / "job")
    assert not re.search("1234|4321", str(refusal.value))
    assert stat.S_IMODE((tmp_path / "owner" / "sb3_hybrid_grpo" / ".key").stat().st_mode) == 0o600

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "guesser"))
    for guess in (1234, 4321):
        with pytest.warns(UserWarning, match="cannot be compared"):
            assert go_on(new(made(code=guess)), shutil.copytree(tmp_path / "job", tmp_path / f"copy {guess}")) == 20


class Judge(Plant):
    def score(self, episode):
        return float(episode.rewards.sum())

    def simulate(self, observations, actions, rng):
        return observations + self.gain * actions, -(observations[:, 0] ** 2), observations[:, 0] > 9


def test_functions_do_not_bring_in_what_they_refer_to(tmp_path):
    def grpo():
        return small(GRPO, env, reward_funcs=env.score, learning_rate=lambda remaining: env.gain * remaining / 100)

    env = Judge(**SECRETS)
    assert [go_on(grpo(), tmp_path / "grpo") for _ in range(2)] == [10, 20]
    options = {"simulator": FunctionSimulator(env.simulate), "reward_transform": lambda rewards: env.price * rewards}
    go_on(small(HybridGRPO, env, learn_from="first_action", **options), tmp_path / "hybrid")
    assert traces_in(tmp_path / "grpo") == traces_in(tmp_path / "hybrid") == []

    loaded = GRPO.load(tmp_path / "grpo" / "checkpoint.zip", env)
    assert loaded.lr_schedule(0.3) == pytest.approx(0.0006)
    with pytest.raises(OptionError, match=r"Pass it again: load\(path, env, reward_funcs="):
        loaded.learn(1)
    assert go_on(GRPO.load(tmp_path / "grpo" / "checkpoint.zip", env, reward_funcs=env.score), tmp_path / "grpo") == 30


def test_an_older_checkpoint_loses_its_settings_as_it_goes_on(tmp_path):
    def header():
        return json.loads(zipfile.ZipFile(tmp_path / "checkpoint.zip").read("job.json"))

    shutil.copy(TESTS / "checkpoints" / "v2" / "GRPO.zip", tmp_path / "checkpoint.zip")
    assert "settings" in header()
    small(GRPO, policy_kwargs={"net_arch": [8]}).learn(200, checkpoint=tmp_path)
    assert header().keys() == {"format_version", "job"} and "#" not in json.dumps(header())

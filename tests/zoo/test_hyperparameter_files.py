"""YAML as people type it, through the real zoo in this process."""

import sys
import time
import unicodedata
from pathlib import Path

import gymnasium as gym
import pytest
import rl_zoo3.exp_manager
from numpy.testing import assert_array_equal

from sb3_hybrid_grpo import HybridGRPO, cli
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import OPTIONS
from sb3_hybrid_grpo.zoo import entries
from sb3_hybrid_grpo.zoo.yaml_files import parse_yaml, read_yaml
from tests import TESTS
from tests.helpers import weights

CASES = TESTS / "cases"
CLEAN = (CASES / "clean.yml").read_text()
NBSP = "\N{NO-BREAK SPACE}"


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(file, *flags):
        if not isinstance(file, Path):
            (tmp_path / "mine.yml").write_bytes(file if isinstance(file, bytes) else file.encode())
            file = tmp_path / "mine.yml"
        common = "train --algo hybrid_grpo --env CartPole-v1 --seed 0 --eval-freq -1 --verbose 0".split()
        cli.main([*common, "-f", str(tmp_path / "logs"), "-conf", str(file), *flags])
        return HybridGRPO.load(sorted(tmp_path.glob("logs/*/*/CartPole-v1.zip"))[-1])

    return run


@pytest.mark.parametrize(
    "file",
    [
        *sorted(CASES.glob("same-*.yml")),
        CLEAN.encode("utf-16"),
        CLEAN.replace("steps: 1000", "steps: 01000") + '  normalize: "False"\n',
    ],
    ids=lambda file: getattr(file, "name", ""),
)
def test_other_spellings_train_exactly_as_the_clean_file(train, file):
    clean, other = train(CASES / "clean.yml"), train(file)
    assert (clean.branch_steps, clean.ent_coef, clean.num_timesteps) == (8, 0.02, 1000)
    assert_array_equal(weights(other.policy), weights(clean.policy))


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 30))


@pytest.mark.parametrize(
    "file, message",
    [
        (CASES / "bad-decimal-comma.yml", "learning_rate='0,001'.*with a point"),
        (CASES / "bad-env-name.yml", "no entry for CartPole-v1.*'Cartpole-v1'"),
        (CASES / "bad-key-twice.yml", "line 9.*duplicate key .branch_steps"),
        (CASES / "bad-misspelt-key.yml", "'branch_step'. Did you mean 'branch_steps'"),
        (CASES / "bad-env-name-beside-default.yml", "no entry for CartPole-v1.*'CartPol-v1'"),
        (CASES / "bad-thousands-dot.yml", "n_timesteps='10.000'.*no separator"),
        ("default: {}\nCartPole: {}", "'CartPole'"),
        ("a: &a {}\nCartPole-v1:\n  <<: *a\n  gamma: 0.9\n  gamma: 0.8", "line 5.*duplicate key .gamma"),
        (CASES / "bad-tab.yml", "line 5.*tab"),
        (CASES / "bad-unknown-schedule.yml", "learning_rate='cos_0.001'.*lin_START"),
        ((CLEAN + "# réglages").encode("cp1252"), "line 9.*0xE9.*Save the file as UTF-8"),
        (CLEAN.replace("  ", NBSP * 2), "line 2.*no-break space"),
        (CASES / "missing.yml", "No such file"),
        ("", "empty"),
        ("default: {}\ncartpole_v1: {}", "'cartpole_v1'"),
        ("Acrobot-v1: {}", "no entry for CartPole-v1"),
        ("CartPole-v1:\n  gamma: 0.9\nn_steps: 5", "n_steps belongs to no entry"),
        ("CartPole-v1: {policy: mlppolicy.}", "Did you mean 'MlpPolicy'"),
        ("CartPole-v1: 5", "key: value"),
        ("CartPole-v1: {seed: 1}", "--seed"),
        ("CartPole-v1: {n_timesteps: 1:30}", "n_timesteps='1:30'"),
        ("CartPole-v1: {n_env: 2}", "Did you mean 'n_envs'"),
        ("CartPole-v1: {gamma: !!python/name:os.getcwd ''}", "line 1"),
        (CLEAN + "#" * 2**20, "larger than 1 MB"),
        (BOMB, "aliases expand"),
        ("CartPole-v1: &me {again: *me}", "refer to themselves"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:20]),
)
def test_a_bad_file_gets_a_short_message_at_once(train, tmp_path, file, message):
    train(CASES / "clean.yml", "-n", "1")  # The zoo's imports take longer than any refusal.
    started = time.process_time()
    with pytest.raises(SystemExit, match=f"{getattr(file, 'name', 'mine.yml')}.*{message}") as caught:
        train(file)
    assert len(caught.value.code.replace(str(CASES), "").replace(str(tmp_path), "")) < 300
    assert time.process_time() - started < 5 and len(list(tmp_path.glob("logs/*/*"))) == 1


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "mark, encoding", [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))]
)
def test_every_encoding_of_yaml_gives_the_same_values_and_lines(tmp_path, mark, encoding, newline):
    def read(text):
        (tmp_path / "mine.yml").write_bytes((mark + text.replace("\n", newline)).encode(encoding))
        return read_yaml(tmp_path / "mine.yml")

    assert read(CLEAN) == read_yaml(CASES / "clean.yml")
    for word in ("é", "±", "µs", "Ã©", "γ→1", "学习率", "🚀"):
        text = f"# {word * 20}{NBSP}\na: {word}  #{NBSP}x\nb: ['1{NBSP}m', \"{NBSP}\"]\n"
        assert read(text) == {"a": word, "b": [f"1{NBSP}m", NBSP]}
        for fault, cause in (("\x1b", r"control character U\+001B"), (NBSP, "no-break space")):
            with pytest.raises(OptionError, match=f"mine.yml, line 4: .*{cause}"):
                read(f"{text}c: 1{fault}\nd: 2\n")


@pytest.mark.parametrize(
    "line",
    [
        *(
            "~~b: 2",
            " ~b: 2",
            "  ~b: 2",
            "  b~: 2",
            "  b:~2",
            "  b: ~2",
            "  b: 1~000",
            "  b: 2~",
            "  b: 2~# why",
            "~",
            "~# why",
        ),
        *("  b: 'x'~", "  b:~'x'", "  b: [1,~2]", "  b: {c:~2}", "  b: &x~2", "  b: *x~", "  b: !!int~2", "  b: |~", "-~2"),
    ],
)
@pytest.mark.parametrize("space", ["no-break space", "narrow no-break space", "ideographic space", "zero width space"])
def test_an_invisible_character_is_named_with_its_line(line, space):
    text = f"Env-v0:  # ~\n  a: 1\n{line}\n  z: '~'\n".replace("~", unicodedata.lookup(space))
    with pytest.raises(OptionError, match=f"^mine.yml, line 3: it has an invisible {space}"):
        parse_yaml(text.encode(), "mine.yml")


@pytest.mark.parametrize(
    "data, message",
    [
        ("a: 1\n# 5 €\n".encode("cp1252"), "line 2: the byte 0x80 is not valid UTF-8"),
        ("a: 1\nb:\xa02\n".encode("cp1252"), "line 2: the byte 0xA0 is not valid UTF-8"),
        ("a: 1\nb: 2".encode("utf-16")[:-1], "line 2: the byte 0x.. is not valid UTF-16"),
        ("a: 1\n".encode("utf-16-le"), r"line 1: it has the control character U\+0000.*UTF-8"),
        (b"a: 1\n\n# \x1a", r"line 3: it has the control character U\+001A"),
        ("a: 1\nb: \x07", r"line 2: it has the control character U\+0007"),
        (f"a: >\n  dict(\n  {NBSP}b=1)".encode(), "line 3: it has an invisible no-break space"),
        (b"a: 1\nb: [2025-13-01]", "line 2: '2025-13-01' is no valid timestamp"),
        (b"a: 1\nb: !!bool maybe", "line 2: 'maybe' is no valid bool"),
        (b'a: 1\nb: "\\Uffffffff"', "line 2: "),
        (b"a: |\n  x\n  y\na: 2", "line 4: found duplicate key"),
        (b"a: 1\n---\na: 2", "line 2: .*another document"),
        (b"a: [1,\n", "line 2: expected"),
    ],
)
def test_a_refusal_is_one_line_with_the_place_and_the_cause(data, message):
    with pytest.raises(OptionError, match=f"^mine.yml, {message}") as caught:
        parse_yaml(data, "mine.yml")
    assert str(caught.value).isprintable()


def test_params_take_the_same_spellings(train):
    words = "ent_coef:lin_0.1 value_learning_rate:'lin_0.02_0.01' advantage:value squash_advantage:true n_epochs:2.0"
    words += " keep_best:false"
    model = train(CLEAN, "-n", "64", "-params", *words.split(), "policy_kwargs:dict(net_arch=[8])")
    assert (model.ent_coef(0.5), model.value_learning_rate(0)) == (0.05, 0.01)
    assert (model.advantage, model.squash_advantage, model.n_epochs, model.policy.net_arch) == ("value", True, 2, [8])
    with pytest.raises(SystemExit, match=r"-params.*Did you mean 'group_size'"):
        train(CLEAN, "-params", "grup_size:3")


def test_normalize_with_a_frame_stack_trains(train):
    model = train(CLEAN + "  normalize: true\n  frame_stack: 2\n", "-n", "128")
    assert model.observation_space.shape == (8,) and model.policy.scaler is None and model.num_simulator_steps > 128 * 20


def test_every_entry_of_the_zoos_ppo_file_is_valid():
    document = read_yaml(entries.zoo_file("ppo"))
    assert len(document) > 30
    for entry in document.values():
        assert entries.check_entry("hybrid_grpo", entry).keys() == entry.keys()


def test_the_zoos_ppo_entry_trains(train):
    model = train(entries.zoo_file("ppo"), "-n", "256")
    assert (model.n_envs, model.n_steps, model.clip_range(0.5)) == (8, 32, 0.1)


@pytest.mark.parametrize("algo", entries.ALGORITHMS)
def test_every_shipped_entry_builds_a_model(algo):
    document = read_yaml(entries.default_file(algo))
    assert {"default", "CartPole-v1", "Acrobot-v1", "Maze-v0"} <= document.keys()
    for env_id, entry in document.items():
        if entry.get("policy") == "CausalLMPolicy" and sys.version_info < (3, 11):  # Which Transformers needs.
            continue
        options = {key: value for key, value in entries.check_entry(algo, entry).items() if key in OPTIONS}
        options["policy_kwargs"] = eval(str(options.get("policy_kwargs")), vars(rl_zoo3.exp_manager))  # as the zoo does
        env = gym.make("CartPole-v1" if env_id == "default" else env_id)
        model = entries.ALGORITHMS[algo](entry.get("policy", "MlpPolicy"), env, **options)
        assert model.group_size > 1 or model.critic


def test_numbers_and_flags_are_read_as_people_mean_them():
    text = "Env-v0: {gamma: 1.000, env_kwargs: {render: no, name: 'no', g: 9.810, dt: 1e-3, n: 010}}"
    entry = entries.check_entry("hybrid_grpo", parse_yaml(text, "text")["Env-v0"])
    assert entry == {"gamma": 1.0, "env_kwargs": {"render": False, "name": "no", "g": 9.81, "dt": 0.001, "n": 10}}


@pytest.mark.parametrize("other", ["CartPole-v0", "CartPole-v7", "MyCartPole-v1"])
def test_another_env_with_a_like_name_is_no_misspelling(other):
    assert entries.choose_entry({other: {"gamma": 0}, "default": {}}, "CartPole-v1", "file") == {}

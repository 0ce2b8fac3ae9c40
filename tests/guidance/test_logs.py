"""``imitate((observations, actions))``."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance.log_formats import read_logs
from tests.guidance.tasks import PROBES, Room, actions_of, returns_of, thermostat
from tests.guidance.test_controllers import along_an_episode
from tests.helpers import ALGORITHMS
from tests.masked_envs import SPACES, Strict
from tests.toy_envs import AnySpaces

OBSERVATIONS = np.random.default_rng(0).uniform(280, 320, (300, 1))
ACTIONS = thermostat(OBSERVATIONS)


def cloned(logs, env=None, **options):
    return HybridGRPO("MlpPolicy", env or Room(), seed=0, **options).imitate(logs)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_logs_take_no_step(algorithm):
    model = algorithm("MlpPolicy", env := Room(), seed=0).imitate((OBSERVATIONS, ACTIONS))
    assert actions_of(model) == pytest.approx(thermostat(PROBES), abs=0.05)
    assert env.steps == model.imitation["simulator_steps"] == 0 and model.imitation["match"] > 0.99


def read(logs, observation_space=Room.observation_space):
    return read_logs(logs, observation_space, Room.action_space, masked=False)


def test_every_form_gives_what_arrays_do(tmp_path):
    rows, space = np.column_stack([OBSERVATIONS, OBSERVATIONS + 50]), spaces.Box(200, 400, (2,))
    table = pd.DataFrame({"room": rows[:, 0], "boiler": rows[:, 1], "heat": ACTIONS[:, 0]}, index=range(7, 307))
    columns = table[["room", "boiler"]]
    np.savez(tmp_path / "logs.npz", obs=rows, actions=ACTIONS, infos=[{}] * 300)
    forms = [
        (columns, table.heat),
        (columns.to_dict("list"), {"heat": table.heat}),
        (columns.to_dict("records"), table[["heat"]]),
        (columns.to_records(index=False), ACTIONS),
        [rows.tolist(), ACTIONS.ravel().tolist()],
        (iter(rows), ACTIONS.astype(str)),
        (th.tensor(rows), th.tensor(ACTIONS, requires_grad=True)),
        {"observations": rows, "actions": ACTIONS, "rewards": None},
        tmp_path / "logs.npz",
    ]
    for form in forms:
        logs = read(form, space)
        assert np.array_equal(logs.observations, np.float32(rows)) and np.array_equal(logs.actions, np.float32(ACTIONS))


def test_dicts_by_column_and_by_row():
    space = spaces.Dict(mode=spaces.Discrete(2), level=spaces.Box(200, 400, (1,)))
    columns = {"time": range(300), "level": OBSERVATIONS[:, 0], "mode": np.arange(300) % 2}
    table = pd.DataFrame(columns)
    for form in [(columns, ACTIONS), (table, ACTIONS), (table.to_dict("records"), ACTIONS), table.assign(action=ACTIONS)]:
        found = read(form, space).observations
        assert np.array_equal(found["level"], np.float32(OBSERVATIONS)) and np.array_equal(found["mode"], columns["mode"])
    model = HybridGRPO("MultiInputPolicy", AnySpaces(space), seed=0).imitate((columns, 2 * columns["mode"]))
    assert actions_of(model, {"mode": np.array([0, 1]), "level": np.float32([[300], [300]])}).tolist() == [0, 2]


def test_files(tmp_path):
    np.savez_compressed(tmp_path / "logs.npz", observations=OBSERVATIONS, actions=ACTIONS)
    with np.load(tmp_path / "logs.npz") as opened:
        for logs in (opened, str(tmp_path / "logs.npz")):
            model = cloned(logs)
            assert actions_of(model) == pytest.approx(thermostat(PROBES), abs=0.05)
    np.savez(tmp_path / "objects.npz", observations={"kelvin": OBSERVATIONS}, actions=ACTIONS)
    np.savez(tmp_path / "unnamed.npz", OBSERVATIONS, ACTIONS)
    (tmp_path / "logs.csv").write_text("kelvin,heat\n300,0\n")
    model.save(tmp_path / "model.zip")
    for name, cause in [
        ("objects.npz", "Python objects under 'observations'"),
        ("unnamed.npz", "no 'observations', but only 'arr_0', 'arr_1'"),
        ("logs.csv", "no .npz file"),
        ("model.zip", "is a saved model"),
        ("missing.npz", "There is no file"),
    ]:
        with pytest.raises(OptionError, match=cause):
            model.imitate(str(tmp_path / name))
    with np.load(tmp_path / "objects.npz", allow_pickle=True) as opened:
        assert np.array_equal(read(opened).observations, np.float32(OBSERVATIONS))


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    recorder = minari.DataCollector(Room())
    returns_of(thermostat, recorder)
    dataset = recorder.create_dataset("room/thermostat-v0")
    for logs in (read(dataset), read(list(dataset))):
        assert logs.ages.tolist() == [*range(1, 21)] * 10 and logs.actions == pytest.approx(thermostat(logs.observations))
    model = cloned(dataset, venv := VecFrameStack(make_vec_env(Room), 2))
    assert np.allclose(*along_an_episode(model, venv), atol=0.15)


def room(observation_space=Room.observation_space, action_space=Room.action_space):
    env = Room()
    env.observation_space, env.action_space = observation_space, action_space
    return env


@pytest.mark.parametrize(
    "env, logs, cause",
    [
        (room(), (OBSERVATIONS * 1.8 - 459.67, ACTIONS), r"observation\[0\] runs from 44.* bounds are 200 and 400"),
        (room(spaces.Box(-np.inf, np.inf, (1,))), (OBSERVATIONS - 273.15, ACTIONS), "other units"),
        (room(action_space=spaces.Box(-3000, 3000, (1,))), (OBSERVATIONS, ACTIONS), "actions run from .* other units"),
        (room(action_space=spaces.Box(0, 100, (1,))), (OBSERVATIONS, ACTIONS / 4 + 0.5), "actions run from .* other units"),
        (gym.wrappers.NormalizeObservation(room()), (OBSERVATIONS, ACTIONS), "NormalizeObservation"),
    ],
)
def test_logs_in_other_units_are_refused(env, logs, cause):
    with pytest.raises(OptionError, match=cause):
        cloned(logs, env)


def test_logs_may_pass_bounds_that_the_env_passes_and_be_rounded():
    env = room(spaces.Box(-1, 1, (1,)), spaces.Box(-1.66666, 1.66666, (1,)))
    model = cloned((OBSERVATIONS, ACTIONS.clip(-1.6667, 1.6667)), env)
    assert actions_of(model) == pytest.approx(thermostat(PROBES), abs=0.05)


@pytest.mark.parametrize("wrap", [VecNormalize, lambda venv: VecFrameStack(VecNormalize(venv), 2)])
def test_logs_are_raw_whatever_the_wrappers(wrap):
    model = cloned((OBSERVATIONS, ACTIONS), venv := wrap(make_vec_env(Room)))
    assert np.allclose(*along_an_episode(model, venv), atol=0.15)


def test_masks_explain_choices_that_observations_do_not():
    rng = np.random.default_rng(0)
    masks = np.column_stack([rng.random((300, 2)) < 0.5, np.ones(300, bool)])
    logs, env = (rng.uniform(-1, 1, (300, 2)), masks.argmax(axis=1)), Strict(SPACES["few"])
    with pytest.warns(UserWarning, match="may do worse"):
        cloned(logs, env, use_masking=True)
    assert cloned((*logs, masks), env, use_masking=True).imitation["match"] == 1
    with pytest.raises(OptionError, match=f"Row {masks[:, 0].argmin()} of the actions is 0, which its action mask forbids"):
        cloned((logs[0], [0] * 300, masks), env, use_masking=True)


def with_row(column, value):
    return [*column[:17], value, *column[18:]]


@pytest.mark.parametrize(
    "logs, cause",
    [
        ((OBSERVATIONS, ACTIONS[:-1]), "300 observations and 299 actions, so row 299"),
        ((OBSERVATIONS, with_row(ACTIONS, [3.01])), r"Row 17 of the actions is \[3.01\], which lies outside"),
        ((OBSERVATIONS, with_row(ACTIONS, "0,5")), "Row 17 of the actions is '0,5', which is no array of numbers"),
        ((with_row(OBSERVATIONS, [np.nan]), ACTIONS), "Row 17 of the observations .* not finite"),
        ((with_row(OBSERVATIONS, [1, 2]), ACTIONS), r"Row 17 of the observations is an array of shape \(2,\)"),
        (([], []), "0 rows"),
        ((OBSERVATIONS,), "1 parts"),
        ((OBSERVATIONS, ACTIONS, ACTIONS), "no use_masking"),
        ((OBSERVATIONS, None), "The actions must have a row for each step"),
    ],
)
def test_bad_logs(logs, cause):
    with pytest.raises(OptionError, match=cause):
        cloned(logs)

"""``imitate((observations, actions))``."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.errors import OptionError
from tests.guidance.tasks import PROBES, Room, actions_of, thermostat
from tests.guidance.test_controllers import along_an_episode
from tests.helpers import ALGORITHMS, weights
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


def test_tables_lists_and_text_give_what_arrays_do():
    table = pd.DataFrame({"kelvin": OBSERVATIONS[:, 0], "heat": ACTIONS[:, 0]}, index=range(7, 307))
    forms = [
        (table[["kelvin"]], table.heat),
        [OBSERVATIONS.tolist(), ACTIONS.ravel().tolist()],
        (iter(OBSERVATIONS), ACTIONS.astype(str)),
    ]
    expected = weights(cloned((OBSERVATIONS, ACTIONS)).policy)
    assert all(np.array_equal(weights(cloned(logs).policy), expected) for logs in forms)


def test_dicts_by_column_and_by_row():
    env = AnySpaces(spaces.Dict(mode=spaces.Discrete(2), level=spaces.Box(200, 400, (1,))))
    columns = {"mode": np.arange(300) % 2, "level": OBSERVATIONS, "time": range(300)}
    for observations in (
        columns,
        pd.DataFrame(columns | {"level": OBSERVATIONS[:, 0]}),
        pd.DataFrame(columns | {"level": 300}).to_dict("records"),
    ):
        model = HybridGRPO("MultiInputPolicy", env, seed=0).imitate((observations, 2 * columns["mode"]))
        assert actions_of(model, {"mode": np.array([0, 1]), "level": np.float32([[300], [300]])}).tolist() == [0, 2]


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

"""What reaches TensorBoard and SB3's other logs."""

import json

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common import logger

from sb3_hybrid_grpo import HybridGRPO
from tests.helpers import ALGORITHMS, hybrid_and_grpo, scalars, small


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_tensorboard_has_ppos_keys_and_resuming_continues_the_curves(tmp_path, algorithm):
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log=str(tmp_path)).learn(128)
    model = small(algorithm, tensorboard_log=tmp_path).learn(128)
    halfway = model.num_timesteps, model.num_simulator_steps
    model.learn(128, reset_num_timesteps=False)
    curves = scalars(tmp_path / f"{algorithm.__name__}_1")

    missing = set() if algorithm is HybridGRPO else {"train/value_loss", "train/explained_variance"}
    assert scalars(tmp_path / "PPO_1").keys() - curves.keys() == missing
    assert {"groups/spread", "groups/no_signal_share"} <= curves.keys()
    costs = curves["time/simulator_steps"]
    assert (np.diff(costs, axis=0) > 0).all()
    assert halfway in costs and costs[-1] == (model.num_timesteps, model.num_simulator_steps)
    if algorithm is HybridGRPO:
        assert all(0 < share < 1 for _, share in curves["time/branching_share"])
    assert model.learn(1).num_simulator_steps < halfway[1]


@hybrid_and_grpo
def test_every_logger_format(tmp_path, capsys, algorithm):
    model = small(algorithm)
    model.set_logger(logger.configure(str(tmp_path), ["stdout", "log", "csv", "json", "tensorboard"]))
    model.learn(100)
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    assert last["time/simulator_steps"] == pd.read_csv(tmp_path / "progress.csv")["time/simulator_steps"].max()
    assert last["time/simulator_steps"] == scalars(tmp_path)["time/simulator_steps"][-1][1] == model.num_simulator_steps
    assert "simulator_steps" in capsys.readouterr().out and "simulator_steps" in (tmp_path / "log.txt").read_text()


def test_verbose_says_once_for_each_plan_how_the_env_is_branched(capsys):
    model = small(HybridGRPO, "Pendulum-v1", verbose=1).learn(64)
    assert capsys.readouterr().out.count("array code for classic control (exact), because its equations are built in.") == 1
    assert 64 * 32 < model.num_simulator_steps <= 64 * 33

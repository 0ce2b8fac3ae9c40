"""The real commands: in a process of their own, or in this one where that makes no difference."""

import pickle
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import A2C, PPO

from sb3_hybrid_grpo import cli
from sb3_hybrid_grpo.zoo.entries import ALGORITHMS
from tests import TESTS
from tests.helpers import scalars, weights
from tests.toy_envs import AnySpaces, Scripted

COMMAND = Path(sys.executable).with_name("sb3-hybrid-grpo")


@pytest.fixture
def run(tmp_path):
    def run(words, program=(COMMAND,), status=0):
        result = subprocess.run([*program, *words.split()], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.mark.slow
def test_train_resume_enjoy_record_and_plot(run, tmp_path):
    common = "--algo hybrid_grpo --env gymnasium.envs:CartPole-v1"
    first = "logs/hybrid_grpo/CartPole-v1_1/CartPole-v1.zip"
    output = run(f"train {common} -n 512 --seed 0 --eval-freq 256 --eval-episodes 1 -tb curves")
    assert str(Path("sb3_hybrid_grpo", "zoo", "hyperparams", "hybrid_grpo.yml")) in output
    curves = scalars(tmp_path / "curves/CartPole-v1/HybridGRPO_1")
    assert [step for step, _ in curves["eval/mean_reward"]] == [256, 512] and curves["time/simulator_steps"][-1][1] > 10_000

    resume = f"--trained-agent {first} --vec-env subproc -params n_envs:2 branch_steps:5"
    run(f"train {common} -n 512 --eval-freq 256 --eval-episodes 1 {resume}")
    before, after = (ALGORITHMS["hybrid_grpo"].load(tmp_path / first.replace("_1", number)) for number in ("_1", "_2"))
    assert (after.n_envs, after.branch_steps, after._n_updates) == (2, 5, 2 * before._n_updates)

    assert "Episode Reward" in run(f"enjoy {common} -f logs -n 500 --no-render")
    run(f"record_video {common} -f logs -n 10 -o videos --no-render")
    assert [video.stat().st_size > 1000 for video in (tmp_path / "videos").glob("*.mp4")] == [True]
    run("plot_train -a hybrid_grpo --env gymnasium.envs:CartPole-v1 -f logs -w 2")
    assert "HYBRID_GRPO" in run("all_plots -a hybrid_grpo -e CartPole-v1 -f logs -o scores --no-display")
    assert len(pickle.loads((tmp_path / "scores.pkl").read_bytes())["CartPole-v1"]) == 1


def test_a_file_or_a_flag_may_give_a_budget(train, tmp_path):
    (tmp_path / "short.yml").write_text("default: {policy: MlpPolicy, simulator_steps: 2e3, n_steps: 32}")
    train("--algo hybrid_grpo --env LostSales-v0 -conf short.yml -P")
    assert (
        ALGORITHMS["hybrid_grpo"].load(tmp_path / "logs/hybrid_grpo/LostSales-v0_1/LostSales-v0.zip").num_simulator_steps
        == 63 * 32
    )
    train("--algo ppo --env CartPole-v1 -params seconds:1")
    assert 0 < PPO.load(tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1.zip").num_timesteps < 50_000


@pytest.mark.parametrize("algo", [pytest.param("grpo", marks=pytest.mark.slow), "maxrl"])
def test_episode_algorithms_train_in_workers_and_are_enjoyed(train, capsys, algo):
    train(f"--algo {algo} --env Maze-v0 -n 300 --vec-env subproc -params n_envs:2 n_steps:50 normalize:True")
    cli.main(f"enjoy --algo {algo} --env Maze-v0 -f logs -n 100 --no-render".split())
    assert "Success rate" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.slow
def test_a_study_of_two_trials(train, tmp_path, algo):
    study = "--storage sqlite:///study.db --study-name short"
    flags = "-n 200 -optimize --n-trials 2 --no-optim-plots --eval-episodes 1 --seed 0"
    train(f"--algo {algo} --env CartPole-v1 {flags} {study}")
    trials = optuna.load_study(study_name="short", storage=f"sqlite:///{tmp_path}/study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2
    for trial in trials:
        train(f"--algo {algo} --env CartPole-v1 -n 1 --trial-id {trial.number} {study} -f {trial.number} -params n_epochs:3")
        model = ALGORITHMS[algo].load(next(tmp_path.glob(f"{trial.number}/*/*/CartPole-v1.zip")))
        assert model.lr_schedule(1) == pytest.approx(trial.params["initial_learning_rate"], rel=0.01) and model.n_epochs == 3


def test_trial_0_serves_the_zoos_own_algorithms_and_a_missing_trial_is_refused(train, project):
    from rl_zoo3 import hyperparams_opt  # Importing the zoo replaces Gymnasium's TimeLimit, so not before a test needs it.

    (study := optuna.create_study(study_name="s", storage="sqlite:///s.db")).enqueue_trial({"learning_rate": 0.00123})
    hyperparams_opt.sample_a2c_params(study.ask(), 2, 1, {})
    train("--algo a2c --env CartPole-v1 -n 1 --trial-id 0 --storage sqlite:///s.db --study-name s")
    assert A2C.load(project / "logs/a2c/CartPole-v1_1/CartPole-v1.zip").lr_schedule(1) == 0.00123
    for flags, message in (
        ("--trial-id 0 --study-name s", "needs the --storage"),
        ("--trial-id 1 --storage sqlite:///s.db --study-name s", "no study 's' with a trial 1"),
        ("--trial-id 0 --storage sqlite:///s.db --study-name t", "no study 't'"),
    ):
        with pytest.raises(SystemExit, match=message):
            train(f"--algo grpo --env CartPole-v1 {flags}")


@pytest.mark.slow
def test_the_zoos_own_algorithms_work_through_python_m(run, tmp_path):
    run("train --algo ppo --env CartPole-v1 -n 256", program=(sys.executable, "-m", "sb3_hybrid_grpo"))
    assert PPO.load(tmp_path / "logs/ppo/CartPole-v1_1/CartPole-v1.zip").n_steps == 32


def test_register_serves_a_users_own_script(run, tmp_path):
    script = "import sb3_hybrid_grpo\nsb3_hybrid_grpo.zoo.register()\nfrom rl_zoo3.train import train\ntrain()\n"
    (tmp_path / "mine.py").write_text(script)
    run("mine.py --algo maxrl --env FrozenLake-v1 -n 100", program=(sys.executable,))
    assert ALGORITHMS["maxrl"].load(tmp_path / "logs/maxrl/FrozenLake-v1_1/FrozenLake-v1.zip").scale_rewards == "tail"


def test_a_bad_file_ends_with_a_message_and_a_status(run, tmp_path):
    (tmp_path / "mine.yml").write_text("CartPole-v1:\n  gamma: 2\n")
    assert "mine.yml: gamma=2" in run("train --algo grpo --env CartPole-v1 -conf mine.yml", status=1)


def test_check_finds_a_users_env_in_the_working_folder(run, tmp_path):
    (tmp_path / "plant.py").write_text(
        (TESTS / "user_envs.py").read_text() + '\ngym.register("Plant-v0", entry_point=GlobalState)\n'
    )
    assert "Plant-v0 is branched through snapshots" in run("check Plant-v0 --gym-packages plant --simulator snapshot")


@pytest.fixture
def train(project, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    return lambda words: cli.main(f"train --eval-freq -1 --verbose 0 {words}".split())


def test_train_takes_a_module_before_the_id_and_goes_on_from_a_checkpoint(train, project):
    for _ in range(2):
        train("--algo grpo --env my_envs:Guess-v0 -n 80 -params n_steps:40 --checkpoint job")
    first, second = (ALGORITHMS["grpo"].load(project / f"logs/grpo/Guess-v0_{run}/Guess-v0.zip") for run in (1, 2))
    assert (weights(first.policy) == weights(second.policy)).all() and second.num_timesteps == 80


@pytest.mark.parametrize(
    ("space", "policy"),
    [(spaces.Dict(x=spaces.Discrete(2)), "MultiInputPolicy"), (spaces.Box(0, 255, (36, 36, 1), np.uint8), "CnnPolicy")],
)
def test_the_default_entry_takes_its_policy_from_the_space(train, project, monkeypatch, space, policy):
    monkeypatch.setitem(gym.registry, "Any-v0", EnvSpec("Any-v0", lambda: AnySpaces(space)))
    train("--algo grpo --env Any-v0 -n 1 -params n_steps:4 group_size:2")
    assert type(ALGORITHMS["grpo"].load(project / "logs/grpo/Any-v0_1/Any-v0.zip").policy).__name__ == policy


@pytest.mark.slow
def test_an_entry_with_a_critic_is_tuned_in_its_own_space(train, project):
    study = "-optimize --n-trials 2 --no-optim-plots --storage sqlite:///s.db --study-name s"
    train(f"--algo maxrl --env FrozenLake-v1 -n 200 {study}")
    trials = optuna.load_study(study_name="s", storage="sqlite:///s.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2 and "gae_lambda" in trials[0].user_attrs


@pytest.mark.parametrize("given, left_out", [("gae_lambda:0.8", "learn_from"), ("advantage:paper", "branch_steps")])
def test_a_study_searches_only_what_goes_with_its_entry(train, given, left_out):
    study = "-optimize --n-trials 2 --no-optim-plots --eval-episodes 1 --storage sqlite:///s.db --study-name s"
    train(f"--algo hybrid_grpo --env CartPole-v1 -n 16 --seed 0 {study} -params {given}")
    for trial in optuna.load_study(study_name="s", storage="sqlite:///s.db").trials:
        assert trial.state.name == "COMPLETE" and "gamma" in trial.user_attrs and left_out not in trial.user_attrs


def test_a_progress_bar_hides_no_refusal(train, monkeypatch):
    clock = EnvSpec("Clock-v0", lambda: Scripted(lambda env, action: (time.perf_counter(), env.time > 5, False)))
    monkeypatch.setitem(gym.registry, "Clock-v0", clock)
    with pytest.raises(SystemExit, match="does not repeat"):
        train("--algo hybrid_grpo --env Clock-v0 -P -params group_size:2")


def test_check_reports_or_says_what_is_wrong(capsys):
    cli.main(["check", "Taxi-v4"])
    assert "Taxi-v4 is branched through snapshots (exact)" in capsys.readouterr().out
    cli.main(["check", "CartPole-v1", "--simulator-steps", "5000"])
    assert 'plan for 5,000 simulator steps:\n- learn_from="q_critic"' in capsys.readouterr().out
    for env_id, message in (("Taxii-v4", "Did you mean"), ("Blackjack-v1", "not supported")):
        with pytest.raises(SystemExit, match=message):
            cli.main(["check", env_id])

"""A job that is stopped, and goes on when its script runs again."""

import os
import shutil
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError
from tests import TESTS
from tests.helpers import ALGORITHMS, Hook, every_step, saved_under_numpy_2, scalars, small, weights
from tests.toy_envs import AnySpaces

FIXTURES = TESTS / "checkpoints"
VERSIONS = [
    pytest.param(folder.name, marks=() if folder.name in ("v1", "v2") else saved_under_numpy_2)
    for folder in sorted(FIXTURES.iterdir())
]


def signal_at(timestep, number=signal.SIGINT):
    return Hook(step=lambda hook: os.kill(os.getpid(), number) if hook.num_timesteps == timestep else None)


def interrupt(model, total, at, folder, **arguments):
    with pytest.raises(KeyboardInterrupt):
        model.learn(total, signal_at(at), checkpoint=folder, **arguments)
    return model


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_job_goes_on_to_its_first_budget_with_its_schedule_and_its_log(tmp_path, algorithm):
    def make():
        return small(algorithm, "Pendulum-v1", learning_rate="lin_0.001", tensorboard_log=tmp_path / "logs", **cut)

    cut = {} if algorithm is HybridGRPO else {"max_episode_steps": 8}
    stopped, seen = interrupt(make(), 480, 250, tmp_path / "job"), []
    make().learn(24)  # Another run of the same name comes between.
    model = make().learn(
        480, Hook(rollout_start=lambda hook: seen.append(weights(hook.model.policy))), checkpoint=tmp_path / "job"
    )
    assert_array_equal(seen[0], weights(stopped.policy))
    assert 480 <= model.num_timesteps < 480 + 24
    steps, rates = np.transpose(scalars(tmp_path / "logs" / f"{algorithm.__name__}_1")["train/learning_rate"])
    assert steps[0] < 100 and steps[-1] >= 480 and (np.diff(rates) < 0).all() and rates[-1] < 1e-4


def test_it_goes_on_with_new_random_numbers_and_the_old_statistics(tmp_path):
    def make():
        return every_step(VecNormalize(make_vec_env("Pendulum-v1")))

    def note(hook):
        seen.append(hook.model.env.old_obs.tobytes())
        return hook.num_timesteps != 40

    seen = []
    first = make().learn(80, Hook(step=note), checkpoint=tmp_path)
    second = make().learn(80, Hook(step=note), checkpoint=tmp_path)
    assert len(set(seen)) == len(seen) == 80
    assert second.env.obs_rms.count > first.env.obs_rms.count + 39


def test_sigterm_saves_and_exits_as_a_shell_expects(tmp_path):
    with pytest.raises(SystemExit) as exit_:
        every_step("CartPole-v1").learn(800, signal_at(20, signal.SIGTERM), checkpoint=tmp_path)
    assert exit_.value.code == 143 and HybridGRPO.load(tmp_path / "checkpoint.zip").num_timesteps == 20
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


class Signalling(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30:
            os.kill(os.getppid(), signal.SIGTERM)  # The test's own process, which waits for this step.
            time.sleep(0.2)
        return super().step(action)


def test_sigterm_saves_while_an_async_vector_env_owes_a_step(tmp_path):
    env = gym.vector.AsyncVectorEnv([lambda: Signalling(gym.make("Pendulum-v1"))], context="fork")
    with pytest.raises(SystemExit):
        HybridGRPO("MlpPolicy", env, learn_from="every_step", n_steps=8).learn(400, checkpoint=tmp_path)
    env.close(terminate=True)
    assert HybridGRPO.load(tmp_path / "checkpoint.zip").num_timesteps == 29


def test_a_crash_loses_only_the_last_rollout_and_leaves_no_litter(tmp_path):
    with pytest.raises(ZeroDivisionError):
        crash = Hook(step=lambda hook: 1 / (hook.num_timesteps - 20))
        every_step("CartPole-v1").learn(40, crash, checkpoint=tmp_path, checkpoint_seconds=0)
    assert HybridGRPO.load(tmp_path / "checkpoint.zip").num_timesteps == 16
    (tmp_path / ".checkpoint.zip.killed.partial").touch()
    every_step("CartPole-v1").learn(40, checkpoint=tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == ["checkpoint.zip"]


def test_seconds_and_simulator_steps_count_across_restarts(tmp_path):
    interrupt(every_step("CartPole-v1"), None, 20, tmp_path / "steps", simulator_steps=1000)
    assert (
        1000 <= every_step("CartPole-v1").learn(simulator_steps=1000, checkpoint=tmp_path / "steps").num_simulator_steps < 1300
    )
    spent = interrupt(every_step("CartPole-v1"), None, 20, tmp_path / "seconds", seconds=500)._seconds_trained
    clock = []
    every_step("CartPole-v1").learn(
        seconds=500,
        callback=Hook(step=lambda hook: bool(clock.append(hook.model._budget.seconds))),
        checkpoint=tmp_path / "seconds",
    )
    assert clock[0] > spent > 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_finished_job_returns_at_once_with_its_weights(tmp_path, algorithm):
    done = small(algorithm).learn(32, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="has finished.*nothing was trained") as caught:
        again = small(algorithm).learn(32, Hook(step=pytest.fail), checkpoint=tmp_path)
    assert len(caught) == 1
    assert_array_equal(weights(again.policy), weights(done.policy))
    assert again.num_timesteps == done.num_timesteps


OTHER_JOBS = {
    "batch_size was None, and is now 5": lambda: (small(GRPO, batch_size=5), 32),
    "learning_rate was": lambda: (small(GRPO, learning_rate=lambda remaining: 1e-3 * remaining), 32),
    "algorithm was 'GRPO'": lambda: (small(MaxRL), 32),
    "env was": lambda: (small(GRPO, gym.make("CartPole-v1", sutton_barto_reward=True)), 32),
    "total_timesteps was 32": lambda: (small(GRPO), 64),
}


@pytest.mark.parametrize("message", OTHER_JOBS)
def test_another_job_is_refused_and_the_folder_left_alone(tmp_path, message):
    small(GRPO).learn(32, checkpoint=tmp_path)
    before, (model, total) = (tmp_path / "checkpoint.zip").read_bytes(), OTHER_JOBS[message]()
    with pytest.raises(OptionError, match=message):
        model.learn(total, checkpoint=tmp_path)
    assert (tmp_path / "checkpoint.zip").read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: data[:20_000] + b"oops" + data[20_004:], lambda _: b""]
)
def test_a_damaged_file_is_named_and_kept(tmp_path, damage):
    small(GRPO).learn(32, checkpoint=tmp_path)
    path = tmp_path / "checkpoint.zip"
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(OptionError, match=r"checkpoint\.zip is damaged"):
        small(GRPO).learn(32, checkpoint=tmp_path)
    assert path.read_bytes() == damaged


def test_a_second_job_in_the_folder_is_refused(tmp_path):
    def intrude(hook):
        with pytest.raises(OptionError, match="Another job is running"):
            small(GRPO).learn(32, checkpoint=tmp_path)
        return False

    assert small(GRPO).learn(32, Hook(step=intrude), checkpoint=tmp_path).num_timesteps == 1


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_checkpoint_of_every_format_goes_on(tmp_path, algorithm, version):
    """Each file holds this job, stopped at timestep 100."""
    shutil.copy(FIXTURES / version / f"{algorithm.__name__}.zip", tmp_path / "checkpoint.zip")
    steps, model = (
        [],
        small(algorithm, policy_kwargs={"net_arch": [8]}, **{"learn_from": "auto"} if algorithm is HybridGRPO else {}),
    )
    model.learn(200, Hook(step=lambda hook: steps.append(hook.num_timesteps)), checkpoint=tmp_path)
    assert steps[0] == 101 and model.num_timesteps >= 200


def test_the_first_format_goes_on_though_it_has_its_envs_arguments_in_plain_text(tmp_path):
    def learn(map_name):
        model = small(GRPO, gym.make("FrozenLake-v1", map_name=map_name), policy_kwargs={"net_arch": [8]})
        model.learn(200, Hook(step=lambda hook: steps.append(hook.num_timesteps)), checkpoint=tmp_path)

    steps = []
    shutil.copy(FIXTURES / "v1" / "text_arguments.zip", tmp_path / "checkpoint.zip")
    with pytest.raises(OptionError, match="map_name differs") as refusal:
        learn("8x8")
    learn("4x4")
    assert steps[0] == 101 and "4x4" not in str(refusal.value)
    assert b"4x4" not in (tmp_path / "checkpoint.zip").read_bytes()


def test_paths_and_vec_normalizes_settings_belong_to_the_job(tmp_path):
    def learn(name="a", **settings):
        env = gym.make(EnvSpec("Any-v0", lambda file: AnySpaces()), file=Path(name))
        small(GRPO, VecNormalize(DummyVecEnv([lambda: env]), **settings)).learn(1, checkpoint=tmp_path)

    learn()
    for change, message in (({"name": "b"}, "env was"), ({"norm_obs": False}, "VecNormalize was")):
        with pytest.raises(OptionError, match=message):
            learn(**change)


def test_a_finished_job_does_not_undo_later_training(tmp_path):
    model = small(GRPO).learn(1, checkpoint=tmp_path).learn(1)
    with pytest.raises(OptionError, match="trained on since"):
        model.learn(1, checkpoint=tmp_path)


def normalised(kind=DummyVecEnv):
    """Two envs whose statistics differ."""

    def make(gravity):
        return lambda: gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", 8, g=gravity)))

    return kind([make(2), make(20)], *["fork"] * (kind is SubprocVecEnv))


def statistics_of(venv):
    pairs = zip(venv.get_attr("obs_rms"), venv.get_attr("return_rms"), strict=True)
    return [np.hstack([seen.count, seen.mean, seen.var, paid.count, paid.var]).tolist() for seen, paid in pairs]


@pytest.mark.filterwarnings("ignore:The job in")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_each_env_gets_the_statistics_of_its_wrappers_back(tmp_path, algorithm, kind):
    first, second, third = envs = [normalised(kind) for _ in range(3)]
    interrupt(small(algorithm, first), 200, 100, tmp_path)
    small(algorithm, second).learn(200, checkpoint=tmp_path)
    small(algorithm, third).learn(200, checkpoint=tmp_path)
    assert all(own[0] > 100 and own[-2] >= 100 for own in statistics_of(second))
    assert statistics_of(third) == statistics_of(second) != statistics_of(third)[::-1]
    for env in envs:
        env.close()


def test_ctrl_c_that_ends_the_workers_leaves_the_statistics_of_the_last_update(tmp_path):
    def press(hook):
        if hook.num_timesteps == 100:
            for process in first.processes:
                os.kill(process.pid, signal.SIGINT)
                process.join()
            raise KeyboardInterrupt

    first, second = normalised(SubprocVecEnv), normalised()
    with pytest.raises(KeyboardInterrupt):
        small(GRPO, first).learn(200, Hook(step=press), checkpoint=tmp_path)
    small(GRPO, second).learn(200, Hook(step=lambda _: False), checkpoint=tmp_path)
    assert [round(own[-2]) for own in statistics_of(second)] == [49, 49]  # two rollouts of 24 steps, and one step now


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_keep_best_ends_on_the_statistics_that_its_policy_had(kind):
    def spoil(hook):
        kept.append(statistics_of(env))
        hook.model._run.curve.best_score = np.inf

    env, kept = normalised(kind), []
    small(GRPO, env).learn(1).learn(100, Hook(rollout_start=lambda hook: hook.n_calls and spoil(hook)), keep_best=True)
    counts = [each[0][0] for each in kept]
    assert statistics_of(env)[0][0] <= counts[0] < counts[-1]
    env.close()

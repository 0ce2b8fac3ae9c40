"""What the tests of RayVecEnv run, each in a process of its own, since Ray reads its settings as it is imported."""

import os
import signal
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError, WorkerError, cli
from sb3_hybrid_grpo.ray import RayVecEnv
from tests.helpers import Hook, weights


def inventory():
    class Mortal(gym.Wrapper):
        """It dies in its next step, real or not, once a file with its process id is there."""

        level = 0

        def where(self):
            return os.getpid(), ray.get_runtime_context().get_node_id()

        def next_level(self):
            self.level += 1
            return self.level

        def save(self, path):
            Path(path).write_text(str(self.level))

        def step(self, action):
            if os.path.exists(os.path.join(folder, str(os.getpid()))):
                os._exit(1)
            return super().step(action)

    folder = FOLDER
    return Mortal(gym.make("sb3_hybrid_grpo:LostSales-v0", max_episode_steps=10))


FOLDER = sys.argv[-1]


def on_two_nodes():
    env = make_vec_env(inventory, 2, vec_env_cls=RayVecEnv, vec_env_kwargs={"num_cpus": 1}, monitor_dir=f"{FOLDER}/logs")
    assert len({node for _, node in env.env_method("where")}) == 2
    branched = {"simulator": "snapshot", "seed": 0}  # The env can end its process, so by default it would not be.
    local, remote = (HybridGRPO("MlpPolicy", each, **branched).learn(100) for each in (make_vec_env(inventory, 2), env))
    np.testing.assert_array_equal(weights(local.policy), weights(remote.policy))

    env.set_attr("colour", "red", indices=1)
    env.env_method("set_wrapper_attr", "level", 5)
    env.env_method("next_level")

    def survives(model, steps, in_branch=False):
        pid, rollouts, log = env.env_method("where")[1][0], [], Path(FOLDER, "logs", "1.monitor.csv")

        def kill(hook):
            if len(rollouts) == 1 and hook.locals["n_steps"] == model.n_steps - 1 and not killed:
                killed.append(log.read_text())
                Path(FOLDER, str(pid)).touch() if in_branch else os.kill(pid, signal.SIGKILL)

        killed, env.remotes[1].losses = [], 0  # These kills come in quick succession.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.learn(steps, Hook(step=kill, rollout_end=rollouts.append))
        assert sum("actor of env 1 was lost" in str(each.message) for each in caught) == 1
        assert model.num_timesteps >= steps and env.env_method("where")[1][0] != pid
        assert log.read_text().startswith(killed[0]) and len(log.read_text()) > len(killed[0])
        return len(rollouts)

    assert survives(HybridGRPO("MlpPolicy", env, n_steps=16, **branched), 160, in_branch=True) == 4
    assert survives(HybridGRPO("MlpPolicy", env, n_steps=16, group_size=1, seed=0), 160) == 5
    assert survives(GRPO("MlpPolicy", env, n_steps=20, group_size=2, seed=0), 160) == 3
    assert survives(PPO("MlpPolicy", env, n_steps=32, batch_size=32, seed=0), 256) == 4
    assert env.get_attr("colour", 1) == ["red"] and env.get_attr("level") == [6, 6]

    pid = env.env_method("where")[0][0]
    env.env_method("save", f"{FOLDER}/level", indices=0)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(WorkerError, match=r'env 0 was lost.*env_method\("save"\)'):
        PPO("MlpPolicy", env, n_steps=32, batch_size=32).learn(64)
    env.close()
    with pytest.raises(OptionError, match="max_restarts"):
        RayVecEnv([inventory], max_restarts=-1)


def with_no_cluster():
    with pytest.raises(ZeroDivisionError):
        RayVecEnv([lambda: 1 / 0])
    with pytest.raises(WorkerError, match="lost 4 times in a row"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        RayVecEnv([lambda: os._exit(1)])
    made = []
    RayVecEnv.reset = lambda self, reset=RayVecEnv.reset: made.append(self) or reset(self)
    arguments = "train --algo hybrid_grpo --env CartPole-v1 -n 64 --vec-env ray --eval-freq -1 -params n_envs:2 -f"
    cli.main([*arguments.split(), FOLDER])
    assert made[0].num_envs == 2 and made[0].closed and list(Path(FOLDER).glob("*/*/CartPole-v1.zip"))


def closed_to_others():
    """Another user can reach the port, but cannot read the token in this user's home folder."""
    RayVecEnv([inventory]).close()
    command = [sys.executable, "-c", f"import ray; ray.init({ray.get_runtime_context().gcs_address!r}); print('joined')"]
    join = partial(subprocess.run, command, capture_output=True, text=True, timeout=100)
    assert "joined" in join().stdout
    stranger = {key: value for key, value in os.environ.items() if not key.startswith("RAY_AUTH")} | {"HOME": FOLDER}
    for claim in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}):
        result = join(env=stranger | claim)
        assert "joined" not in result.stdout and "connect" in result.stderr.lower(), result
    assert Path.home().joinpath(".ray", "auth_token").stat().st_mode & 0o077 == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()

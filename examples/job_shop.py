"""Schedule Taillard's ta01, 15 jobs on 15 machines, with action masks. It needs: pip install JSSEnv"""

import sys
from importlib.resources import files

import gymnasium as gym
import numpy as np
from JSSEnv.envs import JssEnv

from sb3_hybrid_grpo import HybridGRPO


class JobShop(gym.Env):
    """JSSEnv with Gymnasium's ``reset`` and sb3-contrib's ``action_masks``. An action starts an operation, or waits."""

    def __init__(self, instance="ta01"):
        self.shop = JssEnv({"instance_path": files("JSSEnv") / "envs" / "instances" / instance})
        self.action_space = self.shop.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.shop.jobs * 7,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shop.reset()["real_obs"].ravel().astype(np.float32), {}

    def step(self, action):
        observation, *outcome = self.shop.step(int(action))
        return observation["real_obs"].ravel().astype(np.float32), *outcome

    def action_masks(self):
        return self.shop.get_legal_actions()


def makespan(choose):
    """:param choose: from the env and its observation to an action"""
    env = JobShop()
    observation, done = env.reset()[0], False
    while not done:
        observation, _, done, _, _ = env.step(choose(env, observation))
    return int(env.shop.current_time_step)


def policy_of(model):
    return lambda env, observation: model.predict(observation, deterministic=True, action_masks=env.action_masks())[0]


def most_work_remaining(env, observation):
    shop = env.shop
    work = [times[done:, 1].sum() for times, done in zip(shop.instance_matrix, shop.todo_time_step_job, strict=True)]
    return np.where(env.action_masks(), [*work, -1], -2).argmax()


if __name__ == "__main__":
    model = HybridGRPO("MlpPolicy", JobShop(), use_masking=True, seed=0)
    print("Makespan before:", makespan(policy_of(model)))
    model.learn(int(sys.argv[1]) if sys.argv[1:] else 5000)
    print("Makespan after:", makespan(policy_of(model)))
    print("Most work remaining:", makespan(most_work_remaining), "Best known: 1231")

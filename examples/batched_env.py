"""A simulator that steps a batch in torch. With get_state and set_state, its slots are copied to make sibling branches."""

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_hybrid_grpo import HybridGRPO, check_branching


class Pucks(VectorEnv):
    """Push each puck to the origin against gusts, in 50 steps."""

    single_observation_space, single_action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.generator = th.Generator().manual_seed(0)
        # The gusts are drawn beforehand, so they are state, and siblings meet the same ones.
        self.state = {"motion": th.zeros(num_envs, 4), "gusts": th.zeros(num_envs, 50, 2), "time": th.zeros(num_envs).long()}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        slots = options["reset_mask"] if options else th.ones(self.num_envs, dtype=th.bool)
        for name in ("motion", "gusts"):
            self.state[name][slots] = th.randn(self.state[name][slots].shape, generator=self.generator)
        self.state["time"][slots] = 0
        return self.state["motion"], {}

    def step(self, actions):
        motion, gusts, time = self.state.values()
        motion[:, 2:] += 0.3 * actions + 0.1 * gusts[th.arange(self.num_envs), time]
        motion[:, :2] += 0.1 * motion[:, 2:]
        time += 1
        return motion, -motion[:, :2].norm(dim=1), th.zeros(self.num_envs, dtype=th.bool), time == 50, {}

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


if __name__ == "__main__":
    print(check_branching(Pucks(256)))
    model = HybridGRPO("MlpPolicy", Pucks(256), seed=0)
    print(f"before: {evaluate_policy(model, model.get_env(), 256)[0]:.1f}")
    model.learn(simulator_steps=300_000)
    print(f"after: {evaluate_policy(model, model.get_env(), 256)[0]:.1f}")

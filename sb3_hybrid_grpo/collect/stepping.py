"""The loop that plays an actor on the real envs outside training: for cloning and for evaluations."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.playing import Actor
from sb3_hybrid_grpo.vec.masks import VecMasks, join
from sb3_hybrid_grpo.vec.observations import map_arrays


def real_steps(venv: VecEnv, observations: Any, actor: Actor, masked: bool, purpose: str) -> Iterator[Step]:
    """Without end. Each step is taken as it is read.

    :param observations: what the envs show now
    :param purpose: for errors, such as "an evaluation"
    """
    read_masks = VecMasks(venv) if masked else None
    everyone = np.arange(venv.num_envs)
    for depth in itertools.count():
        before = map_arrays(np.array, observations)  # A VecEnv may reuse its arrays.
        masks = read_masks(f"At step {depth} of {purpose}") if read_masks else None
        drawn, actions = actor(depth, everyone, join(before, masks))
        observations, rewards, dones, infos = venv.step(actions)
        rewards = np.array(rewards).reshape(venv.num_envs)
        yield Step(before, drawn.reshape(actions.shape), rewards, dones.copy(), infos, observations, masks)

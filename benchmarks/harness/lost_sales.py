"""Exact long-run costs in LostSales-v0, by relative value iteration: a gap of 1% is too fine to sample."""

import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.envs.lost_sales import MEAN_DEMAND

# For each period, at the default lead time of 2.
OPTIMAL_COST = 4.395

DEMANDS = np.arange(30)
CHANCES = np.array([math.exp(-MEAN_DEMAND) * MEAN_DEMAND**k / math.factorial(k) for k in DEMANDS.tolist()])


def all_states(env):
    shape = tuple(env.observation_space.high.astype(int) + 1)
    return shape, np.indices(shape).reshape(len(shape), -1).T.astype(np.float32)


def _outcomes(env, actions):
    """For each demand and state, the index of the next state; and each state's expected cost."""
    shape, states = all_states(env)
    steps = [env.model(states, actions, SimpleNamespace(poisson=lambda *_, k=demand: k)) for demand in DEMANDS]
    following = [np.ravel_multi_index(tuple(step[0].T.astype(int)), shape) for step in steps]
    return np.array(following), -CHANCES @ np.array([step[1] for step in steps])


def _average_cost(choices):
    values = np.zeros(len(choices[0][1]))
    for _ in range(3000):
        gains = np.min([cost + CHANCES @ values[following] for following, cost in choices], axis=0) - values
        if np.ptp(gains) < 1e-5:
            break
        values += 0.8 * (gains - gains[0])  # Damped, since a policy can be periodic.
    return float(gains[0])  # That of the empty state, where episodes start.


def optimal_cost(env):
    return _average_cost([_outcomes(env, np.full(len(all_states(env)[1]), order)) for order in range(env.action_space.n)])


def cost_of(env, orders):
    """:param orders: one for each of ``all_states``"""
    return _average_cost([_outcomes(env, np.array(orders))])


def cost_of_pairs(env, orders):
    """:param orders: by the last state, and then by the present one"""
    following, costs = map(np.array, zip(*(_outcomes(env, row) for row in orders), strict=True))
    pairs = np.arange(len(orders)) * len(orders) + following
    return _average_cost([(pairs.swapaxes(0, 1).reshape(len(DEMANDS), -1), costs.ravel())])


def policy_cost(env, model):
    states, normalizer = all_states(env)[1], model.get_vec_normalize_env()
    return cost_of(env, model.predict(normalizer.normalize_obs(states) if normalizer else states, deterministic=True)[0])


def percent_over_optimum(model):
    return 100 * (policy_cost(gym.make("LostSales-v0").unwrapped, model) / OPTIMAL_COST - 1)

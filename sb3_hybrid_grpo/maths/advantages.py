"""Advantages of several actions from one state (Hybrid GRPO, https://arxiv.org/abs/2502.01652).

``deltas`` are branch returns less the value baseline, δ_i = G_i - V(s). They and ``weights`` have shape (states, group_size).
"""

import numpy as np

# In standard deviations of the value targets.
NOISE_FLOOR = 0.03
# With all of a sibling's error taken off, nothing would teach a critic the level that both share.
MOST_SHARED = 0.9


def group_mean(deltas: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The paper's advantage, Σ_i w_i δ_i, of shape (states,)."""
    return (weights * deltas).sum(axis=1)


def weighted_centered(deltas: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """δ_i less the group mean. Unbiased for enumerated actions, and for the mean of a Gaussian under mirrored pairs."""
    return deltas - group_mean(deltas, weights)[:, None]


def leave_one_out(deltas: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """δ_i less the mean of the other draws, δ_i - Σ_{j≠i} ρ_j δ_j / (K - 1), where w_j = ρ_j / K.

    A baseline that held the action's own return would bias the gradient of independent draws.
    """
    size = deltas.shape[1]
    others = group_mean(deltas, weights)[:, None] - weights * deltas
    return deltas - others * size / (size - 1)


def log_std_gradient(deltas: np.ndarray, weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The part of the gradient of log σ that centring takes from mirrored pairs: the group mean times Σ_i w_i (ε_i² - 1).

    :param noise: the ε of each action μ + σε, shape (states, group_size, action_dim)
    :return: shape (states, action_dim)
    """
    return group_mean(deltas, weights)[:, None] * (weights[..., None] * (noise**2 - 1)).sum(axis=1)


def advantage_scale(advantages: np.ndarray, weights: np.ndarray, target_std: float, floor: float = NOISE_FLOOR) -> float:
    """What a rollout's advantages are divided by: their weighted RMS, plus a floor that keeps mere noise small."""
    return float(np.sqrt((weights * advantages**2).sum() / weights.sum())) + floor * target_std + 1e-12


def gae(deltas: np.ndarray, dones: np.ndarray, decay: float) -> np.ndarray:
    """The sum that GAE takes along a trajectory, A_t = δ_t + γλ A_{t+1}, which stops at the end of an episode.

    :param deltas: one-step errors, shape (steps, envs)
    :param dones: whether each step ended its episode, shape (steps, envs)
    :param decay: γλ
    """
    traces, carry = deltas.astype(np.float64), decay * ~dones
    for step in range(len(traces) - 2, -1, -1):
        traces[step] += carry[step] * traces[step + 1]
    return traces


def lambda_targets(rewards: np.ndarray, following: np.ndarray, linked: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Peng's Q(λ): G_t = r_t + γ ((1 − λ) V_t + λ G_{t+1}), and r_t + γ V_t where a sequence ends. Shapes (steps, sequences).

    It does not correct for the older policy that took the steps. That one was worse, which offsets a critic's optimism.

    :param following: V_t, the value of the state that step t led to under the present policy, and 0 after termination
    :param linked: whether step t + 1 comes next in the same episode
    """
    targets = rewards + gamma * following
    for step in range(len(targets) - 2, -1, -1):
        targets[step] += gamma * lam * linked[step] * (targets[step + 1] - following[step])
    return targets


def sibling_baseline(advantages: np.ndarray, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """β_t times the mean advantage of a branch's siblings at the same depth t.

    Siblings share the env's random numbers but not the policy's, so this takes out their noise and leaves the gradient's mean.
    β_t, clipped to [0, 1], is the slope of a branch's advantage on that mean. It comes from the other groups: a branch's own
    action must not enter its baseline.

    :param advantages: shape (groups, group_size, depths)
    :param taken: the same shape: False where a branch had stopped
    :return: the baseline, of that shape, and β, of shape (groups, depths)
    """
    own = advantages * taken
    others = (own.sum(axis=1, keepdims=True) - own) / np.maximum(taken.sum(axis=1, keepdims=True) - taken, 1) * taken
    products, squares = (own * others).sum(axis=1), (others * others).sum(axis=1)
    products, squares = products.sum(axis=0) - products, squares.sum(axis=0) - squares
    slopes = np.divide(products, squares, out=np.zeros(squares.shape), where=squares > 0).clip(0, 1)
    return slopes[:, None] * others, slopes


def less_shared_noise(errors: np.ndarray, are_siblings: np.ndarray) -> np.ndarray:
    """A critic's errors, each less β times its sibling's: the gradient of generalised least squares.

    β is the errors' correlation. So the more of a target is noise that both had, the more their difference alone counts.

    :param errors: shape (pairs, 2)
    :param are_siblings: shape (pairs,)
    """
    others = errors[:, ::-1] * are_siblings[:, None]
    squares = float(np.vdot(others, others))
    return errors - min(max(float(np.vdot(errors, others)) / squares, 0), MOST_SHARED) * others if squares else errors

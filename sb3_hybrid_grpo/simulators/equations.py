"""The equations of Gymnasium's five classic-control tasks, for many states at once.

Each function takes the env's parameters ``p``, states of shape (state_dim, n), n actions and n random numbers in [-1, 1].
It returns the next states, the observations (both as rows of n), the rewards, and whether each branch terminated.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium.envs import classic_control

Array: TypeAlias = np.ndarray
Outcome: TypeAlias = tuple[Sequence[Array], Sequence[Array], Array, Array]


def _wrapped(angles: Array) -> Array:
    return angles - 2 * np.pi * np.rint(angles / (2 * np.pi))


def _clipped(values: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(values, low), high)


def cart_pole(p: SimpleNamespace, states: Array, actions: Array, noise: Array) -> Outcome:
    position, speed, angle, spin = states
    sin, cos = np.sin(angle), np.cos(angle)
    push = ((2 * actions - 1) * p.force_mag + p.polemass_length * spin**2 * sin) / p.total_mass
    spin_rate = (p.gravity * sin - cos * push) / (p.length * (4 / 3 - p.masspole / p.total_mass * cos**2))
    new_speed = speed + p.tau * (push - p.polemass_length / p.total_mass * spin_rate * cos)
    new_spin = spin + p.tau * spin_rate
    explicit = p.kinematics_integrator == "euler"
    position = position + p.tau * (speed if explicit else new_speed)
    angle = angle + p.tau * (spin if explicit else new_spin)
    fell = (np.abs(position) > p.x_threshold) | (np.abs(angle) > p.theta_threshold_radians)
    following = position, new_speed, angle, new_spin
    return following, following, -1.0 * fell if p._sutton_barto_reward else np.ones(len(fell)), fell


def pendulum(p: SimpleNamespace, states: Array, actions: Array, noise: Array) -> Outcome:
    angle, spin = states
    torque = _clipped(actions[:, 0], -p.max_torque, p.max_torque)
    costs = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = _clipped(spin + p.dt * (1.5 * p.g / p.l * np.sin(angle) + 3 / (p.m * p.l**2) * torque), -p.max_speed, p.max_speed)
    angle = angle + p.dt * spin
    return (angle, spin), (np.cos(angle), np.sin(angle), spin), -costs, np.zeros(len(angle), bool)


def _acrobot_rates(p: SimpleNamespace, states: Array, torque: Array) -> Array:
    """Sutton and Barto's equations of motion for the two links."""
    upper, lower, upper_spin, lower_spin = states
    sin_upper, cos_upper, sin_lower, cos_lower = np.sin(upper), np.cos(upper), np.sin(lower), np.cos(lower)
    coupling = p.LINK_MASS_2 * p.LINK_LENGTH_1 * p.LINK_COM_POS_2
    lower_inertia = p.LINK_MASS_2 * p.LINK_COM_POS_2**2 + p.LINK_MOI
    upper_inertia = p.LINK_MASS_1 * p.LINK_COM_POS_1**2 + p.LINK_MASS_2 * p.LINK_LENGTH_1**2 + p.LINK_MOI
    cross = coupling * cos_lower + lower_inertia
    total = 2 * cross + (upper_inertia - lower_inertia)
    swing = coupling * sin_lower

    lower_load = 9.8 * p.LINK_MASS_2 * p.LINK_COM_POS_2 * (sin_upper * cos_lower + cos_upper * sin_lower)
    upper_weight = 9.8 * (p.LINK_MASS_1 * p.LINK_COM_POS_1 + p.LINK_MASS_2 * p.LINK_LENGTH_1)
    upper_load = upper_weight * sin_upper + lower_load - swing * lower_spin * (lower_spin + 2 * upper_spin)
    if p.book_or_nips != "nips":
        lower_load = lower_load + swing * upper_spin**2
    share = cross / total
    lower_rate = (torque + share * upper_load - lower_load) / (lower_inertia - share * cross)
    return np.array((upper_spin, lower_spin, -share * lower_rate - upper_load / total, lower_rate))


def acrobot(p: SimpleNamespace, states: Array, actions: Array, noise: Array) -> Outcome:
    torque = np.asarray(p.AVAIL_TORQUE)[actions] + max(p.torque_noise_max, 0) * noise
    first = _acrobot_rates(p, states, torque)  # one step of classic Runge-Kutta
    second = _acrobot_rates(p, states + p.dt / 2 * first, torque)
    third = _acrobot_rates(p, states + p.dt / 2 * second, torque)
    fourth = _acrobot_rates(p, states + p.dt * third, torque)
    states = states + p.dt / 6 * (first + 2 * (second + third) + fourth)
    angles = _wrapped(states[:2])
    spins = _clipped(states[2], -p.MAX_VEL_1, p.MAX_VEL_1), _clipped(states[3], -p.MAX_VEL_2, p.MAX_VEL_2)
    sin, cos = np.sin(angles), np.cos(angles)
    high = sin[0] * sin[1] - cos[0] * cos[1] - cos[0] > 1
    return (*angles, *spins), (cos[0], sin[0], cos[1], sin[1], *spins), high - 1.0, high


def _roll(p: SimpleNamespace, states: Array, push: Array, gravity: float) -> tuple[tuple[Array, Array], Array]:
    position, speed = states
    speed = _clipped(speed + (push - gravity * np.cos(3 * position)), -p.max_speed, p.max_speed)
    position = _clipped(position + speed, p.min_position, p.max_position)
    speed[(position == p.min_position) & (speed < 0)] = 0
    return (position, speed), (position >= p.goal_position) & (speed >= p.goal_velocity)


def mountain_car(p: SimpleNamespace, states: Array, actions: Array, noise: Array) -> Outcome:
    following, arrived = _roll(p, states, (actions - 1) * p.force, p.gravity)
    return following, following, np.full(len(arrived), -1.0), arrived


def continuous_mountain_car(p: SimpleNamespace, states: Array, actions: Array, noise: Array) -> Outcome:
    following, arrived = _roll(p, states, _clipped(actions[:, 0], p.min_action, p.max_action) * p.power, 0.0025)
    return following, following, 100.0 * arrived - 0.1 * actions[:, 0] ** 2, arrived


class Task(NamedTuple):
    step: Callable[[SimpleNamespace, Array, Array, Array], Outcome]
    parameters: list[str]


_HILL = "max_speed min_position max_position goal_position goal_velocity"
TASKS: dict[type, Task] = {
    env_class: Task(step, parameters.split())
    for env_class, step, parameters in (
        (
            classic_control.CartPoleEnv,
            cart_pole,
            "force_mag polemass_length total_mass gravity length masspole tau kinematics_integrator x_threshold "
            "theta_threshold_radians _sutton_barto_reward",
        ),
        (classic_control.PendulumEnv, pendulum, "max_torque max_speed dt g l m"),
        (
            classic_control.AcrobotEnv,
            acrobot,
            "LINK_MASS_1 LINK_MASS_2 LINK_LENGTH_1 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI MAX_VEL_1 MAX_VEL_2 "
            "AVAIL_TORQUE torque_noise_max dt book_or_nips",
        ),
        (classic_control.MountainCarEnv, mountain_car, f"{_HILL} force gravity"),
        (classic_control.Continuous_MountainCarEnv, continuous_mountain_car, f"{_HILL} min_action max_action power"),
    )
}

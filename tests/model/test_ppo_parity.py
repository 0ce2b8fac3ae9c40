import inspect

import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, HybridGRPO
from tests.helpers import weights
from tests.toy_envs import AnySpaces

PPO_SETTINGS = {
    name: parameter.default for name, parameter in inspect.signature(PPO).parameters.items() if name not in ("policy", "env")
}
SHORT = {"n_steps": 128}
CASES = {
    "defaults": ("CartPole-v1", 1, {}),
    "time limit and many envs": ("Pendulum-v1", 3, {"ent_coef": 0.01, **SHORT}),
    "multi discrete": (lambda: AnySpaces(spaces.Discrete(5), spaces.MultiDiscrete([2, 3])), 2, {"ent_coef": 0.1, **SHORT}),
    "multi binary": (lambda: AnySpaces(spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)), 2, {"ent_coef": 0.1, **SHORT}),
    "clipped values": ("CartPole-v1", 1, {"clip_range_vf": 0.1, "normalize_advantage": False, **SHORT}),
    "target kl": ("CartPole-v1", 1, {"target_kl": 0.001, "learning_rate": lambda progress: 2e-3 * progress, **SHORT}),
    "a last minibatch of one": ("CartPole-v1", 1, {"n_steps": 65}),
    "squashed gsde": (
        "Pendulum-v1",
        2,
        {"use_sde": True, "sde_sample_freq": 4, "ent_coef": 0.01, **SHORT}
        | {"policy_kwargs": {"squash_output": True, "log_std_init": -3}},
    ),
}


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("learner", ["auto", pytest.param("autograd", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] if case == "defaults" else []) for case in CASES]
)
def test_groups_of_one_without_scaling_are_ppo(case, learner):
    env, n_envs, changes = CASES[case]
    settings = PPO_SETTINGS | changes | {"seed": 3}
    timesteps = 3 * settings["n_steps"] * n_envs
    theirs = PPO("MlpPolicy", make_vec_env(env, n_envs), **settings).learn(timesteps)
    plain = {"group_size": 1, "scale_observations": False, "normalize_value": False, "learner": learner}
    ours = HybridGRPO("MlpPolicy", make_vec_env(env, n_envs), **settings, **plain).learn(timesteps)

    assert_allclose(weights(ours.policy), weights(theirs.policy), atol=1e-5, rtol=0)
    assert ours.num_simulator_steps == ours.num_timesteps == timesteps
    for key, value in theirs.logger.name_to_value.items():
        assert ours.logger.name_to_value[key] == pytest.approx(value, rel=1e-3, abs=1e-4), key


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_positional_arguments_are_in_ppos_order(algorithm):
    parameters = inspect.signature(algorithm).parameters.values()
    assert [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD] == list(
        inspect.signature(PPO).parameters
    )
    assert issubclass(algorithm, PPO)

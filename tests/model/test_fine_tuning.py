import gymnasium as gym
import numpy as np
import peft
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from tests.helpers import ALGORITHMS, small

STATES = np.random.default_rng(0).normal(0, 0.5, (50, 3)).astype(np.float32)
QUICK = {"n_steps": 16, "max_episode_steps": 10}


def actions(model):
    return model.predict(STATES, deterministic=True)[0]


def trained(algorithm, **options):
    if algorithm is PPO:
        return PPO("MlpPolicy", "Pendulum-v1", n_steps=64, seed=0, **options).learn(64)
    return small(algorithm, "Pendulum-v1", **({} if algorithm is HybridGRPO else QUICK), **options).learn(64)


@pytest.mark.parametrize("source", [PPO, HybridGRPO, MaxRL])
@pytest.mark.parametrize("target", [PPO, *ALGORITHMS])
def test_any_algorithm_starts_from_any_other(tmp_path, source, target):
    start = trained(source, **({} if source is MaxRL else {"gamma": 0.9}))
    start.save(tmp_path / "start")
    model = target.load(tmp_path / "start", gym.make("Pendulum-v1"))
    assert_array_equal(actions(model), actions(start))
    if target is not PPO:
        assert (model.gamma == 0.9) == (target is HybridGRPO and source is not MaxRL)
        assert model.scale_rewards == {HybridGRPO: None, GRPO: "group", MaxRL: "tail"}[target]
        assert (actions(model.learn(1)) != actions(start)).any()


@pytest.mark.parametrize("use_sde", [False, True])
def test_beta_holds_the_policy_near_a_reference_that_survives_saving(tmp_path, use_sde):
    start = trained(PPO, use_sde=use_sde, policy_kwargs={"log_std_init": -1.0})
    start.save(tmp_path / "start")

    def tuned(beta):
        return GRPO.load(
            tmp_path / "start", gym.make("Pendulum-v1"), beta=beta, learning_rate=1e-3, n_steps=160, max_episode_steps=10
        )

    free, held = tuned(0).learn(2400), tuned(50).learn(2400)
    assert np.abs(actions(held) - actions(start)).mean() < np.abs(actions(free) - actions(start)).mean() / 2

    held.save(tmp_path / "held")
    batch = GRPO.load(tmp_path / "held", gym.make("Pendulum-v1")).learn(1).rollout_buffer
    expected = start.policy.evaluate_actions(th.as_tensor(batch.observations), th.as_tensor(batch.actions[:, 0]))[1]
    assert_allclose(batch.reference_log_probs[:, 0], expected.detach(), atol=1e-4)
    assert np.abs(batch.reference_log_probs - batch.log_probs).max() > 1e-3


def inject(model):
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["policy_net.0", "action_net"]), model.policy)


def wrap_a_part(model):
    model.policy.mlp_extractor = peft.get_peft_model(
        model.policy.mlp_extractor, peft.LoraConfig(target_modules=["policy_net.2"])
    )


def wrap_the_whole(model):
    model.policy = peft.get_peft_model(model.policy, peft.LoraConfig(r=2, target_modules=["policy_net.0", "action_net"]))


@pytest.mark.parametrize("algorithm", [HybridGRPO, MaxRL])
@pytest.mark.parametrize("adapt", [inject, wrap_a_part, wrap_the_whole])
def test_lora_trains_its_adapters_and_the_critic_and_survives_saving(tmp_path, algorithm, adapt):
    model = trained(algorithm)
    adapt(model)
    before = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    for name, tensor in model.learn(64).policy.state_dict().items():
        assert th.equal(tensor, before[name]) != ("lora_" in name or (algorithm is HybridGRPO and "value_net" in name)), name

    model.save(tmp_path / "adapted")
    loaded = algorithm.load(tmp_path / "adapted", gym.make("Pendulum-v1"))
    assert_array_equal(actions(loaded), actions(model))
    assert (actions(loaded.learn(32)) != actions(model)).any()

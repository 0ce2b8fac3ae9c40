"""The fused learner computes what autograd does, and stands aside where it would not."""

import random
from functools import partial

import numpy as np
import pytest
import threadpoolctl
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.learners.autograd import AutogradLearner
from sb3_hybrid_grpo.learners.choice import make_learner
from sb3_hybrid_grpo.learners.fused import FusedLearner
from tests.helpers import Hook, branches, small, weights
from tests.toy_envs import AnySpaces

OBSERVATIONS = [
    *(spaces.Box(-2, 5, (3,)), spaces.Box(-1, 1, (2, 2), np.float64)),
    *(spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
]
ACTIONS = [spaces.Discrete(3), spaces.Box(-2, 2, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
LAYERS = [[], [1], [8], [24, 5], [3, 17, 9]]
# No clip is narrow, since rounding decides the side of a sample at its edge. Both learners take the clips from one Objective.
SHARED = {
    "batch_size": range(5, 71),
    "ent_coef": [0.0, 0.1],
    "max_grad_norm": [0.05, 100.0],
    "scale_observations": [False, True],
    "policy_kwargs": {
        "net_arch": {"pi": LAYERS, "vf": LAYERS},
        "activation_fn": [nn.Tanh, nn.ReLU],
        "share_features_extractor": [False, True],
        # Where a gradient cancels to rounding error, Adam makes a step of that error times the rate over ε.
        "optimizer_kwargs": {"eps": [1e-3]},
    },
}
HYBRID = {
    "group_size": range(1, 5),
    "advantage": ["group", "value"],
    "sampling_temperature": [1.0, 1.5],
    "squash_advantage": [False, True],
    "normalize_value": [False, True],
    "value_learning_rate": [None, 2e-3],
}
EPISODES = {
    "loss_type": ["dapo", "grpo", "dr_grpo"],
    "importance_sampling_level": ["step", "episode", "episode_step"],
    "clip_range_high": [None, 0.3],
    "beta": [0.0, 0.5],
}


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 60))])
@pytest.mark.parametrize(
    ("make", "choices"), [(branches, HYBRID), (partial(small, GRPO), EPISODES)], ids=["HybridGRPO", "GRPO"]
)
def test_fused_and_autograd_agree(make, choices, seed):
    def draw(among):
        return {key: draw(each) for key, each in among.items()} if isinstance(among, dict) else rng.choice(among)

    def train(learner):
        model = make(AnySpaces(*both_spaces), learner=learner, learning_rate=3e-4, **options)
        # With SB3's biases of 0, an input of zeros lies on ReLU's kink, where rounding decides the gradient.
        for layer in model.policy.mlp_extractor.modules():
            if isinstance(layer, nn.Linear):
                nn.init.constant_(layer.bias, 0.05)
        return model.learn(32)

    rng = random.Random(seed)
    both_spaces, options = (draw(OBSERVATIONS), draw(ACTIONS)), draw(SHARED | choices)
    if options.get("group_size") == 1:  # It draws no first actions.
        del options["sampling_temperature"]
    fused, autograd = train("fused"), train("autograd")
    assert_allclose(weights(fused.policy), weights(autograd.policy), atol=2e-6, rtol=0)
    th.testing.assert_close(
        fused.policy.optimizer.state_dict()["state"], autograd.policy.optimizer.state_dict()["state"], atol=1e-5, rtol=1e-3
    )
    assert dict(fused.logger.name_to_value) == pytest.approx(dict(autograd.logger.name_to_value), abs=1e-3, nan_ok=True)


def test_the_learners_can_take_turns():
    def switch(hook):
        hook.model.learner = "fused" if hook.model.learner == "autograd" else "autograd"

    mixed = branches(learning_rate=3e-4).learn(64, Hook(rollout_start=switch))
    assert_allclose(weights(mixed.policy), weights(branches(learning_rate=3e-4).learn(64).policy), atol=1e-5)


class Subclass(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    "options, change",
    [
        ({"policy": Subclass}, None),
        ({"use_sde": True}, None),
        ({"policy_kwargs": {"activation_fn": nn.ELU}}, None),
        ({"policy_kwargs": {"optimizer_class": th.optim.AdamW}}, None),
        ({"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1}}}, None),
        ({}, lambda policy: policy.action_net.register_forward_hook(lambda *_: None)),
        ({}, lambda policy: policy.log_std.register_hook(lambda gradient: gradient)),
        ({}, lambda policy: policy.optimizer.register_step_post_hook(lambda *_: None)),
        ({}, lambda policy: policy.value_net.requires_grad_(False)),
        ({}, lambda policy: policy.mlp_extractor.policy_net.append(nn.Tanh())),
        ({}, lambda policy: setattr(policy, "forward", policy.forward)),
        ({}, lambda policy: setattr(policy, "action_net", nn.Linear(64, 1))),
        ({}, lambda policy: policy.double()),
    ],
)
def test_anything_custom_goes_to_autograd(options, change):
    model = branches("Pendulum-v1", **options)
    if change:
        assert isinstance(make_learner(model.policy, "auto"), FusedLearner)
        change(model.policy)
    assert isinstance(make_learner(model.policy, "auto"), AutogradLearner)
    model.learner = "fused"
    with pytest.raises(ValueError, match='learner="fused" only runs'):
        model.learn(16)


def test_so_does_a_policy_on_another_device():
    policy = branches("Pendulum-v1").policy.to("meta")
    assert isinstance(make_learner(policy, "auto"), AutogradLearner)
    with pytest.raises(ValueError, match='learner="fused" only runs'):
        make_learner(policy, "fused")


@pytest.mark.parametrize("in_place", [True, False])
def test_weights_set_in_the_middle_of_a_rollout_act_at_once(in_place):
    model, taken = branches(), []

    def force_left(hook):
        taken.append(hook.locals["actions"][0])
        if hook.n_calls == 4:
            if not in_place:
                model.policy.load_from_vector(weights(model.policy))
            model.policy.action_net.bias.data[0] = 50

    model.learn(16, Hook(step=force_left))
    assert not any(taken[4:])


def test_threads_are_limited_while_learning_and_then_put_back():
    def threads():
        return th.get_num_threads(), {
            pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]
        }

    seen = []
    th.set_num_threads(2)
    try:
        with threadpoolctl.threadpool_limits(2, user_api="blas"):
            before = threads()
            with pytest.raises(ZeroDivisionError):
                branches().learn(16, Hook(step=lambda _: (seen.append(threads()), 1 / 0)))
            assert threads() == before and before[0] == 2
    finally:
        th.set_num_threads(1)
    assert seen[0][0] == 1 and seen[0][1] <= {1}

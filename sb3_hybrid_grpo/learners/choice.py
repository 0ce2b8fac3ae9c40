"""Which learner a policy gets. The fused one only goes where it computes what torch would."""

from typing import Literal

import torch as th
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.autograd import AutogradLearner
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.fused import FusedLearner
from sb3_hybrid_grpo.learners.soap import SOAP
from sb3_hybrid_grpo.policies import MlpPolicy, scales_its_inputs
from sb3_hybrid_grpo.scaling import BoxScaler, ObservationScaler

LearnerName = Literal["auto", "autograd", "fused"]

STOCK_MODULES = {
    *(MlpPolicy, MlpExtractor, FlattenExtractor, ObservationScaler, BoxScaler),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.Tanh, nn.ReLU),
}
STOCK_DISTRIBUTIONS = {
    sb3.CategoricalDistribution,
    sb3.MultiCategoricalDistribution,
    sb3.BernoulliDistribution,
    sb3.DiagGaussianDistribution,
}
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
ADAM_VARIANTS = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable", "fused")


def make_learner(policy: MlpPolicy, name: LearnerName) -> Learner:
    """Look at the policy as it is now: users freeze, hook and replace its parts at any time."""
    autograd = getattr(policy, "learner_class", AutogradLearner)
    if name == "autograd":
        return autograd(policy)
    obstacle = _network_obstacle(policy) or _optimizer_obstacle(policy)
    if obstacle and name == "fused":
        raise OptionError(f'learner="fused" only runs the stock MlpPolicy and optimizer on CPU, but {obstacle}. Use "auto".')
    return autograd(policy) if obstacle else FusedLearner(policy)


def _is_patched(instance: object) -> bool:
    kind, ours = type(instance), "forward" if isinstance(instance, nn.Module) and scales_its_inputs(instance) else None
    return any(callable(value) and hasattr(kind, name) and name != ours for name, value in vars(instance).items())


def _network_obstacle(policy: MlpPolicy) -> str | None:
    for module in policy.modules():
        if type(module) not in STOCK_MODULES:
            return f"the policy has a {type(module).__name__}"
        if _is_patched(module) or any(getattr(module, hooks) for hooks in MODULE_HOOKS):
            return f"its {type(module).__name__} has a hook or a patched method"
        if type(module) is nn.Linear and module.bias is None:
            return "a layer has no bias"
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in MODULE_HOOKS):
        return "a global module hook is set"
    if type(policy.action_dist) not in STOCK_DISTRIBUTIONS or _is_patched(policy.action_dist):
        return f"the policy has a {type(policy.action_dist).__name__}"
    if is_image_space(policy.observation_space):
        return "the observations are images"
    for body, head in (
        (policy.mlp_extractor.policy_net, policy.action_net),
        (policy.mlp_extractor.value_net, policy.value_net),
    ):
        layers = [type(module) for module in body] + [type(head)] if type(body) is nn.Sequential else []
        if layers != [nn.Linear, policy.activation_fn] * (len(layers) // 2) + [nn.Linear]:
            return "its layers were rearranged"
    extractors = (policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor)
    if any(type(extractor) is not FlattenExtractor for extractor in extractors):
        return "its features extractor was replaced"
    return None


def _optimizer_obstacle(policy: MlpPolicy) -> str | None:
    optimizer = policy.optimizer
    # With duplicates, so that tied weights do not match the optimizer's list.
    parameters = [parameter for _, parameter in policy.named_parameters(remove_duplicate=False)]
    for parameter in parameters:
        if not parameter.is_cpu or parameter.dtype != th.float32:
            return f"its weights are {parameter.dtype} on {parameter.device}"
        if not parameter.requires_grad or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return "a parameter is frozen or has a hook"
    if type(optimizer) not in (th.optim.Adam, SOAP) or any(
        optimizer.param_groups[0].get(variant) for variant in ADAM_VARIANTS
    ):
        return "the optimizer is not plain Adam"
    if _is_patched(optimizer) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has a hook or a patched method"
    if [list(map(id, group["params"])) for group in optimizer.param_groups] != [list(map(id, parameters))]:
        return "the optimizer does not hold just the policy's parameters, in one group"
    # Parameters that were frozen for a while have taken fewer steps, and need a bias correction of their own.
    actor = {*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters(), getattr(policy, "log_std", None)}
    counts = {(each in actor, float(optimizer.state.get(each, {}).get("step", 0))) for each in parameters}
    return "its parameters have taken different numbers of steps" if len(counts) > 2 else None

"""A policy's actor as a graph. What the graph might not compute as torch does is refused."""

import copy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import distributions
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.export.graph import Node, each, joined
from sb3_hybrid_grpo.policies import scales_its_inputs
from sb3_hybrid_grpo.scaling import parts

# What `predict` calls, in a model, a policy or a module.
ACTING = (
    *("predict", "_predict", "obs_to_tensor", "get_distribution", "extract_features", "_get_action_dist_from_latent"),
    *("unscale_action", "forward_actor"),
)


def _gelu(x: Node, module: nn.GELU) -> Node:
    if module.approximate == "tanh":
        return 0.5 * x * (each("tanh", (x + 0.044715 * x * x * x) * (2 / np.pi) ** 0.5) + 1)
    return 0.5 * x * (each("erf", x * 0.5**0.5) + 1)


LAYERS: dict[type, Any] = {
    nn.Tanh: lambda x, _: each("tanh", x),
    nn.ReLU: lambda x, _: each("maximum", x, 0),
    nn.LeakyReLU: lambda x, module: each("maximum", x, 0) + module.negative_slope * each("minimum", x, 0),
    nn.ELU: lambda x, module: each("maximum", x, 0) + module.alpha * (each("exp", each("minimum", x, 0)) - 1),
    nn.Sigmoid: lambda x, _: 0.5 * each("tanh", 0.5 * x) + 0.5,
    nn.SiLU: lambda x, _: x * (0.5 * each("tanh", 0.5 * x) + 0.5),
    nn.GELU: _gelu,
    **dict.fromkeys([nn.Identity, nn.Flatten, nn.Dropout], lambda x, _: x),
}


def refusal(cause: str) -> OptionError:
    return OptionError(f"This model cannot be exported: {cause}.")


def require_stock(instance: Any) -> None:
    """Its class may be the user's, as long as no code of theirs has a part in the action."""
    for name in ACTING:
        module = getattr(getattr(instance, name, None), "__module__", None) or ""
        if hasattr(instance, name) and module.partition(".")[0] not in ("stable_baselines3", "sb3_hybrid_grpo"):
            raise refusal(f"{type(instance).__name__} has a {name} of its own")


def _plain(module: Any) -> Any:
    """Without peft's wrapper."""
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    if module._forward_hooks or module._forward_pre_hooks or ("forward" in vars(module) and not scales_its_inputs(module)):
        raise refusal(f"its {type(module).__name__} has a hook or a patched forward")
    require_stock(module)
    return module


def _unknown(module: nn.Module) -> OptionError:
    known = ", ".join(kind.__name__ for kind in (nn.Linear, *LAYERS))
    return refusal(f"its policy has a {type(module).__name__}, and an export knows only MLPs of {known} and LoRA")


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.float().numpy(force=True)


def _affine(x: Node, weights: th.Tensor, bias: th.Tensor | None) -> Node:
    if not all(tensor.isfinite().all() for tensor in (weights, bias) if tensor is not None):
        raise refusal("its weights are not finite")
    return x @ _array(weights) if bias is None else x @ _array(weights) + _array(bias)


def _through(module: Any, x: Node) -> Node:
    module = _plain(module)
    kind = type(module)
    if kind is nn.Sequential:
        for layer in module:
            x = _through(layer, x)
        return x
    if kind is nn.Linear:
        return _affine(x, module.weight.T, module.bias)
    if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear"):
        # It is affine whatever its adapters, so its outputs show its weights.
        layer, unit_vectors = copy.deepcopy(module).cpu().double().eval(), th.eye(x.size).double()
        bias = layer(0 * unit_vectors[:1])
        return _affine(x, layer(unit_vectors) - bias, bias)
    if kind not in LAYERS:
        raise _unknown(module)
    return LAYERS[kind](x, module)


def _scaled(x: Node, scaler: Any) -> Node:
    """As ``BoxScaler``."""
    x = ((x - _array(scaler.center)) * _array(scaler.scale)).clip(-3e38, 3e38)
    inside = x.clip(-_array(scaler.limit), _array(scaler.limit))
    return inside + _array(scaler.tail) * each("sign", x) * each("log", each("abs", x - inside) + 1)


def outputs_of(policy: Any, observation: dict[str, Node]) -> Node:
    """:param observation: by the keys of ``parts``, with discrete ones one-hot
    :return: the means or the logits
    """
    policy = _plain(policy)
    if type(policy.action_dist).__module__ != distributions.__name__:
        raise refusal(f"its policy has a distribution of its own, {type(policy.action_dist).__name__}")
    extractor, body = _plain(policy.pi_features_extractor), _plain(policy.mlp_extractor)
    for module, kinds in ((extractor, (FlattenExtractor, CombinedExtractor)), (body, (MlpExtractor,))):
        if type(module) not in kinds:
            raise _unknown(module)
    scalers, features = policy.scaler.by_key() if policy.scaler else {}, []
    for key, layer in extractor.extractors.items() if type(extractor) is CombinedExtractor else [("", extractor.flatten)]:
        x = observation[key]
        if policy.normalize_images and is_image_space(parts(policy.observation_space)[key]):
            x = x / 255
        features.append(_through(layer, _scaled(x, scalers[key]) if key in scalers else x))
    return _through(policy.action_net, _through(body.policy_net, joined(features)))

"""LoRA adapters from ``peft``, which is imported only to rebuild a saved policy that had them."""

from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_hybrid_grpo.common.installed import is_instance_named
from sb3_hybrid_grpo.policies import critic_parameters


def describe_adapters(policy: nn.Module) -> list[dict[str, Any]]:
    """Plain records of where adapters were put and with which settings, for ``rebuild_adapters``."""
    records: list[dict[str, Any]] = []
    for path, module in policy.named_modules():
        wrapped = is_instance_named(module, "PeftModel")
        inside = any(path.startswith(f"{each['path']}.") or not each["path"] for each in records if each["wrapped"])
        if not inside and (wrapped or "peft_config" in vars(module)):
            for name, config in module.peft_config.items():  # type: ignore[operator, union-attr]
                settings = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
                records.append({"path": path, "wrapped": wrapped, "name": name, "config": settings})
    return records


def rebuild_adapters(policy: Any, records: list[dict[str, Any]]) -> Any:
    """Put the adapters back into a new policy, unless its class has done so itself."""
    if not records or describe_adapters(policy):
        return policy
    try:
        import peft
    except ImportError as error:
        raise ImportError("This model has LoRA adapters, so loading it needs peft: pip install peft") from error
    for record in records:
        module, config = policy.get_submodule(record["path"]), peft.PeftConfig.from_peft_type(**record["config"])
        if not record["wrapped"]:
            peft.inject_adapter_in_model(config, module, record["name"])
        elif isinstance(module, peft.PeftModel):
            module.add_adapter(record["name"], config)
        elif record["path"]:
            policy.set_submodule(record["path"], peft.get_peft_model(module, config, record["name"]))
        else:
            policy = peft.get_peft_model(module, config, record["name"])
    return policy


def train_adapters(policy: ActorCriticPolicy, with_critic: bool) -> None:
    """If a policy has adapters, freeze all else but perhaps the critic, and give the optimizer the new parameters."""
    named = dict(policy.named_parameters())
    if not any("lora_" in name for name in named):
        return
    critic = set(critic_parameters(policy)) if with_critic else set()
    adapters = {record["name"] for record in describe_adapters(policy)}
    for name, parameter in named.items():
        # peft freezes only the module that it was given. Its own parameters stay as it, or the user, left them.
        if "lora_" not in name and not adapters.intersection(name.split(".")):
            parameter.requires_grad_(parameter in critic)
    optimizer = policy.optimizer
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if held != set(named.values()):
        optimizer.state.clear()
        optimizer.param_groups[:] = [optimizer.param_groups[0] | {"params": list(named.values())}]

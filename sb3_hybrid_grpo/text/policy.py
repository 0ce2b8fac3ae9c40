"""A Hugging Face causal language model as an SB3 policy."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import peft
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.policies import ScalingPolicy
from sb3_hybrid_grpo.text import passes
from sb3_hybrid_grpo.text.collectors import objects
from sb3_hybrid_grpo.text.estimators import RECIPES
from sb3_hybrid_grpo.text.learner import TextLearner
from sb3_hybrid_grpo.text.loading import export_adapters, load_model, load_tokenizer
from sb3_hybrid_grpo.text.passes import Completion, Tokens
from sb3_hybrid_grpo.text.rewards import Written
from sb3_hybrid_grpo.text.trial import fault_of
from sb3_hybrid_grpo.text_spaces import Completions, Prompt, as_prompt, is_prompt


class CausalLMPolicy(ScalingPolicy):
    """Its arguments from ``model`` on go into ``policy_kwargs``. Its state dict holds only the weights that can be trained.

    :param model: the name or the folder of a model for ``AutoModelForCausalLM``, or of adapters, which go on training
    :param lora: False trains all weights. A ``LoraConfig`` is used as it is, and a dict replaces arguments of the default one.
    :param tokenizer: a name or a folder; by default the model's
    :param model_kwargs: for ``from_pretrained``, such as ``dtype`` or ``revision``. A ``token`` is never saved.
    :param optimizer_class: by default Adam
    :param optimizer_kwargs: its arguments
    :param chat_template_kwargs: for the tokenizer's chat template, such as ``enable_thinking``
    """

    action_space: Completions
    # What the package's other parts ask of a policy.
    action_dist = None
    learner_class, recipes = TextLearner, RECIPES

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Completions,
        lr_schedule: Schedule,
        use_sde: bool = False,
        model: str | os.PathLike[str] | None = None,
        lora: bool | Mapping[str, Any] | peft.LoraConfig = True,
        tokenizer: str | os.PathLike[str] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, optimizer_class=optimizer_class, optimizer_kwargs=optimizer_kwargs)
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f'CausalLMPolicy needs policy_kwargs={{"model": NAME_OR_FOLDER}}, not {type(model).__name__}.')
        self.name, self.model_kwargs = os.fspath(model), dict(model_kwargs or {})
        if "use_auth_token" in self.model_kwargs:  # Transformers has dropped that name.
            self.model_kwargs.setdefault("token", self.model_kwargs.pop("use_auth_token"))
        self._arguments = without_tokens(
            {"model": self.name, "lora": lora, "tokenizer": tokenizer, "model_kwargs": model_kwargs}
        )
        self.chat_template_kwargs = self._arguments["chat_template_kwargs"] = dict(chat_template_kwargs or {})
        self.lm, self.has_adapters = load_model(self.name, lora, self.model_kwargs).eval(), lora is not False
        self.tokenizer = load_tokenizer(os.fspath(tokenizer) if tokenizer else None, self.name, self.model_kwargs)
        self.stops = {self.tokenizer.eos_token_id, *np.ravel(self.lm.generation_config.eos_token_id).tolist()} - {None}
        if not self.stops and self.tokenizer.pad_token_id is None:
            raise OptionError(f"{self.name} has no pad token and no end token. Give its tokenizer an eos_token, and save it.")
        self.stops = self.stops or {self.tokenizer.pad_token_id}
        self.value_net = nn.Linear(self.lm.get_output_embeddings().in_features, 1)
        for parameter in self.value_net.parameters():
            nn.init.zeros_(parameter)
        self.uses_cache = self._can_use_cache()
        self.shares_contexts = self.uses_cache and passes.holds_keys_and_values(self.lm)
        self._trained = {name for name, parameter in self.named_parameters(remove_duplicate=False) if parameter.requires_grad}
        self._first_adapters = [each.detach().clone() for each in self._adapters()]
        self._base_model: list[Any] = []  # in a list, so that it is no part of this module
        self.optimizer = optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.train(False)

    def _adapters(self) -> list[nn.Parameter]:
        """By name, since a user may freeze some later."""
        return [each for name, each in self.lm.named_parameters("lm") if self.has_adapters and name in self._trained]

    def _can_use_cache(self) -> bool:
        """It refuses a model that samples wrongly even without one."""
        if not (with_cache := fault_of(self.lm, self.critic, cached=True)):
            return True
        if without := fault_of(self.lm, self.critic, cached=False):
            raise OptionError(f"{self.name} cannot be sampled in padded batches here, because {without}.")
        warnings.warn(f"{self.name} is sampled without a cache, which is slow. With one, {with_cache}.", stacklevel=2)
        return False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"model_kwargs": without_tokens(self.model_kwargs, for_the_hub=True)}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own_spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return own_spaces | self._arguments | {"lr_schedule": self._dummy_schedule}

    def train(self, mode: bool = True) -> "CausalLMPolicy":
        """Never in training mode, whose dropout would pass for a change of the policy."""
        return super().train(False) if self.training else self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {name: tensor for name, tensor in super().state_dict(*args, **kwargs).items() if name in self._trained}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        frozen = {name: tensor for name, tensor in super().state_dict().items() if name not in self._trained}
        return super().load_state_dict(frozen | dict(state_dict), strict, assign)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Export the adapters for plain peft, or with ``lora=False`` the model for plain transformers, and the tokenizer."""
        if self.has_adapters:
            export_adapters(self.lm, os.fspath(folder), self.reference())
        else:
            self.lm.save_pretrained(os.fspath(folder))
        self.tokenizer.save_pretrained(os.fspath(folder))

    @contextmanager
    def reference(self) -> Iterator[Any]:
        """The model that was named, as it was before any training here."""
        if not self.has_adapters:
            self._base_model = self._base_model or [load_model(self.name, False, self.model_kwargs)]
            yield self._base_model[0].to(self.device)
            return
        adapters = self._adapters()
        present = [each.data for each in adapters]
        try:
            for parameter, first in zip(adapters, self._first_adapters, strict=True):
                parameter.data = first.to(parameter)
            yield self.lm
        finally:
            for parameter, data in zip(adapters, present, strict=True):
                parameter.data = data

    def critic(self, features: th.Tensor) -> th.Tensor:
        """It reads the model's last layer, and leaves that layer's training to the actor."""
        return self.value_net(nn.functional.normalize(features.detach(), dim=-1))[..., 0]

    def encode(self, prompt: Any) -> Tokens:
        if isinstance(prompt, str):
            tokens = self.tokenizer(str(prompt), verbose=False)["input_ids"]
            if tokens[:2] == [self.tokenizer.bos_token_id] * 2:  # A chat that was rendered beforehand has its own.
                tokens = tokens[1:]
        elif self.tokenizer.chat_template is None:
            raise OptionError(f"{self.name} has no chat template, so its prompts must be plain text.")
        else:
            goes_on = prompt[-1]["role"] == "assistant"
            settings = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on} | self.chat_template_kwargs
            tokens = self.tokenizer.apply_chat_template(list(prompt), return_dict=True, **settings)["input_ids"]
        room = getattr(self.lm.config.get_text_config(), "max_position_embeddings", np.inf)
        new = self.action_space.max_new_tokens
        if not 0 < len(tokens) <= room - new:
            raise OptionError(
                f"The prompt {prompt!r:.80}… has {len(tokens)} tokens. With max_new_tokens={new}, the context of {self.name} "
                f"has room for 1 to {room - new}."
            )
        return tuple(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        text = Written(self.tokenizer.decode([token for token in tokens if token not in self.stops], skip_special_tokens=True))
        text.tokens = list(tokens)
        return text

    def sample(
        self, contexts: Sequence[Tokens], greedy: bool = False, limits: Sequence[int] | None = None
    ) -> list[Completion]:
        """:param limits: the most tokens for each; by default ``max_new_tokens``"""
        limits = limits or [self.action_space.max_new_tokens] * len(contexts)
        return passes.sample(self.lm, self.critic, contexts, limits, self.stops, greedy, self.uses_cache)

    def predict(  # type: ignore[override]
        self, observation: Prompt | Sequence[Prompt], state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, None]:
        """:return: the completion of a prompt, or an array of those of several, and None"""
        single = is_prompt(as_prompt(observation)) or isinstance(observation, str)
        contexts = list(map(self.encode, [observation] if single else observation))
        texts = [self.decode(each.tokens) for each in self.sample(contexts, deterministic)]
        return str(texts[0]) if single else objects(texts), None

    def _predict(self, observation: Any, deterministic: bool = False) -> Any:
        return self.predict(observation, deterministic=deterministic)[0]

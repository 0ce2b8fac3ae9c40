"""The two ways in which a causal language model is run: sampling completions, and scoring them.

Both compute what sequences share only once: a group's prompt, and completions that are the same so far.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch as th
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Completion:
    """Sampled tokens, the last of which may be the end token, with what the networks said of each at the time."""

    context: Tokens
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


class Pass(NamedTuple):
    logits: th.Tensor  # (rows, positions, vocabulary)
    features: th.Tensor  # (rows, positions, width)
    cache: Any


def _padded(rows: Sequence[Sequence[int]], left: bool, device: th.device) -> tuple[th.Tensor, th.Tensor]:
    """:return: the tokens and the attention mask. What is masked may be any token."""
    width = max(map(len, rows))
    tokens, mask = np.zeros((2, len(rows), width), np.int64)
    for place, row in enumerate(rows):
        span = slice(width - len(row), None) if left else slice(len(row))
        tokens[place, span], mask[place, span] = row, 1
    return th.as_tensor(tokens, device=device), th.as_tensor(mask, device=device)


def _run(lm: Any, tokens: th.Tensor, mask: th.Tensor, keep: int, cache: Any = None, use_cache: bool = True) -> Pass:
    """:param mask: of the cached tokens too
    :param keep: how many of the last positions are wanted
    """
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    features: list[th.Tensor] = []  # What the head reads has the same layout in every architecture, unlike the hidden states.
    with lm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        outputs = lm(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=use_cache,
            logits_to_keep=keep,
        )
    return Pass(outputs.logits[:, -keep:].float(), features[-1][:, -keep:].float(), outputs.get("cache"))


def entropy_of(log_probs: th.Tensor) -> th.Tensor:
    return -th.linalg.vecdot(log_probs.exp(), log_probs)


def _distinct(items: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """:return: the different items, and the place of each item among them"""
    places: dict[Any, int] = {}
    indices = [places.setdefault(item, len(places)) for item in items]
    return list(places), indices


@th.no_grad()
def sample(
    lm: Any,
    critic: Any,
    contexts: Sequence[Tokens],
    limits: Sequence[int],
    stops: Collection[int],
    greedy: bool,
    cached: bool = True,
) -> list[Completion]:
    """One completion for each context, all in one batch. A row of the batch serves all that have the same tokens so far.

    :param limits: the most tokens for each
    :param cached: False computes each sequence anew at every token
    """
    completions, (roots, rows) = [Completion(context) for context in contexts], _distinct(contexts)
    tokens, mask = _padded(roots, True, lm.device)
    running, cache = list(range(len(contexts))), None
    while True:
        logits, features, cache = _run(lm, tokens, mask, 1, cache, cached)
        log_probs, values = logits[:, 0].log_softmax(dim=1), critic(features[:, 0]).tolist()
        entropies = entropy_of(log_probs).tolist()
        if greedy:
            drawn = log_probs.argmax(dim=1)[rows]
        else:
            # Many draws from one row's cumulative sums cost far less than a multinomial for each completion.
            sums, uniform = log_probs.exp().cumsum(dim=1), th.rand(len(rows), device=lm.device)
            drawn = th.stack(
                [th.searchsorted(sums[row], (1 - u) * sums[row, -1]) for row, u in zip(rows, uniform, strict=True)]
            )
        going_on = {}
        for index, row, token, log_prob in zip(running, rows, drawn.tolist(), log_probs[rows, drawn].tolist(), strict=True):
            completion = completions[index]
            completion.tokens.append(token)
            completion.log_probs.append(log_prob)
            completion.entropies.append(entropies[row])
            completion.values.append(values[row])
            if token not in stops and len(completion.tokens) < limits[index]:
                going_on[index] = row, token
        if not going_on:
            return completions
        running, (edges, rows) = list(going_on), _distinct(list(going_on.values()))
        parents, latest = th.tensor(edges, device=lm.device).split(1, dim=1)
        if cached:
            cache.reorder_cache(parents[:, 0])
        tokens, cache = (latest, cache) if cached else (th.cat([tokens[parents[:, 0]], latest], dim=1), None)
        mask = th.cat([mask[parents[:, 0]], th.ones_like(latest)], dim=1)


def holds_keys_and_values(lm: Any) -> bool:
    """Whether the model's cache is attention's alone, which gradients pass through."""
    with th.no_grad():
        cache = _run(lm, *_padded([[0]], True, lm.device), keep=1).cache
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def score(
    lm: Any, completions: Sequence[Completion], positions: np.ndarray, share_contexts: bool
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """The model's view before token ``positions[i]`` of ``completions[i]``, from one pass over each different sequence.

    :return: the log-probabilities of the whole vocabulary and the features, of the different ones, and the row of each i there
    """
    sequences, owners = _distinct([(each.context, tuple(each.tokens[:-1])) for each in completions])
    roots, parents = _distinct([context for context, _ in sequences])
    tokens, mask = _padded(roots, True, lm.device)
    later, later_mask = _padded([written for _, written in sequences], False, lm.device)
    whole_mask, width = th.cat([mask[parents], later_mask], dim=1), later.shape[1]
    if share_contexts and width:
        first = _run(lm, tokens, mask, 1)
        first.cache.reorder_cache(th.tensor(parents, device=lm.device))
        rest = _run(lm, later, whole_mask, width, first.cache)
        logits, features = (th.cat([start[parents], end], dim=1) for start, end in zip(first[:2], rest[:2], strict=True))
    else:
        logits, features, _ = _run(lm, th.cat([tokens[parents], later], dim=1), whole_mask, width + 1, use_cache=False)
    cells, rows = np.unique(np.array(owners) * (width + 1) + positions, return_inverse=True)
    return logits.flatten(0, 1)[cells].log_softmax(dim=1), features.flatten(0, 1)[cells], th.as_tensor(rows, device=lm.device)

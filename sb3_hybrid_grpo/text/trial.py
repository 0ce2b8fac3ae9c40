"""Whether sampling and scoring compute, for some architecture, what a plain forward pass does."""

from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.text import passes

# Of unequal lengths, so that one is padded, and one of them twice, so that a row of the batch splits.
CONTEXTS, TOKENS = [(1, 2, 3, 4), (3, 1), (3, 1)], 3
# In nats, for weights of 32 bits and of 16.
TOLERANCE = {4: 0.01, 2: 0.5}


@th.no_grad()
def fault_of(lm: Any, critic: Any, cached: bool) -> str:
    """:return: what goes wrong, if anything"""
    try:
        with th.random.fork_rng():
            th.manual_seed(0)
            completions = passes.sample(lm, critic, CONTEXTS, [TOKENS] * len(CONTEXTS), (), False, cached)
        owners, positions = [each for each in completions for _ in range(TOKENS)], np.tile(np.arange(TOKENS), len(CONTEXTS))
        everything, _, rows = passes.score(lm, owners, positions, cached and passes.holds_keys_and_values(lm))
    except Exception as error:
        return f"it raises {error!r:.200}"
    tokens = [token for each in completions for token in each.tokens]
    sequences = [th.tensor([[*each.context, *each.tokens[:-1]]], device=lm.device) for each in completions]
    logits = th.cat([lm(input_ids=each).logits[0, -TOKENS:] for each in sequences]).float()
    plain = logits.log_softmax(dim=1)[range(len(tokens)), tokens].numpy(force=True)
    ours = [np.ravel([each.log_probs for each in completions]), everything[rows, tokens].numpy(force=True)]
    if (gap := np.abs(ours - plain).max()) <= TOLERANCE.get(lm.dtype.itemsize, TOLERANCE[4]):
        return ""
    return f"its log-probabilities differ from those of a plain forward pass by {gap:.2g}"

"""Random generators of every kind: read, set and reseeded in place, so that aliases such as ``self.rng`` follow."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

SeedSequence = np.random.SeedSequence
GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, SeedSequence, random.Random, th.Generator)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def spawners_of(generator: Any) -> list[Any]:
    """A NumPy generator counts what it has spawned apart from its state."""
    seeds = getattr(_bits(generator), "_seed_seq", None)
    return [seeds] if getattr(seeds, "n_children_spawned", 0) else []


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, SeedSequence):
        return generator.state
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, SeedSequence):
        SeedSequence.__init__(generator, **state)
    else:
        generator.set_state(state)


def has_state(generator: Any, state: Any) -> bool:
    return _same(get_state(generator), state)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(map(_same, one.values(), other.values()))
    if isinstance(one, tuple) and one and isinstance(one[0], str):
        return all(map(_same, one, other))
    return bool((one == other).all()) if isinstance(one, np.ndarray | th.Tensor) else one == other


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Give each generator a stream of its own that depends on nothing but ``seed`` and its place in the list."""
    for place, generator in enumerate(generators):
        bits = int.from_bytes(hashlib.blake2s(b"%d/%d" % (seed, place), digest_size=16).digest(), "little")
        generator = _bits(generator)
        if type(generator) is np.random.PCG64:
            # This skips the slow mixing that a new one's seed goes through.
            state: Any = {"state": bits, "inc": 0x5851F42D4C957F2D14057B7EF767814F}
            generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(bits).state
        elif isinstance(generator, SeedSequence):  # What it spawns is random, and the seed that it stands for is not.
            set_state(generator, generator.state | {"n_children_spawned": 1 + bits % 2**31})
        elif isinstance(generator, th.Generator):
            generator.manual_seed(bits % 2**63)
        else:
            generator.seed(bits % 2**32)


def torch_generators() -> list[Any]:
    """All that ``torch.manual_seed`` seeds and that are in use."""
    generators = [th.default_generator, *(th.cuda.default_generators if th.cuda.is_initialized() else ())]
    return generators + ([th.mps._get_default_mps_generator()] if th.backends.mps.is_available() else [])


@contextmanager
def preserved(generators: list[Any]) -> Iterator[None]:
    states = list(map(get_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def global_generators() -> list[Any]:
    return [np.random.random.__self__, random.random.__self__, *torch_generators()]  # type: ignore[attr-defined]


def nested_spaces(space: spaces.Space) -> list[spaces.Space]:
    """Those whose generators are behind ``space.sample()``."""
    parts = getattr(space, "spaces", ())
    inner = parts.values() if isinstance(parts, dict) else parts
    return [space, *(each for part in inner for each in nested_spaces(part))]

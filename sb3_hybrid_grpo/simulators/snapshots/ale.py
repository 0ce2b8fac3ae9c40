"""The Atari emulator of ale-py as a kind of object."""

import random
import re
from typing import Any

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.snapshots.engine import Engine

# A serialised state spells out the 624 words of each Mersenne Twister. The last one decides which actions stick.
# These are its words between spaces: all but the first under libstdc++, and not the last under libc++, which adds no position.
TWISTER = re.compile(rb"(?<= )(?:\d+ ){622,623}")


class Emulator(Engine):
    def read(self, item: Any) -> Any:
        return item.cloneState(include_rng=True)

    def write(self, item: Any, state: Any) -> None:
        item.restoreState(state)

    def is_complete(self, item: Any) -> bool:
        """A state leaves out the last action, which a sticky one repeats."""
        return bool(item.getFloat("repeat_action_probability") == 0)

    def reseed(self, item: Any, seed: int) -> None:
        """The emulator takes a seed only with a ROM, so the generator's words are shuffled in place."""
        try:
            if not self.is_complete(item):
                state = self.read(item)
                self.write(item, type(state)(_shuffled(state.serialize(), seed)))
        except Exception as error:
            raise BranchingError(
                "The Atari emulator's sticky actions cannot be drawn anew, so every branch would know the real ones. "
                f"That takes ale-py 0.12 or later, and failed with {type(error).__name__}: {error!s:.100}."
            ) from error

    def nbytes(self, saved: Any) -> int:
        return 15_000


def _shuffled(text: bytes, seed: int) -> bytes:
    if not (twisters := list(TWISTER.finditer(text))):
        raise ValueError("its state holds no generator in a known form")
    random.Random(seed).shuffle(words := twisters[-1][0].split())
    return b"%s%s %s" % (text[: twisters[-1].start()], b" ".join(words), text[twisters[-1].end() :])

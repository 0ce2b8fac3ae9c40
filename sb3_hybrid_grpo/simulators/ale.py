"""The Atari emulator of ale-py as a kind of object."""

import random
import re
from typing import Any

from sb3_hybrid_grpo.simulators.kinds import Kind

# A serialised state spells out the 624 words of each Mersenne Twister. The last one decides which actions stick.
TWISTER = re.compile(rb"(?<= )(?:\d+ ){623}")


def _is_sticky(ale: Any) -> bool:
    return bool(ale.getFloat("repeat_action_probability") > 0)


class Emulator(Kind):
    may_hide = True

    def save(self, item: Any) -> Any:
        return item.cloneState(include_rng=True)

    def restore(self, item: Any, saved: Any) -> None:
        item.restoreState(saved)

    def is_whole(self, item: Any, saved: Any) -> bool:
        """A state leaves out the last action, which a sticky one repeats."""
        return not _is_sticky(item)

    def reseed(self, item: Any, seed: int) -> None:
        """The emulator takes a seed only with a ROM, so the generator's words are shuffled in place."""
        if _is_sticky(item):
            text = (state := self.save(item)).serialize()
            *_, twister = TWISTER.finditer(text)
            random.Random(seed).shuffle(words := twister[0].split())
            item.restoreState(type(state)(b"%s%s %s" % (text[: twister.start()], b" ".join(words), text[twister.end() :])))

    def nbytes(self, saved: Any) -> int:
        return 15_000

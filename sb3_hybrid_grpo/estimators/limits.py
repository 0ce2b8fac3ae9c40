"""``limits`` in training: the costs of real episodes steer the multipliers, and any record is paid less by them."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_hybrid_grpo.data import EpisodeGroups, Rollout
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.maths import limits as maths

KEPT_EPISODES = 30
# A shorter run moves its multipliers no faster than one of this many steps.
LEAST_RUN = 4000
# SB3 and its Monitor put these into infos.
NOT_THE_ENVS = {"TimeLimit.truncated", "terminal_observation", "raw_terminal_observation", "episode"}


class Limits:
    """:param state: plain data: the "reported" keys of infos, and under "costs" what is known of each"""

    def __init__(self, limits: Mapping[str, float] | None, state: dict[str, Any]) -> None:
        self.limits, self.state = dict(limits or {}), state

    def _of(self, name: str) -> dict[str, Any]:
        new = {"episodes": [], "first": 0.0, "integral": 0.0, "excess": 0.0}
        return self.state.setdefault("costs", {}).setdefault(name, new)

    @property
    def multipliers(self) -> dict[str, float]:
        known = {name: self._of(name) for name in self.limits}
        return {name: maths.multiplier(each["first"], each["integral"], each["excess"]) for name, each in known.items()}

    def penalty(self, signals: Mapping[str, Any]) -> Any:
        return sum(multiplier * signals[name] for name, multiplier in self.multipliers.items())

    # The env's keys

    @property
    def _missing(self) -> list[str]:
        return [name for name in self.limits if name not in self.state.get("reported", ())]

    def note_keys(self, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> None:
        """A key may come only on rare steps. So it is missed at once only if a whole episode has shown one just like it."""
        if not self._missing:
            return
        self.state["reported"] = sorted({*self.state.get("reported", ()), *(str(key) for info in infos for key in info)})
        others = [key for key in self.state["reported"] if key not in self.limits]
        if dones.any() and any(_is_misspelt(name, key) for name in self._missing for key in others):
            self.require_keys()

    def require_keys(self) -> None:
        if self._missing and "reported" in self.state:
            reported = ", ".join(repr(key) for key in self.state["reported"] if key not in NOT_THE_ENVS) or "none"
            raise OptionError(
                f"limits names {self._missing[0]!r}, which the env's info never had. Its keys were: {reported}. "
                "If it comes only with an event, report 0 on the other steps. The model keeps what it has learned."
            )

    # Learning

    def follow(self, record: Rollout | EpisodeGroups, ended: list[dict[str, float]], share_of_run: float) -> dict[str, float]:
        """:param ended: the costs of the real episodes that have ended in the rollout. :return: what to log"""
        stats = {}
        for name, limit in self.limits.items():
            known = self._of(name)
            known["first"] = known["first"] or maths.first_multiplier(*_samples(record, name))
            known["episodes"] = [*known["episodes"], *(float(each[name]) for each in ended)][-KEPT_EPISODES:]
            if known["episodes"]:
                known["excess"] = maths.relative_excess(np.array(known["episodes"]), limit)
                stats[f"limits/{name}/cost"] = float(np.mean(known["episodes"][-maths.LEVEL_EPISODES :]))
            if known["first"]:
                known["integral"] = maths.next_integral(known["integral"], known["excess"], share_of_run)
            stats |= {f"limits/{name}/limit": limit, f"limits/{name}/multiplier": self.multipliers[name]}
        return stats

    def penalized(self, record: Any) -> Any:
        if isinstance(record, EpisodeGroups):
            groups = [
                [each._replace(outcome=each.outcome - self.penalty(each.costs)) for each in group] for group in record.groups
            ]
            return record._replace(groups=groups)
        chunks = record.first_actions and [
            chunk._replace(steps=[*map(self._paying, chunk.steps)]) for chunk in record.first_actions
        ]
        return record._replace(real=self._paying(record.real), branches=self._paying(record.branches), first_actions=chunks)

    def _paying(self, steps: Any) -> Any:
        return steps and steps._replace(rewards=steps.rewards - self.penalty(steps.signals))


def _is_misspelt(name: str, key: str) -> bool:
    """Another number makes another key."""
    same_digits = re.findall(r"\d+", name) == re.findall(r"\d+", key)
    return same_digits and difflib.SequenceMatcher(None, name.lower(), key.lower()).ratio() >= 0.85


def _samples(record: Rollout | EpisodeGroups, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and costs: of steps, or of episodes."""
    if isinstance(record, Rollout):
        steps = record.branches or record.played
        return steps.taken_rows(steps.rewards), steps.taken_rows(steps.signals[name])
    played = [each for group in record.groups for each in group]
    return np.array([each.outcome for each in played] or [0]), np.array([each.costs[name] for each in played] or [0])

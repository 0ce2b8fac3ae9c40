"""The keys that give an entry its length, and keeping any of the zoo's algorithms to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.run.run import RunOptions

LENGTHS = ("n_timesteps", "seconds", "simulator_steps")
# The keys of an entry of this package's algorithms that belong to the run, and not to the model.
RUN_KEYS = ("target_return", "keep_best", "imitate", "imitation_steps")


def overlaid(entry: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes that name any length replace all of the entry's."""
    replaced = LENGTHS if changes.keys() & LENGTHS else ()
    return {name: value for name, value in entry.items() if name not in replaced} | dict(changes)


def budget_of(entry: Mapping[str, Any]) -> Budget:
    return Budget(*map(entry.get, LENGTHS))


def run_options_of(entry: Mapping[str, Any]) -> RunOptions:
    return RunOptions(**{name: entry[name] for name in RUN_KEYS if name in entry})


class _Deadline(BaseCallback):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget

    def _on_step(self) -> bool:
        return not self.budget.out_of_time()


def learn_within(
    model: Any, budget: Budget, callback: Sequence[BaseCallback] = (), run_options: RunOptions | None = None, **arguments: Any
) -> None:
    """:param run_options: for this package's algorithms
    :param arguments: for the model's ``learn``
    """
    callbacks = list(callback)
    if isinstance(model, GroupPPO):
        model._learn(budget, callbacks or None, run_options=run_options or RunOptions(), **arguments)
        return

    def follow_budget(*_: int) -> None:
        model._current_progress_remaining = budget.remaining(model)

    # A callback may save the model meanwhile, and its file must not need this package.
    unsaved = [*model._excluded_save_params(), "_update_current_progress_remaining", "_excluded_save_params"]
    budget.start()
    if budget.limits.seconds == float("inf"):
        model.learn(budget.timesteps, callbacks, **arguments)
        return
    with overridden(model, _update_current_progress_remaining=follow_budget, _excluded_save_params=lambda: unsaved):
        model.learn(budget.timesteps, [*callbacks, _Deadline(budget)], **arguments)

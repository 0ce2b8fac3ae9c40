"""Calling a reward function: ours for each completion, or one written for TRL for many at once."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sb3_hybrid_grpo.collect.episodes.judge import finite_score
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.text.event_loop import awaited

# What TRL passes besides the columns, and what belongs to its trainer.
FROM_TRL = {"prompts", "completions", "completion_ids"}
ONLY_IN_TRL = {"trainer_state", "log_extra", "log_metric", "environments"}


class Written(str):
    """A model's text, which keeps its tokens on the way through a VecEnv."""

    tokens: list[int]


class Answer(NamedTuple):
    index: int  # type: ignore[assignment]
    row: Mapping[str, Any]
    text: str


def _is_for_trl(parameters: list[inspect.Parameter]) -> bool:
    """Whether it names one of TRL's lists or takes keywords only, and asks for no single completion."""
    names = {each.name for each in parameters}
    if "completions" in names or parameters[0].kind is inspect.Parameter.VAR_KEYWORD:
        return True
    return "completion" not in names and ("completion_ids" in names or parameters[0].name == "prompts")


class Reward:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function, self.fixed = name, function, set(getattr(function, "keywords", ()))
        if hasattr(function, "from_pretrained"):
            raise OptionError(f"The reward {name} is a model. Pass a function that tokenizes the texts and calls it.")
        parameters = list(inspect.signature(function).parameters.values())
        names = [each.name for each in parameters]
        if not names:
            raise OptionError(f'The reward function {name} takes no argument. It must take the "completion".')
        self.takes_lists = _is_for_trl(parameters)
        #: The parameter that gets the model's text.
        self.ours = "completion" if "completion" in names else names[0]
        if self.ours == "prompt" and not self.takes_lists:
            raise OptionError(f'The reward function {name} takes the prompt first. Name its other argument "completion".')
        self.is_positional = self.ours == names[0] and parameters[0].kind is not parameters[0].KEYWORD_ONLY
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.named, supplied = {each.name for each in named}, FROM_TRL if self.takes_lists else {self.ours}
        #: The columns that each row must have.
        self.needs = [each.name for each in named if each.default is each.empty and each.name not in supplied]
        lacking = ONLY_IN_TRL.intersection(self.needs)
        if self.takes_lists and lacking:
            raise OptionError(
                f"The reward function {name} needs {', '.join(sorted(lacking))}, which only TRL's trainer has. "
                "Give it the default None."
            )

    def __call__(self, answers: Sequence[Answer]) -> list[float | None]:
        """As in TRL, a function that takes lists may say by None that it does not apply."""
        scores = self._at_once(answers) if self.takes_lists else map(self._alone, answers)
        return [self._checked(score, answer) for score, answer in zip(scores, answers, strict=True)]

    def _checked(self, score: Any, answer: Answer) -> float | None:
        if score is None and self.takes_lists:
            return None
        return finite_score(score, self.name, f" for {answer.text!r} in row {answer.index}")

    def _wanted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: value for key, value in arguments.items() if key not in self.fixed and (self.takes_any or key in self.named)
        }

    def _alone(self, answer: Answer) -> Any:
        # Many datasets have a column with the name of the model's text.
        arguments = self._wanted(answer.row) | {self.ours: str(answer.text)}
        return awaited(self.function(*[arguments.pop(self.ours)] if self.is_positional else [], **arguments))

    def _at_once(self, answers: Sequence[Answer]) -> list[Any]:
        keys = dict.fromkeys(key for answer in answers for key in answer.row if key not in ("prompt", "completion", *FROM_TRL))
        arguments = {key: [answer.row.get(key) for answer in answers] for key in keys} | {
            "prompts": [answer.row["prompt"] for answer in answers],
            "completions": [
                str(each.text) if isinstance(each.row["prompt"], str) else [{"role": "assistant", "content": str(each.text)}]
                for each in answers
            ],
        }
        tokens = [list(each.text.tokens) for each in answers if isinstance(each.text, Written)]
        if len(tokens) == len(answers):
            arguments["completion_ids"] = tokens
        elif "completion_ids" in self.named:
            raise ValueError(f"The reward function {self.name} takes completion_ids, which only a model's own text has.")
        result = awaited(self.function(**self._wanted(arguments)))
        scores = list(result) if isinstance(result, Iterable) and getattr(result, "ndim", 1) > 0 else []
        if len(scores) != len(answers):
            raise ValueError(f"The reward function {self.name} got {len(answers)} completions, and returned {result!r:.80}.")
        return scores

"""The kinds of value that an option can take: reading each as users write it, and saying what is wrong."""

import difflib
import math
import pkgutil
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PlainValidator, TypeAdapter, ValidationError
from stable_baselines3.common.utils import LinearSchedule

from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.errors import OptionError


def _as_number(value: Any) -> Any:
    """YAML hands over ``1e-3`` as a string, and Python would take True for 1."""
    if isinstance(value, bool):
        raise ValueError("not a number")
    return float(value) if isinstance(value, str) and not value.isdigit() else value


def _as_schedule(value: Any) -> Any:
    if callable(value):
        return value
    linear = isinstance(value, str) and value.startswith("lin_")
    start, *end = numbers = [float(_as_number(part)) for part in (value.split("_")[1:] if linear else [value])]
    if len(end) > 1 or not all(0 <= number < math.inf for number in numbers):
        raise ValueError("out of range")
    return LinearSchedule(start, end[0] if end else 0.0, end_fraction=1.0) if linear else start


def _not_zero(value: Any) -> Any:
    if value == 0:
        raise ValueError("zero")
    return value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _as_success(value: Any) -> Any:
    if callable(value):
        return value
    try:
        threshold = float(_as_number(value))
    except ValueError:
        if isinstance(value, str) and value:
            return value
        raise
    if not math.isfinite(threshold):
        raise ValueError("not finite")
    return threshold


def _as_function(value: Any) -> Any:
    if not callable(import_object(value) if isinstance(value, str) else value):
        raise ValueError("not a function")
    return value


def _as_controller(value: Any) -> Any:
    found = import_object(value) if isinstance(value, str) else value
    if isinstance(found, type) or not (callable(found) or hasattr(found, "predict")):
        raise ValueError("not a controller")
    return value


def _as_range(bounds: Any) -> tuple[float, float] | None:
    """Whole numbers stay whole."""
    if bounds is None or (isinstance(bounds, str) and bounds.lower() in ("none", "null")):
        return None
    if not isinstance(bounds, list | tuple | np.ndarray):
        raise ValueError("no range")
    low, high = (int(each) if str(each).lstrip("-").isdigit() else float(_as_number(each)) for each in bounds)
    if not -math.inf < low < high < math.inf:
        raise ValueError("no range")
    return low, high


def _as_ranges(value: Any) -> dict[str, Any]:
    names = re.split(r"\s*,\s*", value.strip()) if isinstance(value, str) else value
    names = sorted(names) if isinstance(names, set | frozenset) else list(names)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("no names")
    return {name: _as_range(value[name]) if isinstance(value, Mapping) else None for name in names}


def import_object(path: str) -> Any:
    """What a name such as ``"my_module.my_reward"`` stands for. It is imported; nothing is evaluated."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ValueError(str(error)) from error


class Option:
    """A type for pydantic, and the words that tell a user what it takes."""

    def __init__(self, annotation: Any, expected: str, choices: Collection[str] = (), is_schedule: bool = False) -> None:
        self.annotation, self.expected, self.choices, self.is_schedule = annotation, expected, choices, is_schedule

    def or_none(self) -> "Option":
        return Option(self.annotation | None, f"{self.expected}, or None", self.choices, self.is_schedule)


def _as_whole_number(value: Any) -> Any:
    if is_ambiguous(value):
        raise ValueError("ambiguous")
    return _as_number(value)


def is_ambiguous(value: Any) -> bool:
    """Whether it is text such as "10.000", which is ten in some countries and ten thousand in others."""
    return isinstance(value, str) and bool(re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", value))


def integer(minimum: int, maximum: int = 2**31) -> Option:
    expected = f"a whole number of at least {minimum}" if maximum == 2**31 else f"a whole number from {minimum} to {maximum}"
    return Option(Annotated[int, Field(ge=minimum, le=maximum), BeforeValidator(_as_whole_number)], expected)


def real(expected: str, allow_inf_nan: bool = False, **bounds: Any) -> Option:
    return Option(Annotated[float, Field(allow_inf_nan=allow_inf_nan, **bounds), BeforeValidator(_as_number)], expected)


def one_of(names: Any, other: Any = None, other_words: str = "") -> Option:
    return Option(names if other is None else names | other, "one of {names}" + other_words, get_args(names))


def key_of(names: Collection[str]) -> Option:
    """As ``one_of``, for names that may yet be added to."""

    def known(name: str) -> str:
        if name not in names:
            raise ValueError("unknown")
        return name

    return Option(Annotated[str, AfterValidator(known)], "one of {names}", names)


FLAG = Option(bool, "True or False")
SEED = integer(0, 2**32 - 1)
FRACTION = real("a number from 0 to 1", ge=0, le=1)
POSITIVE = real("a number above 0", gt=0)
NOT_NEGATIVE = real("a number of at least 0", ge=0)
SCHEDULE = Option(
    Annotated[Any, PlainValidator(_as_schedule)],
    'a number of at least 0, "lin_START" or "lin_START_END" for a linear schedule, or a function of the progress remaining',
    is_schedule=True,
)
POSITIVE_SCHEDULE = Option(
    Annotated[SCHEDULE.annotation, AfterValidator(_not_zero)],
    SCHEDULE.expected.replace("of at least 0", "above 0"),
    is_schedule=True,
)
KEYWORDS = Option(InstanceOf[dict], "a dict").or_none()
SUCCESS = Option(Annotated[Any, PlainValidator(_as_success)], '"terminated", an info key, a return threshold, a function')
CONTROLLER = Option(
    Annotated[Any, PlainValidator(_as_controller)],
    'a function of one observation, an object with predict, or a name that can be imported such as "my_module.my_rule"',
)
RANGES = Option(
    Annotated[Any, PlainValidator(_as_ranges)],
    'a list of names such as ["kp", "inner.ki"], or a dict that gives each None or a range from low to high, such as (0, 10)',
)
LIMITS = Option(
    Annotated[dict[str, real("").annotation], Field(min_length=1)],  # type: ignore[misc]
    'a dict from keys of info to numbers, such as {"overheat": 3}',
)
FUNCTIONS = Option(
    Annotated[list[Annotated[Any, PlainValidator(_as_function)]], Field(min_length=1), BeforeValidator(_as_list)],
    'a list of functions, or of names that can be imported such as "my_module.my_reward"',
)
NUMBERS = Option(Annotated[list[real("").annotation], BeforeValidator(_as_list)], "a list of numbers")  # type: ignore[misc]


@cache
def _adapter(option: Option) -> TypeAdapter:
    return TypeAdapter(option.annotation)


def nearest(word: Any, candidates: Collection[str]) -> str:
    """A sentence that suggests the closest candidate, if one is close."""
    lowered = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(word).lower(), lowered, n=1)
    return f" Did you mean {lowered[matches[0]]!r}?" if matches else ""


def parse(name: str, value: Any, option: Option) -> Any:
    """The value in its proper type. Parsing it again changes nothing."""
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, str) and plain.lower() in ("none", "null") and plain not in option.choices:
        plain = None
    try:
        return _adapter(option).validate_python(plain)
    except (ValidationError, TypeError):
        hint = nearest(value, option.choices) if isinstance(value, str) else ""
        if isinstance(value, str) and re.fullmatch(r"(lin_)?\d+,\d+", value):
            hint = " Write decimals with a point, and no commas."
        if name == "controller" and isinstance(value, type):
            hint = f" Pass an object of the class: {value.__name__}(...)."
        if is_ambiguous(value):
            hint = " Write thousands with no separator."
        expected = option.expected.replace("{names}", ", ".join(f'"{each}"' for each in option.choices))
        raise OptionError(f"{name}={without_tokens(value)!r} is not valid: it must be {expected}.{hint}") from None

"""The names that a function uses, read from its bytecode, since code from a prompt or a pickle has no source."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, Literal, NamedTuple

# Arguments that are no constants: ``self``, a variable or attribute that is named as envs are, and any other.
SELF, ENV, UNKNOWN = object(), object(), object()

JUMPS = {*dis.hasjrel, *dis.hasjabs}
NO_NEXT_STEP = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
CALLS = ("CALL", "PRECALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
PADDING = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL", "PUSH_NULL", "KW_NAMES")


class Use(NamedTuple):
    """A chain of names, such as ``np.random.normal``. It starts at a variable, or else at an attribute."""

    #: Of ``self``, of ``super()``, or of any other value
    start: Literal["variable", "new global", "self", "super", "any"]
    names: tuple[str, ...]
    line: int
    #: Those of the call that it ends in. None if there is no call, or they cannot be counted.
    arguments: tuple[Any, ...] | None = None
    #: Whether all that it is used for is ``key in it`` or ``it[key]``.
    is_looked_into: bool = False

    @property
    def text(self) -> str:
        return {"self": "self.", "super": "super().", "any": "."}.get(self.start, "") + ".".join(self.names)


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] | None
    level: int
    line: int


@cache
def uses_in(code: CodeType, render_mode: str | None, in_method: bool = True) -> list[Use | Import]:
    """With those of the functions inside it, and without those that cannot run under this ``render_mode``.

    :param in_method: whether ``self`` is the object of the outermost function
    """
    steps = _live_steps(code, render_mode)
    found: list[Use | Import] = []
    lines = dict(dis.findlinestarts(code))
    line, end, after_super = code.co_firstlineno, 0, False
    for place, step in enumerate(steps):
        line = lines.get(step.offset) or line
        if place < end:
            continue
        if isinstance(step.argval, CodeType):
            found += uses_in(step.argval, render_mode, in_method and "self" in step.argval.co_freevars)
        elif step.opname == "IMPORT_NAME":
            found.append(Import(step.argval, steps[place - 1].argval, steps[place - 2].argval, line))
        elif step.opname == "STORE_GLOBAL":
            found.append(Use("new global", (step.argval,), line))
        elif step.opname == "LOAD_GLOBAL" and step.argval == "super":
            after_super = True
        elif after_super and step.opname not in ATTRIBUTES:
            continue  # Its arguments name a class, and make no object of it.
        elif step.opname in ATTRIBUTES or _loads_variable(step, code):
            end = place + 1
            while end < len(steps) and steps[end].opname in ATTRIBUTES and not steps[end].is_jump_target:
                end += 1
            start: Any = "any" if step.opname in ATTRIBUTES else "variable"
            if in_method and after_super:
                start = "super"
            elif in_method and start == "any" and _loaded(steps[place - 1])[-1] is SELF and not step.is_jump_target:
                start = "self"
            names = tuple(each.argval for each in steps[place:end])
            found.append(_completed(Use(start, names, line), steps[end:]))
            after_super = False
    return found


def _loads_variable(step: dis.Instruction, code: CodeType) -> bool:
    """A global, or one of a closure."""
    if step.opname == "LOAD_DEREF":
        return step.argval in code.co_freevars and step.argval != "self"
    return step.opname in ("LOAD_GLOBAL", "LOAD_NAME")


def _loaded(step: dis.Instruction) -> list[Any]:
    """What is known of the values that it leaves on top of the stack."""
    if step.opname in CONSTANTS:
        return [step.argval]
    if "LOAD_" not in step.opname:
        return [UNKNOWN]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # From Python 3.13, a step may name two.
    known = {"self": UNKNOWN if step.opname in ATTRIBUTES else SELF, "env": ENV, "unwrapped": ENV}
    return [known.get(name, UNKNOWN) for name in names[-step.opname.count("LOAD_") :]]


def _completed(use: Use, following: list[dis.Instruction]) -> Use:
    """Follow the stack above the value that was just loaded, until some step takes that value."""
    stack: list[Any] = []
    for step in following:
        if step.opcode in JUMPS:
            break
        size = len(stack) + dis.stack_effect(step.opcode, step.arg)
        if size <= 0 and step.opname in CALLS and len(stack) >= (step.arg or 0):  # Else it is an argument itself.
            return use._replace(arguments=tuple(stack[: step.arg]))
        if size <= 0:
            return use._replace(is_looked_into=step.opname in ("CONTAINS_OP", "BINARY_SUBSCR") or step.argrepr == "[]")
        stack = (stack + [UNKNOWN] * size)[:size]
        loaded = _loaded(step)
        stack[-len(loaded) :] = loaded
    return use


def _live_steps(code: CodeType, render_mode: str | None) -> list[dis.Instruction]:
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    places = {step.offset: place for place, step in enumerate(steps)}
    handlers = getattr(bytecode, "exception_entries", ())  # Python 3.10 has jumps for them.
    live, waiting = set[int](), [0]
    while waiting:
        place = waiting.pop()
        if place in live or place == len(steps):
            continue
        live.add(place)
        step = steps[place]
        jumps = _jumps(steps, place, render_mode) if step.opcode in JUMPS else False
        if jumps is not False:
            waiting.append(places[step.argval])
        if jumps is not True and not step.opname.startswith(NO_NEXT_STEP):
            waiting.append(place + 1)
        waiting += [places[each.target] for each in handlers if each.start <= step.offset < each.end]
    return list(_without_padding([steps[place] for place in sorted(live)]))


def _without_padding(steps: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Padding that a jump leads to stays, since it parts two chains."""
    return (step for step in steps if step.opname not in PADDING or step.is_jump_target)


def _jumps(steps: list[dis.Instruction], place: int, render_mode: str | None) -> bool | None:
    """Whether a jump is taken, if its condition holds nothing but ``render_mode`` and a constant. Otherwise None."""
    jump, before = steps[place], list(_without_padding(steps[max(place - 6, 0) : place]))
    if not jump.opname.startswith("POP_JUMP"):
        return None
    condition = before[-1:] if before[-1].opname == "LOAD_ATTR" else before[-3:]
    if (condition[0].opname, condition[0].argval) != ("LOAD_ATTR", "render_mode"):
        return None
    if any(step.is_jump_target for step in [*condition, jump]):
        return None
    value: Any = render_mode
    if len(condition) > 1:
        _, constant, test = condition
        if constant.opname != "LOAD_CONST":
            return None
        value = _compared(render_mode, test, constant.argval)
    if value is UNKNOWN:
        return None
    outcomes = {"TRUE": bool(value), "FALSE": not value, "NONE": value is None, "NOT_NONE": value is not None}
    return outcomes[jump.opname.partition("_IF_")[2]]


def _compared(value: Any, test: dis.Instruction, constant: Any) -> Any:
    if test.opname == "IS_OP":
        return (value is constant) != bool(test.arg)
    if test.opname == "CONTAINS_OP" and isinstance(constant, tuple | frozenset):
        return (value in constant) != bool(test.arg)
    if test.opname == "COMPARE_OP" and test.argval in ("==", "!="):
        return (value == constant) == (test.argval == "==")
    return UNKNOWN

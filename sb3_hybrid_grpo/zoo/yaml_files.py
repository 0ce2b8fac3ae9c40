"""Reading a YAML file as people save it, with clear refusals. Nothing in it is evaluated here."""

import re
import unicodedata
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from sb3_hybrid_grpo.common.config import is_ambiguous
from sb3_hybrid_grpo.errors import OptionError

MAX_BYTES = 2**20
# Values in a file once all its aliases are written out. rl-zoo's largest file has about a thousand.
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
# YAML 1.2 reads 1e-3 and 010 as people mean them, but these as words. The zoo's own reader takes them for flags.
FLAG = re.compile(r"yes|no|on|off|Yes|No|On|Off|YES|NO|ON|OFF")


def read_yaml(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise OptionError(f"{path}: it is larger than 1 MB, the limit for a hyperparameter file.")
    return parse_yaml(data, path)


def parse_yaml(data: bytes | str, path: str) -> Any:
    """:param path: where the data comes from, for messages"""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Constructor, yaml.max_depth = _Scanner, _Constructor, MAX_DEPTH
    try:
        if (root := yaml.compose(data)) is None:
            raise OptionError(f"{path}: it is empty.")
        if _expanded_size(root, {}) > MAX_VALUES:
            raise OptionError(f"{path}: its aliases expand to more than {MAX_VALUES:,} values, or refer to themselves.")
        return yaml.constructor.construct_document(root)
    except (MaxDepthExceededError, RecursionError):  # A chain of aliases can be deep too.
        raise OptionError(f"{path}: it is nested too deeply.") from None
    except ReaderError as error:
        before, cause = _unreadable(error, data, yaml.reader.encoding)
    except MarkedYAMLError as error:
        before, cause = _malformed(error)
    line = 1 + len(re.findall(r"\r\n?|\n", before))
    raise OptionError(f"{path}, line {line}: {' '.join(cause.split())}.")


def _is_invisible(letter: str) -> bool:
    return not letter.isprintable() and letter not in "\0\t\r\n"  # The library ends its text with a null.


class _Scanner(Scanner):
    """Refuses a no-break space and its like outside quotes and comments, which YAML would take for a letter of a word."""

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # An escape that stands for no character.
            raise MarkedYAMLError(problem=str(error), problem_mark=self.reader.get_mark()) from error
        token = self.tokens[-1]
        if getattr(token, "style", None) not in ("'", '"') and isinstance(word := getattr(token, "value", None), str):
            for letter in filter(_is_invisible, word):
                mark = token.start_mark
                mark.pointer = mark.buffer.index(letter, mark.pointer)
                raise MarkedYAMLError(problem_mark=mark)


class _Constructor(SafeConstructor):
    """Says where a value is that cannot be built, such as the date 2025-13-01."""

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError) as error:
            problem = f"{node.value!r:.40} is no valid {str(node.tag).rpartition(':')[2]}"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def _unreadable(error: ReaderError, data: Any, encoding: str | None) -> tuple[str, str]:
    """:return: the text before the fault, and its cause"""
    if error.encoding != "unicode":  # The position counts bytes then, and otherwise characters.
        cause = f"the byte 0x{error.character:02X} is not valid {error.encoding.upper()}. Save the file as UTF-8"
        return data[: error.position].decode(encoding), cause
    cause = f"it has the control character U+{error.character:04X}. Delete that, and save the file as UTF-8"
    return (data.decode(encoding) if encoding else data)[: error.position], cause


def _malformed(error: MarkedYAMLError) -> tuple[str, str]:
    """:return: the text before the fault, and its cause"""
    mark, cause = error.problem_mark, str(error.problem)
    if _is_invisible(letter := mark.buffer[mark.pointer]):
        cause = f"it has an invisible {unicodedata.name(letter, 'character').lower()} (U+{ord(letter):04X})"
        cause += ". Delete that, or type a plain space"
    elif "\\t" in cause:
        cause = "it has a tab; YAML allows only spaces there"
    return mark.buffer[: mark.pointer], cause


def _expanded_size(node: Node, sizes: dict[int, int], depth: int = 0) -> int:
    """Count without expanding, and retag scalars on the way."""
    if id(node) not in sizes:
        sizes[id(node)] = MAX_VALUES + 1  # What a node that contains itself will meet.
        children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
        if isinstance(node, ScalarNode):
            children = []
            if node.style is None and FLAG.fullmatch(node.value):
                node.tag = "tag:yaml.org,2002:bool"
            elif depth <= 2 and is_ambiguous(node.value):  # As text, an entry's 10.000 is refused where it must be whole.
                node.tag = "tag:yaml.org,2002:str"
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes, depth + 1) for child in children)
    return sizes[id(node)]

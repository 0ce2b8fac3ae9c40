"""Reading a YAML file as people save it, with clear refusals. Nothing in it is evaluated here."""

import re
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError

from sb3_hybrid_grpo.config import is_ambiguous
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
    text = charset_normalizer.from_bytes(data, threshold=10, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise OptionError(f"{path}: it is not text. Save it as UTF-8.")
    # Text that was pasted from a web page is often indented with these.
    return parse_yaml(str(text).replace("\N{NO-BREAK SPACE}", " "), path)


def parse_yaml(text: str, path: str) -> Any:
    """:param path: where the text comes from, for messages"""
    reader = YAML(typ="safe", pure=True)
    reader.max_depth = MAX_DEPTH
    try:
        if (root := reader.compose(text)) is None:
            raise OptionError(f"{path}: it is empty.")
        if _expanded_size(root, {}) > MAX_VALUES:
            raise OptionError(f"{path}: its aliases expand to more than {MAX_VALUES:,} values, or refer to themselves.")
        return reader.constructor.construct_document(root)
    except (MaxDepthExceededError, RecursionError):  # A chain of aliases can be deep too.
        raise OptionError(f"{path}: it is nested too deeply.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = "it has a tab; YAML allows only spaces there" if "\\t" in str(error.problem) else error.problem
        raise OptionError(f"{path}, line {line + 1}: {cause}.") from None
    except (YAMLError, ValueError) as error:
        raise error if isinstance(error, OptionError) else OptionError(f"{path}: {error}") from None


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

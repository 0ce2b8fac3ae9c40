"""What is known of libraries without reading them: which only compute, and which of their parts write."""

import ctypes
import gzip
import inspect
import io
import mmap
import os
import re
import sqlite3
import sys
from enum import Enum, auto
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from sb3_hybrid_grpo.common.installed import is_users
from sb3_hybrid_grpo.simulators.reach.bytecode import Use


class Trust(Enum):
    #: It only computes, but for its writers.
    INERT = auto()
    #: It is inert too, and is read for the methods that it calls on the user's objects.
    FRAMEWORK = auto()
    #: It has to be read, and its compiled parts cannot be.
    UNKNOWN = auto()
    #: It may act on the world: a writer, or any other part of Python's own library.
    SYSTEM = auto()


FRAMEWORKS = {"gymnasium", "gym", "shimmy", "highway_env", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_hybrid_grpo"}
# Packages, modules or single names. Their compiled halves have an underscore more.
INERT = {
    *"""
    builtins abc array base64 binascii bisect calendar cmath collections contextlib contextvars copy copyreg csv dataclasses
    datetime decimal enum errno fnmatch fractions functools gc glob graphlib hashlib blake2 heapq inspect io itertools json
    logging math numbers operator pathlib pickle pprint random re reprlib secrets statistics string
    struct sys textwrap time traceback types typing unicodedata uuid warnings weakref weakrefset zlib zoneinfo
    argparse.Namespace argparse.AttributeHolder ast configparser tomllib
    os.path os.cpu_count os.fspath os.getcwd os.getenv os.getpid os.listdir os.stat os.urandom os.walk
    thread.allocate_lock thread.get_ident thread.local thread.localdummy thread.lock thread.RLock
    threading.get_ident threading.RLock
    """.split(),
    *"""
    numpy scipy pandas dateutil pytz torch jax jaxlib flax chex equinox diffrax numba sklearn sympy networkx
    shapely casadi PIL cv2 pygame simpy mujoco dm_control dm_env Box2D SwigPyObject pymunk
    pybullet pybullet_utils ale_py jsbsim attr pydantic pydantic_core omegaconf sortedcontainers typing_extensions yaml
    """.split(),
    "pytest.assertion",  # which an ``assert`` calls in an env that is defined in a test file
}
# Parts of those that are not inert, though their names do not say so.
EXCEPTIONS = {
    *"builtins.breakpoint builtins.eval builtins.exec builtins.globals builtins.input builtins.__import__".split(),
    *"io.open io.FileIO logging.basicConfig logging.FileHandler logging.config logging.handlers".split(),
    *"numpy.memmap numpy.ctypeslib torch.distributed torch.multiprocessing torch.utils.tensorboard".split(),
    *"gymnasium.envs.registration.make stable_baselines3.common.logger".split(),
    "stable_baselines3.common.monitor.Monitor.__init__",
    "gymnasium.wrappers.rendering.RecordVideo",
}
# The name of a function or class that writes. Python's own inert ones write only to a file that they are given.
WRITER = re.compile("save(?!State)|[wW]rite|export|^dump(?!s)|open_memmap")
# The methods that write, of the objects that a library's functions return.
WRITING_METHODS = {
    "numpy": {"tofile", "dump"},
    "pathlib": set("open write_text write_bytes mkdir rmdir touch unlink rename replace chmod symlink_to hardlink_to".split()),
    "pandas": {
        *"to_csv to_excel to_feather to_hdf to_html to_json to_latex to_markdown to_orc to_parquet to_pickle".split(),
        *"to_clipboard to_sql to_stata to_string to_xml plot savefig".split(),
    },
    "PIL": {"save", "show"},
    "pybullet_utils": {"saveBullet", "saveWorld", "startStateLogging"},
}
ALIASES = {"posix": "os", "nt": "os", "posixpath": "os.path", "ntpath": "os.path", "genericpath": "os.path"}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def plain_name(name: str) -> str:
    """A dotted name as users write it: ``os.write`` for ``posix.write``."""
    parts = [part if part.endswith("__") else part.lstrip("_") for part in name.split(".")]
    return ".".join([ALIASES.get(parts[0], parts[0]), *parts[1:]])


@cache
def trust_in(name: str) -> Trust:
    """:param name: the dotted name of a module, or of something in one"""
    parts = plain_name(name).split(".")
    prefixes = {".".join(parts[: length + 1]) for length in range(len(parts))}
    if is_users(plain_name(name)):
        return Trust.UNKNOWN
    if prefixes & EXCEPTIONS:
        return Trust.SYSTEM
    if package_of(name) in sys.stdlib_module_names:
        return Trust.INERT if prefixes & INERT else Trust.SYSTEM
    if not prefixes & (INERT | FRAMEWORKS):
        return Trust.UNKNOWN
    if WRITER.search(parts[-1]):
        return Trust.SYSTEM
    return Trust.FRAMEWORK if parts[0] in FRAMEWORKS else Trust.INERT


def home_of(function: Any) -> str:
    """The inert library that offers a function, if any. Those of OpenCV do not say so themselves."""
    modules = [sys.modules[name] for name in sorted(INERT & sys.modules.keys())]
    return next((module.__name__ for module in modules if vars(module).get(function.__name__) is function), "")


def _is_read_mode(arguments: tuple[Any, ...] | None) -> bool:
    """:param arguments: those of a call of ``open``, after the path"""
    if arguments is None or not all(isinstance(each, str | int | None) for each in arguments):
        return False
    modes = [each for each in arguments if isinstance(each, str) and set(each) <= set("rwxabt+")]
    return set("".join(modes)) <= set("rbt")


def only_reads(value: Any, use: Use) -> bool:
    """Whether this use of something that could write does not."""
    if type(value) is FunctionType and value.__name__ == "open":
        value = inspect.unwrap(value)  # IPython has its own.
    if value is open or value is gzip.open:
        return use.arguments is not None and _is_read_mode(use.arguments[1:])
    return value is os.environ and (use.is_looked_into or use.names[-1] == "get")


def may_write(method: str, arguments: tuple[Any, ...] | None) -> bool:
    """For one of the ``WRITING_METHODS``. With no target, pandas returns the text."""
    if method == "open":
        return not _is_read_mode(arguments)
    return not (method.startswith("to_") and arguments == () and method != "to_clipboard")


def leads_out(item: Any, has_get_state: bool) -> bool | None:
    """For objects of which that depends on how they were opened. None for all others.

    :param has_get_state: whether the env saves its own state, and so is trusted with a database in memory
    """
    if isinstance(item, io.StringIO | io.BytesIO | ctypes._SimpleCData | ctypes.Structure | ctypes.Array):
        return False
    if isinstance(item, io.IOBase):
        return not item.closed and (item.writable() or not item.seekable())
    if isinstance(item, np.memmap):
        return item.flags.writeable and item.mode in ("r+", "w+")
    if isinstance(item, mmap.mmap):
        return not item.closed and not memoryview(item).readonly
    if isinstance(item, sqlite3.Cursor):
        return leads_out(item.connection, has_get_state)
    if isinstance(item, sqlite3.Connection):
        return not has_get_state or any(file for *_, file in item.execute("PRAGMA database_list"))
    return None

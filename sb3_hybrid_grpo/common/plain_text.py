"""Numbers for reports, and users' names, which no spreadsheet, viewer or file system may take for anything but text."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence


def on_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def for_markdown(text: str) -> str:
    # An underscore inside a word is harmless, and algorithms have them. The rest would become links.
    return re.sub(r"[\\`*\[\]<>|&#~$!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", r"\\\g<0>", on_one_line(text))


def for_csv(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = on_one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_file_name(text: str) -> str:
    """Different for different texts, even where the file system ignores case."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', text).strip('-')[:40] or 'x'}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def for_plot(text: str) -> str:
    """Matplotlib takes what lies between dollar signs for a formula."""
    return on_one_line(text).replace("$", r"\$")


def number(value: float, digits: int = 4) -> str:
    """To so many significant digits, with no exponent and with the whole part in full."""
    if not math.isfinite(value):
        return "–"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0) if value else 0
    text = f"{value:,.{min(decimals, 12)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The cells must be Markdown already."""
    first, *others = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])

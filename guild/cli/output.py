"""Writes to the terminal. Whatever a user or an agent wrote goes through `safe`, and stays text."""

import codecs
import io
import json
import re
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# Control characters except tab and newline, those that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """The text, with every character that a terminal would obey spelt out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def styled(text: str, style: str = "") -> "Text":
    """`safe` text for a rich console or table."""
    from rich.text import Text

    return Text(safe(text), style)


@cache
def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup or emoji codes into what it prints."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(text: str) -> None:
    print(safe(text), flush=True)


def complain(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def show_json(data: Any, *, indent: int | None = 2) -> None:
    """Print JSON data, models or dataclasses. With `indent=None` it takes one line."""
    from pydantic_core import to_jsonable_python

    unicode = codecs.lookup(sys.stdout.encoding or "ascii").name == "utf-8"
    text = json.dumps(data, indent=indent, ensure_ascii=not unicode, default=to_jsonable_python)
    print(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)


def survive_any_locale() -> None:
    """Make the output streams escape characters that the locale's encoding lacks, instead of failing."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

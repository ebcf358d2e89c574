"""Loads the Lua scripts. Those that write nothing are in `lua/reads/`.

A line `--include name` stands for `lua/parts/name.lua`.
"""

import re
from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent / "lua"

_sources: dict[str, str] = {}


def script_command(name: str, keys: Sequence[str], args: Sequence[Any], *, flags: bool) -> tuple[Any, ...]:
    """Build the command that runs a script. Pass `flags=False` for fakeredis, which rejects `#!lua`."""
    return ("EVALSHA", _digest(name, flags), len(keys), *keys, *args)


@cache
def writes(name: str) -> bool:
    return "no-writes" not in _read(name).partition("\n")[0]


def with_source(command: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same command, in a form that works on a server that has not seen its script."""
    return ("EVAL", _sources[command[1]], *command[2:]) if command[0] == "EVALSHA" else command


@cache
def _digest(name: str, flags: bool) -> str:
    source = _read(name) if flags else _read(name).partition("\n")[2]
    digest = sha1(source.encode(), usedforsecurity=False).hexdigest()
    _sources[digest] = source
    return digest


def _read(name: str) -> str:
    file = _FOLDER / f"{name}.lua"
    text = (file if file.exists() else _FOLDER / "reads" / file.name).read_text(encoding="utf-8")
    return re.sub(r"(?m)^--include (\w+)$", lambda match: _read(f"parts/{match[1]}"), text)

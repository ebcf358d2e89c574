"""Finds and reads guild files, whichever system and editor they were saved with."""

import json
import os
import re
import stat
import warnings
from pathlib import Path

from guild.core.errors import did_you_mean
from guild.spec.parsing.nodes import Place, Unreadable

MAX_RAW_BYTES = 64 * 1024 * 1024


def locate(written: str, base: Path) -> Path:
    """The absolute path that a guild file means, with `~` and Windows separators."""
    path = base / os.path.expanduser(written.replace("\\", "/"))
    try:
        return Path(os.path.realpath(path))
    except ValueError:  # No file has a NUL in its name, which whoever opens it will find.
        return path.absolute()


def label(path: Path) -> str:
    """The path as a message should show it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_bytes(path: Path, named_at: Place) -> bytes:
    """Read a file, stopping one byte past the largest size that a guild file may have."""
    try:
        if stat.S_ISREG(path.stat().st_mode):
            with path.open("rb") as file:
                return file.read(MAX_RAW_BYTES + 1)
        reason = "it is not a file."
    except FileNotFoundError:
        nearby = (each.name for each in path.parent.glob("*") if each.name != path.name)
        reason = f"there is no such file.{did_you_mean(path.name, nearby)}"
    except (OSError, ValueError) as error:
        reason = f"{getattr(error, 'strerror', None) or error}."
    raise Unreadable(named_at, f"Cannot read {label(path)}: {reason}")


def decode(data: bytes, file: str) -> str:
    """The text, with `\\n` for every line end."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _looks_western(data):
            line = data[: error.start].count(b"\n") + 1
            raise Unreadable(Place(file, line), "This is not Unicode text. Save the file as UTF-8.") from None
        warnings.warn(f"{file} is not UTF-8, and was read as Windows-1252.", UnicodeWarning, stacklevel=1)
        text = data.decode("cp1252")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff")).removesuffix("\x1a")


def _looks_western(data: bytes) -> bool:
    """Guess whether bytes that are not UTF-8 are Western text.

    Western accents come singly or in pairs. Other scripts come in runs, and damaged UTF-8 has valid parts.
    """
    foreign = re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
    return not foreign and data.decode(errors="ignore").isascii()

"""The values that an error carries, as JSON that says of which class each one is.

A plain value is written as it is, and any other as a list of a tag and its parts. Only data is kept.
Reading makes objects of a few known families, so that a journal can never choose a function to call.
"""

import base64
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NoReturn
from uuid import UUID

from guild.core.codec import codec_for
from guild.core.messages import is_message_class
from guild.core.settings import Settings
from guild.journal import http
from guild.journal.classes import loaded_class, path_of

_COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_TYPED = (date, time, timedelta, Decimal, UUID, PurePath, Enum)
_DEEPEST = 20


class NotKept:
    """Stands in an error for a value that a journal cannot hold, such as a socket."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This part of a step's error could not be recorded, so it has no {name!r}. "
            "Catch the error inside the step, and return or raise what the handler needs."
        )


class AttributeWriter:
    """Writes values until a message's worth of room is used. It remembers the classes that it left out."""

    def __init__(self, settings: Settings, number_of: Callable[[BaseException], int | None]) -> None:
        self._settings = settings.model_copy(update={"lossy_values": "refuse"})
        self._number_of = number_of
        self._room = settings.max_message_bytes
        self.left_out: list[str] = []

    def write(self, value: Any, *, shown: bool = False, depth: int = 0) -> Any:
        """A value that is `shown` is part of the error's text, so its own text is no more of a secret."""
        room = self._room
        # Whatever goes wrong with a value, the error that carries it must still be recorded.
        with suppress(Exception):
            written = self._write(value, shown, depth + 1)
            if self._room >= 0:
                return written
        if self._room < 0 and depth:
            raise OverflowError  # The whole attribute goes, and gives its room back.
        self._room = room - 50 if depth else room
        self.left_out.append(type(value).__name__)
        text = f"<{type(value).__name__}, not kept>"
        with suppress(Exception):
            text = repr(value)[:500] if shown and not isinstance(value, str | bytes) else text
        return ["lost", text]

    def _write(self, value: Any, shown: bool, depth: int) -> Any:
        cls = type(value)
        self._room -= 8 + (len(value) if cls in (str, bytes) else 0)
        if self._room < 0 or depth > _DEEPEST:
            raise OverflowError
        if value is None or cls in (str, bool) or (cls is int and value.bit_length() < 2000):
            return value
        if cls is float:
            return value if math.isfinite(value) else ["float", str(value)]
        if cls is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if cls in _COLLECTIONS.values():
            return [cls.__name__, *(self.write(item, shown=shown, depth=depth) for item in value)]
        if cls is dict:
            return ["dict", *(self.write(item, shown=shown, depth=depth) for item in value.items())]
        if isinstance(value, BaseException) and (number := self._number_of(value)) is not None:
            return ["error", number]
        if parts := http.take_apart(value):
            return ["http", path_of(cls), self.write(parts, depth=depth)]
        if not (_is_typed(cls) and loaded_class(path_of(cls), object) is cls):
            raise TypeError
        data = codec_for(cls).dump(value, self._settings)
        self._room -= len(data)
        return ["typed", path_of(cls), data.decode()]


def read_attribute(written: Any, error_numbered: Callable[[int], BaseException]) -> Any:
    if not isinstance(written, list):
        return written
    # The class may be gone or changed, or the tag may be a later release's.
    with suppress(Exception):
        match written:
            case ["lost", text]:
                return NotKept(text)
            case ["float", text]:
                return float(text)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["error", number]:
                return error_numbered(number)
            case ["dict", *items]:
                return dict(read_attribute(item, error_numbered) for item in items)
            case ["http", path, parts] if cls := loaded_class(path, object):
                return http.put_together(cls, read_attribute(parts, error_numbered))
            case ["typed", path, data] if (cls := loaded_class(path, object)) and _is_typed(cls):
                return codec_for(cls).load(data.encode())
            case [tag, *items]:
                return _COLLECTIONS[tag](read_attribute(item, error_numbered) for item in items)
    return NotKept("<not kept>")


def _is_typed(cls: type) -> bool:
    return issubclass(cls, _TYPED) or is_message_class(cls)

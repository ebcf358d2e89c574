"""Remembers which calls an error came from, and which were made on its way out, as in a `finally`.

If that error ends the run, a retry makes the first kind afresh. The second kind it may never reach, or it
may make calls that look just like them. So those are told apart by their *site*, their place in the code.
"""

import inspect
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple
from zlib import crc32

from guild.journal.entries import Turn

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Their frames are the same for every call, or differ with the way in which a block is left.
_PLUMBING = (
    "guild.journal.",
    "guild.handling.",
    "guild.worker.",
    "guild.testing.",
    "guild.telemetry.",
    "contextlib",
)


class Failure(NamedTuple):
    """Where an error that ended a run had begun."""

    slots: set[int]
    """The calls that raised it, or one of its causes."""
    turn: Turn | None
    """From this turn and slot on, the handler was on the error's path. None if it made no call there."""


class ErrorTrail:
    def __init__(self) -> None:
        self._seen: list[tuple[BaseException, int | None, Turn]] = []

    def __bool__(self) -> bool:
        return bool(self._seen)

    def raised_by(self, error: BaseException, slot: int, turn: Turn) -> None:
        self._seen.append((error, slot, turn))

    def handled_at(self, error: BaseException, turn: Turn) -> None:
        """Note a call that is made while this error is being handled."""
        if not (self._seen and self._seen[-1][0] is error):
            self._seen.append((error, None, turn))

    def trace(self, escaped: BaseException) -> Failure:
        causes = set(map(id, _causes(escaped)))
        found = [(slot, turn) for error, slot, turn in self._seen if id(error) in causes]
        slots = {slot for slot, _ in found if slot is not None}
        return Failure(slots, min((turn for _, turn in found), default=None))


def call_site() -> str:
    """The awaits that led to the present call. Each is a function, a checksum of its code, and a line."""
    places = []
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            if not code.co_flags & _ASYNC:
                break  # This is the event loop.
            version = crc32(code.co_code + code.co_linetable)
            places.append(
                f"{crc32(code.co_qualname.encode()):x}:{version:x}:{frame.f_lineno - code.co_firstlineno}"
            )
        frame = frame.f_back
    return " ".join(reversed(places)) or "-"


def same_site(recorded: str, present: str) -> bool:
    """Whether they can be the same place. In a function that has been edited since, any line can be."""
    for old, new in zip_longest(recorded.split(), present.split(), fillvalue=""):
        if old != new:
            (old_function, *old_rest), (new_function, *new_rest) = old.split(":"), new.split(":")
            return old_function == new_function and old_rest[:1] != new_rest[:1]
    return True


def _causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    yield error
    behind = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for cause in (*behind, error.__cause__ or error.__context__):
        if cause is not None and depth:
            yield from _causes(cause, depth - 1)

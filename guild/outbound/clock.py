"""The guild's time, estimated from the last time that Redis reported."""

from datetime import UTC, datetime
from functools import lru_cache
from time import monotonic, time


@lru_cache(maxsize=256)  # A batch of messages arrives within a millisecond.
def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


class Clock:
    def __init__(self) -> None:
        self.offset_ms = (time() - monotonic()) * 1000
        self.skew_ms = 0
        """How far a test has advanced the guild's time beyond Redis's own."""

    def set(self, now_ms: int, heard_at: float) -> None:
        """Take a time that Redis reported before `heard_at`, which is a `monotonic()` time.

        This clock is therefore never ahead of Redis's, and no deadline passes early.
        """
        self.offset_ms = now_ms - heard_at * 1000

    def now_ms(self) -> int:
        return int(monotonic() * 1000 + self.offset_ms)

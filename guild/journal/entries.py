"""What a journal holds: an entry for each call, and the call's outcome. Part of the storage format."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from guild.core.envelope import StoredQuestion


@dataclass(eq=False, slots=True)
class Entry:
    """One call that a handler made."""

    slot: int
    kind: str
    target: str
    digest: str
    root: bool
    """Made by the handler itself, not by a task that it started."""
    lenient: bool = False
    """Nothing depends on its result, so a repeat with other content is still the same call."""
    optional: bool = False
    """Made after an error that a retry may not meet."""
    failed_in: int = 0
    """The attempt that met that error."""
    timer: str | None = None
    until: int | None = None
    question: StoredQuestion | None = None

    def __str__(self) -> str:
        return f"{self.kind}({self.target})"


class Outcome(NamedTuple):
    """How a call ended: when, and with a body of which type."""

    at_ms: int
    name: str
    body: bytes

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        at_ms, name, body = stored.split(b" ", 2)
        return cls(int(at_ms), name.decode(), body)

    def to_bytes(self) -> bytes:
        return b"%d %s %s" % (self.at_ms, self.name.encode(), self.body)

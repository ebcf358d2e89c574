"""What a journal holds: an entry for each call, and the call's outcome. Part of the storage format.

A journal is a hash. Apart from `origin`, `time`, `next` and `told`, a field is a letter and a number:

    e<slot>  the entry              x<slot>  more about it, which format 1 does not know
    o<slot>  its outcome            d<slot>  more about that, likewise
    a<slot>  the responder agreed
    s<slot>  when the handler got the outcome, and g<slot> when it got the agreement: a `Turn`
    w<slot>  somebody has answered this `ask_anyone`
    p0       the answers of `ctx.patched`
    r<slot>  a state that a resumed handler takes on at this call; z0 is its `ResumePoint`

A worker of format 1 passes over the letters that it does not know, so it can go on with any journal.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypedDict

import orjson

from guild.core.envelope import Head, StoredQuestion

Fields = dict[str, str | bytes]

_FORMAT_1 = (
    "slot", "kind", "target", "digest", "root", "lenient", "optional", "failed_in", "timer", "until",
    "question",
)  # fmt: skip
_FORMAT_2 = ("branch", "site", "bound", "closed", "undo")


class Undo(TypedDict):
    agent: str
    key: str
    head: Head
    body: str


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
    branch: str = ""
    """The name of the task that made it."""
    site: str = ""
    """Where in the code it was made, if that was after an error."""
    bound: str = ""
    """A digest of the arguments that were bound to a step's function."""
    closed: bool | None = None
    """True if a dead letter has ended its timer and its question. False once it has been made again."""
    undo: Undo | None = None
    """The message of a `compensate`."""
    unknown: dict[str, Any] | None = field(default=None, repr=False)
    """What a later release has added. It is written back as it was."""

    def __str__(self) -> str:
        return f"{self.kind}({self.target})"

    @property
    def required(self) -> bool:
        """Whether every later run must make this call too."""
        return not (self.lenient or self.optional)

    @classmethod
    def from_fields(cls, entry: bytes, more: bytes | None = None) -> Self:
        stored = orjson.loads(entry) | (orjson.loads(more) if more else {})
        known = {name: stored.pop(name) for name in (*_FORMAT_1, *_FORMAT_2) if name in stored}
        return cls(**known, unknown=stored or None)

    def to_fields(self) -> Fields:
        known = {
            "slot": self.slot, "kind": self.kind, "target": self.target, "digest": self.digest,
            "root": self.root, "lenient": self.lenient, "optional": self.optional,
            "failed_in": self.failed_in, "timer": self.timer, "until": self.until, "question": self.question,
        }  # fmt: skip
        fields: Fields = {f"e{self.slot}": _json(known)}
        if self.branch or self.site or self.bound or self.undo or self.unknown or self.closed is not None:
            more = {name: value for name in _FORMAT_2 if (value := getattr(self, name)) not in ("", None)}
            fields[f"x{self.slot}"] = _json(more | (self.unknown or {}))
        return fields


class Outcome(NamedTuple):
    """How a call ended: when, and with a body of which type."""

    at_ms: int
    name: str
    body: bytes
    details: bytes = b""

    @classmethod
    def from_fields(cls, outcome: bytes, details: bytes = b"") -> Self:
        at_ms, name, body = outcome.split(b" ", 2)
        return cls(int(at_ms), name.decode(), body, details)

    def to_fields(self, slot: int) -> Fields:
        fields: Fields = {f"o{slot}": b"%d %s %s" % (self.at_ms, self.name.encode(), self.body)}
        if self.details:
            fields[f"d{slot}"] = self.details
        return fields


class Turn(NamedTuple):
    """A moment at which the handler was given one result."""

    place: int
    """Its number among the handler's turns."""
    next_slot: int
    """The first slot that was unused by then. The calls in lower slots had been made."""

    @classmethod
    def from_field(cls, stored: bytes) -> Self:
        return cls(*map(int, stored.split()[:2]))

    def to_field(self) -> str:
        return f"{self.place} {self.next_slot}"


class ResumePoint(NamedTuple):
    """The last checkpoint of a handler whose message became a dead letter."""

    slot: int
    """It is -1 if the state was last committed at a moment that a resumed handler cannot find again."""
    state_digest: str


def _json(value: object) -> str:
    return orjson.dumps(value).decode()

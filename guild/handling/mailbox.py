"""An instance's unfinished messages, in inbox order. No I/O."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import orjson

from guild.core.blueprint import Handler
from guild.core.envelope import Head
from guild.core.outcomes import Failure
from guild.outbound.clock import Clock
from guild.streams.broker import entry_order

_PROGRESS_FIELDS = ("key", "failures", "crashes", "journal", "error", "retry_at", "marked_by", "setbacks")


@dataclass(slots=True)
class Progress:
    """What survives of a message's handling when its worker does not. Part of the storage format."""

    key: str = ""
    failures: int = 0
    crashes: int = 0
    """Runs that were marked as started, and that nothing marked as over."""
    journal: str | None = None
    error: str = ""
    retry_at: int = 0
    marked_by: list[str] = field(default_factory=list)
    """The workers that set those marks, where that is known."""
    setbacks: int = 0
    """Replays in a row that failed before they were back at the last checkpoint. They use up no attempt."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """What a later release has added. It is written back as it was."""

    @classmethod
    def from_json(cls, record: bytes) -> Self:
        stored = orjson.loads(record)
        return cls(**{name: stored.pop(name) for name in _PROGRESS_FIELDS if name in stored}, unknown=stored)

    def to_json(self) -> str:
        return orjson.dumps({name: getattr(self, name) for name in _PROGRESS_FIELDS} | self.unknown).decode()


@dataclass(eq=False, slots=True)
class Delivery:
    """A message that a worker has read from its inbox."""

    entry_id: bytes
    key: str
    head: Head
    body: bytes
    progress: Progress | None = None
    overruled_with: Failure | None = None
    """Set when it is decided from outside that the message ends without being handled."""
    finished: bool = False
    counted: bool = False
    """Whether it was counted towards its conversation's budget when a batch was gathered."""

    def track(self) -> Progress:
        """From now on, finishing the message removes its progress too."""
        self.progress = self.progress or Progress(self.key)
        return self.progress

    @property
    def arrived_ms(self) -> int:
        return int(self.entry_id.partition(b"-")[0])

    @property
    def attempt(self) -> int:
        return self.progress.failures + 1 if self.progress else 1

    def age_ms(self, clock: Clock) -> int:
        return clock.now_ms() - clock.skew_ms - self.arrived_ms


@dataclass(eq=False, slots=True, kw_only=True)
class Bundle(Delivery):
    """Stands for the messages that a batch handler gets in one call."""

    members: list[Delivery]
    call: tuple[Handler, list[Any]]


class Mailbox(deque[Delivery | bytes]):
    """The first item is the message in hand. One that found no room in memory is only its entry id."""

    __slots__ = ()

    def loaded(self) -> Iterator[Delivery]:
        return (item for item in self if isinstance(item, Delivery))

    def next_spilled(self, most: int) -> list[bytes]:
        return [item for item in islice(self, most) if isinstance(item, bytes)]

    def fill(self, fetched: Mapping[bytes, Delivery | None]) -> list[Delivery]:
        """Put messages in the place of their ids, drop the ids that have none, and return those put in."""
        front: list[Delivery | bytes] = []
        filled: list[Delivery] = []
        left = len(fetched)
        while self and left:
            item = self.popleft()
            if isinstance(item, bytes) and item in fetched:
                left -= 1
                if delivery := fetched[item]:
                    front.append(delivery)
                    filled.append(delivery)
            else:
                front.append(item)
        self.extendleft(reversed(front))
        return filled

    def after(self, entry_id: bytes) -> list[Delivery | bytes]:
        """The items that came after this entry, newest first."""
        newer, bound = [], entry_order(entry_id)
        for item in reversed(self):
            if entry_order(id_of(item)) <= bound:
                break
            newer.append(item)
        return newer

    def position(self, entry_id: bytes) -> int | None:
        """Where this entry is, if it is still here."""
        found = bisect_left(self, entry_order(entry_id), key=lambda item: entry_order(id_of(item)))
        return found if found < len(self) and id_of(self[found]) == entry_id else None

    def put_back(self, deliveries: list[Delivery]) -> None:
        items = sorted([*deliveries, *self], key=lambda item: entry_order(id_of(item)))
        self.clear()
        self.extend(items)


def id_of(item: Delivery | bytes) -> bytes:
    return item if isinstance(item, bytes) else item.entry_id

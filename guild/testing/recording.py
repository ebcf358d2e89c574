"""Notes the messages in a worker's commits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import orjson

from guild.core.envelope import Head
from guild.outbound.forwarding import ShardedBatch
from guild.streams.effects import Value


class Sent(NamedTuple):
    to: str
    """An instance as `type/key`, or a topic as `type/source`."""
    head: Head
    body: bytes


class RecordingBatch(ShardedBatch):
    _open_guards: frozenset[str] = frozenset()

    def applied(self, failed_guards: list[str]) -> list[Sent]:
        """What agents sent in this batch, less what its guards held back."""
        return [sent for sent, guards in self._noted if guards.isdisjoint(failed_guards)]

    def deliver(self, agent: str, key: str, head: Head | bytes, body: bytes, *, strict: bool = True) -> None:
        read: Head = orjson.loads(head) if isinstance(head, bytes) else head
        if "topic" not in read:  # A publication counts once, however many subscribers it has.
            self._note(f"{agent}/{key}", read, body)
        super().deliver(agent, key, head, body, strict=strict)

    def publish(self, topic: str, source: str, head: Head, body: bytes, publisher: str | None) -> None:
        self._note(f"{topic}/{source}", head, body)
        super().publish(topic, source, head, body, publisher)

    @cached_property
    def _noted(self) -> list[tuple[Sent, frozenset[str]]]:
        return []

    def _note(self, to: str, head: Head, body: bytes) -> None:
        if "sender" in head:
            self._noted.append((Sent(to, head, body), self._open_guards))

    @contextmanager
    def _guard(self, name: str, key: str | None, *args: Value) -> Iterator[int]:
        outer = self._open_guards
        with super()._guard(name, key, *args) as number:
            self._open_guards = outer | {str(number)}
            yield number
        self._open_guards = outer

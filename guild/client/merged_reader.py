"""Follows a topic in a guild of several shards. Each shard logs the events that were published in it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Protocol, TypeVar

from guild.client.connection import Connection
from guild.client.log_reader import LogReader, cursor_expired


class _Event(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def cursor(self) -> str: ...


T = TypeVar("T", bound=_Event)


class MergedReader(LogReader[T]):
    """It merges a reader for each shard by time. Its cursor is theirs, joined by `~`."""

    def __init__(
        self,
        connection: Connection,
        after: str | None,
        follow: Callable[[Connection, str | None], LogReader[T]],
    ) -> None:
        super().__init__(connection, [], "0", cap=0, read=lambda _fields, _cursor: None)
        shards = connection.shards
        starts = [after] * len(shards) if after in (None, "0") else list(str(after).split("~"))
        self._readers = [follow(*each) for each in zip(shards, starts, strict=False)]
        if len(starts) != len(shards):
            raise cursor_expired()  # The guild had another number of shards then.

    async def start(self) -> str:
        if not self._watching:
            self._cursors = list(await asyncio.gather(*(reader.start() for reader in self._readers)))
            for reader in self._readers:
                await reader._connection.listener.watch(reader._logs, self._grown)
            self._watching = True
        return "~".join(self._cursors)

    async def _fetch(self) -> None:
        readers = self._readers
        behind = [reader for reader in readers if reader._grown.is_set() and not reader._items]
        for outcome in await asyncio.gather(*(each._read_on() for each in behind), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        # An event is given out while no shard may have an earlier one that is yet to be read. One is given
        # out in any case, so that a shard with a flow of unwanted events cannot hold up the others.
        while fronts := [(_time_of(each._items[0]), n) for n, each in enumerate(readers) if each._items]:
            if self._items and any(each._grown.is_set() and not each._items for each in readers):
                break
            event = readers[shard := min(fronts)[1]]._items.popleft()
            self._cursors[shard] = event.cursor
            self._items.append(replace(event, cursor="~".join(self._cursors)))
        if any(reader._items or reader._grown.is_set() for reader in readers):
            self._grown.set()


def _time_of(event: _Event) -> int:
    return int(event.cursor.partition("-")[0])

"""Follows capped logs from a cursor: topics, users' events and kept answers."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

from guild.client.connection import Connection
from guild.core.errors import CursorExpired, InvalidValue
from guild.streams.broker import Entry, entry_order
from guild.streams.commands.logs import length, sample, since

T = TypeVar("T")
_Ranked = tuple[tuple[int, int], int, tuple[int, int], bytes, list[bytes]]
"""Where an entry goes in the first log, the rank of its own log, its order there, its id and its fields."""

_ENTRY_ID = re.compile(r"0|[0-9]{1,18}-[0-9]{1,18}")


class LogReader(Generic[T]):
    """An async iterator that never ends. Cancelling a wait for its next item loses nothing.

    It merges its logs by time. Only the first must be complete: a gap in it raises `CursorExpired`.
    A cursor is the last entry id of each log, joined by `_`.
    """

    def __init__(
        self,
        connection: Connection,
        logs: Sequence[str],
        after: str | None,
        *,
        cap: int,
        read: Callable[[list[bytes], str], T | None],
        source: str | None = None,
        gone: Callable[[str], T] | None = None,
        turn_of: Callable[[list[bytes]], bytes | None] | None = None,
    ) -> None:
        """`read` gets an entry's fields and its cursor, and returns None to pass over it.

        With a `source`, the events of a topic's other sources reach `read` without their bodies.
        `gone` gets the new cursor, and makes an item that says that the first log has been removed.
        `turn_of` names the turn that an entry of the first log starts, or that one of a later log is part of.
        """
        self._connection = connection
        self._logs = logs
        self._cap = cap
        self._read = read
        self._source = source
        self._gone = gone
        self._turn_of = turn_of
        self._items: deque[T] = deque()
        self._grown = asyncio.Event()
        self._grown.set()
        self._watching = self._closed = False
        self._resumed = after is not None
        self._from_oldest = after == "0"
        self._cursors = [] if after is None else _parse_cursor(after, len(logs))
        # The starting point is read now. This client's later sends wait for that read, so none is missed.
        self._ends = (
            [] if self._resumed else [sample(connection.broker, log, 1, newest_first=True) for log in logs]
        )
        for end in self._ends:
            connection.write_after(end)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items and not self._closed:
            await self.start()
            await self._grown.wait()
            await self._read_on()
        if self._closed:
            raise StopAsyncIteration
        return self._items.popleft()

    async def start(self) -> str:
        """Fix the starting point without waiting for an item, and return the cursor of all that is read."""
        if not self._cursors:
            ends = [(await asyncio.shield(end))[0] for end in self._ends]
            self._cursors = [end[0][0].decode() if end else "0" for end in ends]
        if not self._watching:
            await self._connection.listener.watch(self._logs, self._grown)
            self._watching = True
        return "_".join(self._cursors)

    async def aclose(self) -> None:
        self._closed = True
        self._grown.set()

    async def _read_on(self) -> None:
        self._connection.listener.start()
        self._grown.clear()
        try:
            await self._fetch()
        except BaseException:
            self._grown.set()
            raise

    async def _fetch(self) -> None:
        cursors = dict(zip(self._logs, self._cursors, strict=True))
        pages = await since(self._connection.broker, cursors, self._source)
        await self._check_for_gap(pages[0][0])
        self._resumed = self._from_oldest = False
        ranked = self._rank([page for page, _ in pages])
        # A full page may be followed by entries that come before the end of the other pages.
        horizon = min((page[-1] for page, (_, full) in zip(ranked, pages, strict=True) if full), default=None)
        if horizon:
            self._grown.set()
        for entry in sorted(entry for page in ranked for entry in page):
            _, rank, _, entry_id, fields = entry
            if horizon and entry > horizon:
                break
            if fields:  # The entry at the cursor has none.
                self._cursors[-rank] = entry_id.decode()
                if (item := self._read(fields, "_".join(self._cursors))) is not None:
                    self._items.append(item)

    def _rank(self, pages: list[list[Entry]]) -> list[list[_Ranked]]:
        """Two logs' ids can be compared only to the millisecond. Within one, the later log goes first.

        So the pieces of an answer come before the answer. They still follow their turn's message.
        """
        ranked: list[list[_Ranked]] = [[] for _ in pages]
        after_start: dict[bytes | None, tuple[int, int]] = {}
        for log, page in enumerate(pages):
            place = (0, 0)
            for entry_id, fields in page:
                ms, sequence = order = entry_order(entry_id)
                turn = self._turn_of(fields) if self._turn_of and fields else None
                if turn and log == 0:
                    after_start[turn] = ms, sequence + 1
                place = max(place, (ms, 0), after_start.get(turn, place)) if log else order
                ranked[log].append((place, -log, order, entry_id, fields))
        return ranked

    async def _check_for_gap(self, page: list[Entry]) -> None:
        cursor, log, broker = self._cursors[0].encode(), self._logs[0], self._connection.broker
        if self._from_oldest or (page[0][0] == cursor if page else cursor == b"0"):
            return
        first, _ = await sample(broker, log, 1)
        if first and entry_order(first[0][0]) <= entry_order(cursor):
            return
        # A log that began, or began again, while this reader followed it has lost nothing unless it is full.
        if (self._resumed and cursor != b"0") or await length(broker, log) >= self._cap:
            raise cursor_expired()
        if self._gone and not first and cursor != b"0":
            self._cursors[0] = "0"
            self._items.append(self._gone("_".join(self._cursors)))


def cursor_expired() -> CursorExpired:
    return CursorExpired(
        "The events after this cursor are no longer all kept. Start again with after=None, "
        'or with after="0" for the oldest that are.'
    )


def _parse_cursor(cursor: str, logs: int) -> list[str]:
    parts = ["0"] * logs if cursor == "0" else str(cursor).split("_")
    if len(parts) != logs or not all(_ENTRY_ID.fullmatch(part) for part in parts):
        raise InvalidValue(f'{str(cursor)[:60]!r} is not a cursor. Use the `cursor` of an event, or "0".')
    return parts

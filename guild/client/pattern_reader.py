"""Follows the logs of all topics that match a pattern, those that begin later included."""

import asyncio
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from guild.client.connection import Connection
from guild.client.log_reader import LogReader, cursor_expired
from guild.core.durations import milliseconds
from guild.core.errors import InvalidValue
from guild.streams.broker import Broker, entry_order
from guild.streams.commands import logs, timers

T = TypeVar("T")

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})@([\w.-]*)")
_LAST = 2**53  # No millisecond has this many entries.


class _Place(NamedTuple):
    """An event's place in the order of all topics' events. As text, it is a cursor."""

    ms: int
    topic: str = ""
    sequence: int = 0

    def __str__(self) -> str:
        return f"{self.ms}-{self.sequence}@{self.topic}"

    def in_log(self, topic: str) -> str:
        """The entry id after which this topic's later events come."""
        if topic == self.topic:
            return f"{self.ms}-{self.sequence}"
        if topic < self.topic:
            return f"{self.ms}-{_LAST}"
        return f"{self.ms - 1}-{_LAST}" if self.ms else "0-0"


class PatternReader(LogReader[T]):
    """It gives out a millisecond's events only once that is over on Redis's clock.

    Nothing can then come before an event that was given out. So one place is a cursor for any number of logs.
    """

    def __init__(
        self,
        connection: Connection,
        pattern: str,
        after: str | None,
        *,
        read: Callable[[str, list[bytes], str], T | None],
        source: str | None,
    ) -> None:
        """`read` gets an entry's topic, its fields and its cursor."""
        super().__init__(
            connection,
            [connection.keys.topic_log(pattern)],
            "0",
            cap=connection.settings.topic_log_length,
            read=lambda fields, cursor: read(cursor.partition("@")[2], fields, cursor),
            source=source,
        )
        self._pattern = pattern
        self._place = None if after is None else _parse_cursor(after)
        self._from_oldest = self._place == _Place(0)
        self._oldest: dict[str, bytes] = {}
        """Where each log began, for a reader that started from the oldest events. No gap lies before that."""
        self._resumed = after is not None and not self._from_oldest
        if after is None:
            self._beginning = asyncio.ensure_future(_next_millisecond(connection.broker))
            connection.write_after(self._beginning)

    async def start(self) -> str:
        if self._place is None:
            self._place = _Place(await asyncio.shield(self._beginning))
        await super().start()
        return str(self._place)

    async def _fetch(self) -> None:
        connection, place = self._connection, self._place
        assert place
        broker, log_of = connection.broker, connection.keys.topic_log
        # The time is read first, so that every topic with an earlier event is listed.
        now_ms = await timers.server_time(broker)
        if self._resumed and place.ms < now_ms - milliseconds(connection.settings.topic_log_ttl):
            raise cursor_expired()  # A whole log may have come and gone since.
        topics = list({topic async for topic in logs.topics(broker) if fnmatchcase(topic, self._pattern)})
        cursors = {log_of(topic): place.in_log(topic) for topic in topics}
        pages = await logs.since(broker, cursors, self._source) if topics else []
        found: list[tuple[_Place, list[bytes]]] = []
        horizon, unanchored = _Place(now_ms), []
        for topic, (page, full) in zip(topics, pages, strict=True):
            for entry_id, fields in page:
                if fields:  # The entry at the cursor has none.
                    ms, sequence = entry_order(entry_id)
                    found.append((_Place(ms, topic, sequence), fields))
            if page and self._from_oldest:
                self._oldest[topic] = page[0][0]
            if page and page[0][1] and page[0][0] != self._oldest.get(topic):
                unanchored.append(self._is_trimmed(log_of(topic), page[0][0]))
            if full:
                horizon = min(horizon, found[-1][0])
                self._grown.set()
        if any(await asyncio.gather(*unanchored)):
            raise cursor_expired()
        if any(each.ms >= now_ms for each, _ in found):
            await asyncio.sleep(0.001)
            self._grown.set()
        self._resumed = self._from_oldest = False
        for each, fields in sorted(found):
            if each > horizon:
                break
            self._place = each
            if (item := self._read(fields, str(each))) is not None:
                self._items.append(item)

    async def _is_trimmed(self, log: str, first_read: bytes) -> bool:
        """Whether a log is full, and has nothing from before the entries that were just read."""
        broker = self._connection.broker
        if await logs.length(broker, log) < self._cap:
            return False
        oldest, _ = await logs.sample(broker, log, 1)
        return bool(oldest) and entry_order(oldest[0][0]) >= entry_order(first_read)


async def _next_millisecond(broker: Broker) -> int:
    """Wait for Redis's next millisecond, which parts the events so far from those to come."""
    first_ms = await timers.server_time(broker) + 1
    while await timers.server_time(broker) < first_ms:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    return first_ms


def _parse_cursor(cursor: str) -> _Place:
    if cursor == "0":
        return _Place(0)
    if not (match := _CURSOR.fullmatch(str(cursor))):
        raise InvalidValue(
            f"{str(cursor)[:60]!r} is not a pattern's cursor. "
            'Use the `cursor` of an event that came by a pattern, or "0".'
        )
    return _Place(int(match[1]), match[3], int(match[2]))

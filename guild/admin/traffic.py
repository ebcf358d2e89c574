"""The handled log: what was handled lately, how fast, and as it happens.

An entry's id is the number of its last row, so a range of ids bounds the rows that a read returns.
"""

import asyncio
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import orjson

from guild.client.connection import Connection
from guild.outbound.clock import moment
from guild.streams.broker import Entry, entry_order
from guild.streams.commands import handled_log
from guild.streams.commands.handled_log import LOG_COLUMNS

FAILURES = ("retried", "failed", "dead")
"""The outcomes of a run that went wrong. A refusal is an answer, so it is not among them."""
OUTCOMES = ("ok", *FAILURES, "refused", "skipped", "expired", "cancelled", "busy", "superseded")

_PAGE_ROWS = 2000
_RATE_WINDOW = timedelta(seconds=60)
_RATE_ROWS = 4000
_POLL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Handled:
    """One attempt at one message. The log holds no payloads."""

    number: int
    """Its place among all that its shard has handled, from 1."""
    agent: str
    """The instance, as `type/key`."""
    type: str
    outcome: str
    at: datetime
    """When the attempt started."""
    ms: int
    attempt: int
    error: str
    message_id: str
    parent_id: str | None
    sender: str | None
    conversation_id: str


@dataclass(frozen=True, slots=True)
class Missed:
    """Rows that left the log before a follower had read them."""

    missed: int


@dataclass(frozen=True, slots=True)
class Filter:
    """A row must match each field that is set, and any one of that field's values."""

    agents: Collection[str] = ()
    """Agents, or instances as `type/key`."""
    types: Collection[str] = ()
    outcomes: Collection[str] = ()
    conversation_id: str | None = None

    def takes(self, row: Handled) -> bool:
        return (
            (not self.agents or row.agent in self.agents or row.agent.partition("/")[0] in self.agents)
            and (not self.types or row.type in self.types)
            and (not self.outcomes or row.outcome in self.outcomes)
            and self.conversation_id in (None, row.conversation_id)
        )


async def recent(
    connection: Connection, most: int, wanted: Filter, end: int | None = None, *, after: int = 0
) -> list[Handled]:
    """The last `most` rows that match, after the number `after` and up to the number `end`, oldest first."""
    end = await handled_log.last_number(connection.broker) if end is None else end
    # Most entries can be passed over without being parsed.
    mark = orjson.dumps(wanted.conversation_id) if wanted.conversation_id else b""
    page_rows = min(most, _PAGE_ROWS) if wanted == Filter() else _PAGE_ROWS
    rows: list[Handled] = []
    while end > after and len(rows) < most:
        start = max(end - page_rows, after)
        page = await handled_log.newest_first(connection.broker, start + 1, end)
        if not page:
            break
        for entry in page:
            if mark in entry[1][1]:
                rows += filter(wanted.takes, reversed(_rows(entry)))
        end = entry_order(page[-1][0])[0] - len(orjson.loads(page[-1][1][1]))
    return rows[:most][::-1]


async def recent_everywhere(
    connection: Connection, most: int, wanted: Filter, ends: Sequence[int] | None = None
) -> list[Handled]:
    """The last `most` rows of all shards that match, up to each one's number in `ends`."""
    shards = connection.shards
    each = [await recent(shard, most, wanted, ends[n] if ends else None) for n, shard in enumerate(shards)]
    return in_time_order(each)[-most:]


def in_time_order(of_shards: Iterable[list[Handled]]) -> list[Handled]:
    return list(heapq.merge(*of_shards, key=lambda row: row.at + timedelta(milliseconds=row.ms)))


async def follow(connection: Connection, wanted: Filter, *, last: int = 0) -> AsyncIterator[Handled | Missed]:
    """The `last` rows that match, and then each new one, for ever."""
    cursors = [await handled_log.last_number(shard.broker) for shard in connection.shards]
    for row in await recent_everywhere(connection, last, wanted, cursors):
        yield row
    while True:
        news = await asyncio.gather(*map(_after, connection.shards, cursors))
        cursors = [cursor for cursor, _, _ in news]
        if missed := sum(missed for _, missed, _ in news):
            yield Missed(missed)
        rows = in_time_order(rows for _, _, rows in news)
        for row in filter(wanted.takes, rows):
            yield row
        if not rows:
            await asyncio.sleep(_POLL_SECONDS)


async def _after(connection: Connection, cursor: int) -> tuple[int, int, list[Handled]]:
    """The next cursor, how many rows have left the log unread, and a page of the rows after this one."""
    end = await handled_log.last_number(connection.broker)
    if end <= cursor:  # The count goes back when Redis has lost data.
        return end, 0, []
    page = await handled_log.oldest_first(connection.broker, cursor + 1, cursor + _PAGE_ROWS)
    page = page or await handled_log.first_from(connection.broker, cursor + 1)
    rows = [row for entry in page for row in _rows(entry) if row.number > cursor]
    return (rows[-1].number, rows[0].number - 1 - cursor, rows) if rows else (end, end - cursor, [])


async def rates(connection: Connection, now: datetime) -> dict[str, float]:
    """Messages finished per second by agent, over the last minute or the last few thousand rows."""
    rows = await recent(connection, _RATE_ROWS, Filter())
    ends = [row.at + timedelta(milliseconds=row.ms) for row in rows]
    start = now - _RATE_WINDOW
    if rows and rows[0].number > 1:
        start = max(start, min(ends))
    finished = Counter(
        row.agent.partition("/")[0]
        for row, end in zip(rows, ends, strict=True)
        if end >= start and row.outcome != "retried"
    )
    window = max((now - start).total_seconds(), 0.05)
    return {agent: count / window for agent, count in finished.items()}


def _rows(entry: Entry) -> list[Handled]:
    stored = orjson.loads(entry[1][1])
    first = entry_order(entry[0])[0] - len(stored) + 1
    # Not strict: a newer release may have added columns.
    named = (dict(zip(LOG_COLUMNS, values, strict=False)) for values in stored)
    return [
        Handled(
            number=number,
            agent=f"{row['agent']}/{row['key']}",
            type=row["type"],
            outcome=row["outcome"],
            at=moment(row["at"]),
            ms=row["ms"],
            attempt=row["attempt"],
            error=row["error"],
            message_id=row["id"],
            parent_id=row["parent"],
            sender=row.get("sender"),
            conversation_id=row["conversation"],
        )
        for number, row in enumerate(named, first)
    ]

"""Reads that work on any stream: a topic's log, a user's events, an inbox or the dead letters.

One entry may hold megabytes, so each round trip ends with the entry that passes `PAGE_BYTES`. Unless `whole`
is set, an entry's `body` and `journal` come empty.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

from guild.core.settings import MIB
from guild.streams.broker import Broker, Entry

PAGE_BYTES = MIB
_PAGE_ENTRIES = 200

Page = tuple[list[Entry], int]
"""Some entries, and whether more may follow them."""


async def length(broker: Broker, stream: str) -> int:
    return int(await broker.call("XLEN", stream))


def sample(
    broker: Broker, stream: str, most: int, *, newest_first: bool = False, most_bytes: int = PAGE_BYTES
) -> asyncio.Future[Page]:
    """Up to `most` entries from one end. The read is queued at once, so that later writes can wait for it."""
    span = ("XREVRANGE", "+", "-") if newest_first else ("XRANGE", "-", "+")
    return broker.call(*broker.script("range", [stream], (most, most_bytes, 0, *span)))


async def back_from(broker: Broker, stream: str, before: bytes | None, after: bytes) -> Page:
    """A page of the entries between two ids, newest first."""
    args = (_PAGE_ENTRIES, PAGE_BYTES, 0, "XREVRANGE", b"(" + before if before else b"+", b"(" + after)
    entries, more = await broker.call(*broker.script("range", [stream], args))
    return entries, more


async def pages(
    broker: Broker,
    stream: str,
    *,
    whole: bool,
    most: int | None = None,
    after: bytes | None = None,
    until: bytes = b"+",
) -> AsyncIterator[list[Entry]]:
    """A stream from its start or `after` an entry, to its end or to the entry `until`, or `most` entries."""
    start, more, read = b"(" + after if after else b"-", 1, 0
    while more and read != most:
        count = _PAGE_ENTRIES if most is None else min(most - read, _PAGE_ENTRIES)
        args = (count, PAGE_BYTES, int(whole), "XRANGE", start, until)
        entries, more = await broker.call(*broker.script("range", [stream], args))
        if not entries:
            return
        start, read = b"(" + entries[-1][0], read + len(entries)
        yield entries


async def find(
    broker: Broker, stream: str, entry_ids: Sequence[bytes | str], *, whole: bool
) -> AsyncIterator[list[Entry]]:
    """The entries with these ids, in that order and a page at a time. Those that are gone are left out."""
    done = 0
    while some := entry_ids[done : done + _PAGE_ENTRIES]:
        entries, count = await broker.call(*broker.script("find", [stream], (PAGE_BYTES, int(whole), *some)))
        done += count
        if entries:
            yield entries


async def since(broker: Broker, cursors: Mapping[str, str], source: str | None) -> list[Page]:
    """A page of each log after its cursor. It starts with the cursor's own id, if that entry is still kept.

    With a `source`, only that source's events come whole.
    """
    args = (_PAGE_ENTRIES, PAGE_BYTES, source or "", *cursors.values())
    return list(await broker.call(*broker.script("since", list(cursors), args)))


async def topics(broker: Broker) -> AsyncIterator[str]:
    """The topics that have a log. One can come twice."""
    async for topic, _ in broker.scan(broker.keys.topics, "ZSCAN"):
        yield topic.decode()

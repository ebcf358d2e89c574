"""Reads that work on any stream: a topic's log, a user's events, an inbox or the dead letters."""

import asyncio

from guild.core.settings import MIB
from guild.streams.broker import Broker, Entry


async def length(broker: Broker, stream: str) -> int:
    return int(await broker.call("XLEN", stream))


async def oldest(broker: Broker, stream: str, most: int) -> list[Entry]:
    return list(await broker.call("XRANGE", stream, "-", "+", "COUNT", most))


def newest(broker: Broker, stream: str, most: int) -> asyncio.Future[list[Entry]]:
    """The last entries, newest first. The read is queued at once, so that later writes can wait for it."""
    return broker.call("XREVRANGE", stream, "+", "-", "COUNT", most)


async def find(broker: Broker, stream: str, entry_id: bytes | str) -> Entry | None:
    found: list[Entry] = await broker.call("XRANGE", stream, entry_id, entry_id)
    return found[0] if found else None


async def sample(
    broker: Broker, stream: str, most: int, *, newest_first: bool = False, most_bytes: int = MIB
) -> list[Entry]:
    """Up to `most` entries from one end. Pages start small, since one entry may hold megabytes."""
    command, start, end = ("XREVRANGE", b"+", b"-") if newest_first else ("XRANGE", b"-", b"+")
    entries: list[Entry] = []
    size, count = 1, 1
    while count > 0:
        page = await broker.call(command, stream, start, end, "COUNT", count)
        entries += page
        if len(page) < count:
            break
        size += sum(len(field) for _, fields in page for field in fields)
        start = b"(" + page[-1][0]
        count = min(most - len(entries), 8 * len(entries), (most_bytes - size) * len(entries) // size)
    return entries


async def topics(broker: Broker) -> list[str]:
    """The topics that have a log."""
    return [topic.decode() for topic in await broker.call("ZRANGE", broker.keys.topics, 0, -1)]

"""Reads of bounded cost from keys of any size, so that looking at a guild in trouble adds none."""

from datetime import datetime

from guild.core.settings import MIB
from guild.outbound.clock import moment
from guild.streams.broker import Broker, Entry


async def sample_stream(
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


async def sample_hash(broker: Broker, key: str, most: int) -> dict[bytes, bytes]:
    """Up to `most` fields, whichever Redis comes to first."""
    found: dict[bytes, bytes] = {}
    async for field, value in broker.scan(key):
        found[field] = value
        if len(found) == most:
            break
    return found


async def guild_time(broker: Broker) -> tuple[datetime, int]:
    """The guild's time, and how many milliseconds a test has advanced it beyond Redis's own."""
    seconds, microseconds = await broker.call("TIME")
    skew_ms = int(await broker.call("HGET", broker.keys.meta, "skew") or 0)
    return moment(int(seconds) * 1000 + int(microseconds) // 1000 + skew_ms), skew_ms

"""The guild's clock, its timers, and a conversation's delayed sends and cancellation."""

import asyncio
from collections.abc import AsyncIterator

from guild.streams.broker import Broker
from guild.streams.commands.logs import PAGE_BYTES


async def server_time(broker: Broker) -> int:
    """Redis's own time in milliseconds, from which it makes entry ids."""
    seconds, microseconds = await broker.call("TIME")
    return int(seconds) * 1000 + int(microseconds) // 1000


async def guild_time(broker: Broker) -> tuple[int, int]:
    """The guild's time, and how far a test has advanced it beyond Redis's own, both in milliseconds."""
    now_ms = await server_time(broker)
    skew_ms = int(await broker.call("HGET", broker.keys.meta, "skew") or 0)
    return now_ms + skew_ms, skew_ms


async def find(broker: Broker, timer_id: bytes) -> tuple[float, bytes] | None:
    """When a timer is due and what it does, or None if it has fired or was removed."""
    due, data = await asyncio.gather(
        broker.call("ZSCORE", broker.keys.timers, timer_id),
        broker.call("HGET", broker.keys.timer_data, timer_id),
    )
    return (float(due), data) if due and data else None


async def pages(broker: Broker) -> AsyncIterator[dict[bytes, bytes]]:
    """What every timer does, by its id, a page at a time. A timer can come twice.

    A delayed send holds its message, so only the ids are scanned, and the data is read up to a size.
    """
    keys, cursor = broker.keys, None
    while cursor is None or int(cursor):
        cursor, scored = await broker.call("ZSCAN", keys.timers, cursor or 0, "COUNT", 500)
        ids = scored[::2]
        while ids:
            values = await broker.call(*broker.script("values", [keys.timer_data], (PAGE_BYTES, *ids)))
            yield {timer_id: data for timer_id, data in zip(ids, values, strict=False) if data}
            ids = ids[len(values) :]


async def schedule_fields(broker: Broker, *fields: str) -> list[str]:
    """Fields of the `schedule` hash. A missing one is empty."""
    return [(value or b"").decode() for value in await broker.call("HMGET", broker.keys.schedule, *fields)]


async def delayed_sends(broker: Broker, conversation_id: str) -> list[bytes]:
    """The ids of the timers that hold a conversation's delayed messages."""
    return list(await broker.call("SMEMBERS", broker.keys.delayed(conversation_id)))


async def is_cancelled(broker: Broker, conversation_id: str) -> bool:
    return await broker.call("ZSCORE", broker.keys.cancelled, conversation_id) is not None

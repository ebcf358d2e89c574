"""The guild's clock, its timers, and a conversation's delayed sends and cancellation."""

import asyncio

from guild.streams.broker import Broker


async def guild_time(broker: Broker) -> tuple[int, int]:
    """The guild's time, and how far a test has advanced it beyond Redis's own, both in milliseconds."""
    seconds, microseconds = await broker.call("TIME")
    skew_ms = int(await broker.call("HGET", broker.keys.meta, "skew") or 0)
    return int(seconds) * 1000 + int(microseconds) // 1000 + skew_ms, skew_ms


async def find(broker: Broker, timer_id: bytes) -> tuple[float, bytes] | None:
    """When a timer is due and what it does, or None if it has fired or was removed."""
    due, data = await asyncio.gather(
        broker.call("ZSCORE", broker.keys.timers, timer_id),
        broker.call("HGET", broker.keys.timer_data, timer_id),
    )
    return (float(due), data) if due and data else None


async def delayed_sends(broker: Broker, conversation_id: str) -> list[bytes]:
    """The ids of the timers that hold a conversation's delayed messages."""
    return list(await broker.call("SMEMBERS", broker.keys.delayed(conversation_id)))


async def is_cancelled(broker: Broker, conversation_id: str) -> bool:
    return await broker.call("ZSCORE", broker.keys.cancelled, conversation_id) is not None

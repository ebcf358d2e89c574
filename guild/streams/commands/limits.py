"""Takes and releases the permits of a limit. `lua/limit.lua` has the rules."""

import asyncio
from typing import Literal, NamedTuple

from guild.streams.broker import Broker

PAUSED = -1


class Bounds(NamedTuple):
    """0 stands for no bound."""

    concurrency: int
    rate_count: int
    rate_period_ms: int


def change_permit(
    broker: Broker, action: Literal["take", "release"], limit: str, bounds: Bounds, permit: str, since_ms: int
) -> asyncio.Future[int]:
    """The result is 1 if the permit is now held, and 0 if `take` has put it in line.

    It is `PAUSED` while a backup holds writes back. Nothing has changed then.
    """
    k = broker.keys
    keys = (
        k.meta,
        k.heartbeats,
        k.workers,
        k.signals,
        k.timers,
        k.timer_data,
        k.permits(limit),
        k.line(limit),
    )
    return broker.call(*broker.script("limit", keys, (action, limit, permit, since_ms, *bounds)))


async def count_permits(broker: Broker, limit: str, now_ms: int) -> tuple[int, int]:
    """How many permits are held, and how many count against the rate."""
    permits = broker.keys.permits(limit)
    held, counted = await asyncio.gather(
        broker.call("ZCOUNT", permits, "+inf", "+inf"), broker.call("ZCOUNT", permits, f"({now_ms}", "+inf")
    )
    return int(held), int(counted)

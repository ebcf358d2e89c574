"""How many unfinished messages an agent has."""

import asyncio

from guild.streams.broker import Broker


async def backlog(broker: Broker, agent: str, partitions: int) -> int:
    """Those in its inboxes, and those that are delayed. `lua/send.lua` counts in the same way."""
    keys = broker.keys
    delayed, timers, *lengths = await asyncio.gather(
        broker.call("HGET", keys.meta, f"delayed:{agent}"),
        broker.call("ZCARD", keys.timers),
        *(broker.call("XLEN", keys.inbox(agent, number)) for number in range(partitions)),
    )
    return int(min(int(delayed or 0), timers) + sum(lengths))

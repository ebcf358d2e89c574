"""Counts the work that a guild has left, and waits until there is none."""

import asyncio
from time import monotonic
from typing import NamedTuple

from guild.client.connection import Connection
from guild.core.errors import AskTimeout
from guild.streams.commands import outboxes


class WorkLeft(NamedTuple):
    messages: int
    """Those that are queued or running, with the timers that are due and the outboxes that hold anything."""
    busy: frozenset[str]
    inbox_lengths: list[int]
    crossed: int
    """How many entries the outboxes have ever had."""


async def work_left(connection: Connection) -> WorkLeft:
    """Shards are read one by one, so work that moves between them is seen only by a change of `crossed`."""
    each = await asyncio.gather(*map(_in_shard, connection.shards))
    return WorkLeft(
        sum(shard.messages for shard in each),
        frozenset().union(*(shard.busy for shard in each)),
        [length for shard in each for length in shard.inbox_lengths],
        sum(shard.crossed for shard in each),
    )


async def _in_shard(shard: Connection) -> WorkLeft:
    catalog, broker = shard.catalog, shard.broker
    while True:
        inboxes = [(agent.id, number) for agent in catalog.directory for number in range(agent.partitions)]
        if left := await broker.work_left(catalog.version, [shard.keys.inbox(*each) for each in inboxes]):
            break
        await catalog.refresh()
    busy = {agent for (agent, _), length in zip(inboxes, left[1], strict=True) if length}
    held, crossed = await outboxes.sizes(broker) if len(shard.shards) > 1 else ({}, 0)
    busy |= {f"the outbox for shard {target}" for target in held}
    return WorkLeft(left[0] + len(held), frozenset(busy), left[1], crossed)


async def wait_idle(connection: Connection, timeout: float) -> None:
    deadline, pause, crossed = monotonic() + timeout, 0.002, 0
    while True:
        left = await work_left(connection)
        if not left.messages:
            if left.crossed == crossed:
                return
            crossed = left.crossed
        elif monotonic() > deadline:
            raise AskTimeout(
                f"The guild is still busy after {timeout:g} s, at "
                f"{', '.join(sorted(left.busy)) or 'its timers'}. `guild status` says what is stuck."
            )
        else:
            await asyncio.sleep(pause := min(pause * 1.5, 0.05))

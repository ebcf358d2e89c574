"""How much of each limit is in use."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from guild.admin.unfinished import Unfinished
from guild.core.workflows.limits import Limit
from guild.streams.broker import Broker
from guild.streams.commands import limits


@dataclass(frozen=True, slots=True)
class LimitStatus:
    """Steps that name a key have the limit to themselves, so only `waiting` counts them."""

    name: str
    rate: str | None
    concurrency: int | None
    running: int
    """Steps that hold a permit now."""
    used: int
    """Steps that count against the rate: those that run, and those that ended within the period."""
    waiting: int
    """Handlers that wait for their turn."""


async def read_limits(
    broker: Broker, declared: Mapping[str, Limit], waiting: Iterable[Unfinished], now_ms: int
) -> list[LimitStatus]:
    in_line = Counter(name for handler in waiting for name in handler.limits)

    async def read(name: str) -> LimitStatus:
        running, used = await limits.count_permits(broker, f"{name}:", now_ms)
        bounds = declared[name]
        return LimitStatus(name, bounds.rate, bounds.concurrency, running, used, in_line[name])

    return await asyncio.gather(*map(read, sorted(declared)))

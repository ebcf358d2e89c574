"""A shard's outboxes, which hold what its commits have left for each of the other shards."""

from collections.abc import Sequence
from typing import NamedTuple

from guild.core.errors import Overloaded
from guild.streams.broker import Broker, as_dict, entry_order
from guild.streams.commands import logs, timers
from guild.streams.link import Link
from guild.streams.writer import replicated

NO_MARK = "0-0"
"""The mark of a target that has applied nothing yet. Any other is the id of the last entry applied."""


class Sizes(NamedTuple):
    by_target: dict[int, int]
    """The bytes in each outbox that holds anything."""
    added: int
    """How many entries there have ever been."""


class Page(NamedTuple):
    entries: list[tuple[int, bytes]]
    """For how many milliseconds each has waited, and its operations."""
    mark: str
    """The target's mark once it has applied them."""
    more: bool


async def sizes(broker: Broker) -> Sizes:
    stored = as_dict(await broker.call("HGETALL", broker.keys.outboxes))
    by_target = {int(field): int(size) for field, size in stored.items() if field.isdigit()}
    return Sizes(by_target, int(stored.get(b"added", 0)))


async def age_ms(broker: Broker, target: int) -> int:
    """For how long the oldest entry has waited."""
    oldest, _ = await logs.sample(broker, broker.keys.outbox(target), 1)
    return max(await timers.server_time(broker) - entry_order(oldest[0][0])[0], 0) if oldest else 0


async def collect(broker: Broker, link: Link, marks: Sequence[tuple[int, str]], replicas: int) -> list[Page]:
    """For each target, remove the entries up to its mark, and read on. The replicas have all that is read."""
    keys = [broker.keys.outboxes, *(broker.keys.outbox(target) for target, _ in marks)]
    script = broker.script("collect", keys, [logs.PAGE_BYTES, *(part for each in marks for part in each)])
    now_ms, *pages = await replicated(link, script, replicas)
    return [
        Page(
            [(max(now_ms - entry_order(entry_id)[0], 0), fields[1]) for entry_id, fields in entries],
            entries[-1][0].decode() if entries else mark,
            bool(more),
        )
        for (entries, more), (_, mark) in zip(pages, marks, strict=True)
    ]


async def is_full(broker: Broker) -> bool:
    """Whether the shard's server is at its `maxmemory`."""
    try:
        await broker.call(*broker.script("room", ()))
    except Overloaded:
        return True
    return False

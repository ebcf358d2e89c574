"""An agent's instances a page at a time, and one instance with its state."""

from dataclasses import dataclass
from typing import Any

from guild.admin.paging import MOST_STEPS, Page, numbers_in
from guild.admin.unfinished import Unfinished, read_wait
from guild.core.codec import codec_for
from guild.core.directory import AgentInfo
from guild.core.errors import NotFound
from guild.core.ids import partition_of
from guild.streams.broker import Broker
from guild.streams.commands import instances

_STEP_WITH_PREFIX = 250


@dataclass(frozen=True, slots=True)
class Instance:
    id: str
    state: Any
    """As JSON data, or None if it has none."""
    maps: dict[str, int]
    """How many items each of its `StateMap`s holds."""
    waiting: Unfinished | None
    """Its handler, if that waits or is parked."""


async def instances_page(
    broker: Broker, agent: AgentInfo, prefix: str, cursor: str | None, most: int
) -> Page[str]:
    """About `most` of the instances that have state, as `type/key`. Only each page is in order."""
    partition, position = numbers_in(cursor or "0-0", 2)
    keys: set[str] = set()
    for _ in range(MOST_STEPS):
        if partition >= agent.partitions or len(keys) >= most:
            break
        step = _STEP_WITH_PREFIX if prefix else most - len(keys)
        position, found = await instances.state_keys_page(broker, agent.id, partition, prefix, position, step)
        keys.update(found)
        partition += not position
    following = f"{partition}-{position}" if partition < agent.partitions else None
    return Page([f"{agent.id}/{key}" for key in sorted(keys)], following)


async def read_instance(broker: Broker, agent: AgentInfo, key: str) -> Instance:
    address = f"{agent.id}/{key}"
    stored = await instances.state(broker, agent.id, partition_of(key, agent.partitions), key)
    maps = {name: await instances.count_items(broker, agent.id, key, name) for name in agent.maps}
    journal_id = await instances.journal_at(broker, address)
    (record,) = await instances.waits(broker, [journal_id or ""])
    if not (stored or record or any(maps.values())):
        raise NotFound(f"{address} has no state, and no handler of it waits.")
    state = codec_for(Any).load(stored) if stored else None
    return Instance(address, state, maps, read_wait(journal_id, record) if journal_id and record else None)

"""What is stored for instances and their handlers: state, progress records, journals and waits."""

from collections.abc import AsyncIterator, Iterable, Sequence

from guild.streams.broker import Broker, as_dict
from guild.streams.commands.logs import PAGE_BYTES


async def state(broker: Broker, agent: str, partition: int, key: str) -> bytes | None:
    stored: bytes | None = await broker.call("HGET", broker.keys.state(agent, partition), key)
    return stored


async def keys_with_state(broker: Broker, agent: str, partition: int, prefix: str) -> AsyncIterator[str]:
    """The keys of a partition's instances, each once, read a page at a time."""
    cursor, seen = None, set[str]()
    while cursor != 0:
        cursor, page = await state_keys_page(broker, agent, partition, prefix, cursor or 0, 250)
        for key in page:
            if key not in seen:
                seen.add(key)
                yield key


async def state_keys_page(
    broker: Broker, agent: str, partition: int, prefix: str, cursor: int, step: int
) -> tuple[int, list[str]]:
    """The next cursor, which is 0 at the end, and the keys that match among about `step` instances."""
    states = broker.keys.state(agent, partition)
    following, page = await broker.call(*broker.script("fields", [states], (cursor, step, prefix)))
    return int(following), [key.decode() for key in page]


async def count_items(broker: Broker, agent: str, key: str, name: str) -> int:
    return int(await broker.call("HLEN", broker.keys.state_map(agent, key, name)))


async def progress(
    broker: Broker, agent: str, partition: int, entry_ids: Iterable[bytes]
) -> list[bytes | None]:
    """The progress record of each of these inbox entries, of which there must be at least one."""
    return list(await broker.call("HMGET", broker.keys.progress(agent, partition), *entry_ids))


async def sample_progress(broker: Broker, agent: str, partition: int, most: int) -> dict[bytes, bytes]:
    """Up to `most` of a partition's progress records, by entry id."""
    return await _sample(broker, broker.keys.progress(agent, partition), most)


async def journal(broker: Broker, journal_id: str) -> dict[bytes, bytes]:
    return as_dict(await broker.call("HGETALL", broker.keys.journal(journal_id)))


async def journal_values(broker: Broker, journal_id: str, fields: Sequence[str]) -> AsyncIterator[bytes]:
    """The value of each of these fields, read a page at a time. A missing one is empty."""
    key, done = broker.keys.journal(journal_id), 0
    while some := fields[done : done + 1000]:
        values = await broker.call(*broker.script("values", [key], (PAGE_BYTES, *some)))
        done += len(values)
        for value in values:
            yield value


async def waits(broker: Broker, journal_ids: Iterable[str]) -> list[bytes | None]:
    """What the handler of each journal waits for, or None for one that is not waiting."""
    return list(await broker.call("HMGET", broker.keys.waiting, *journal_ids))


async def journal_at(broker: Broker, address: str) -> str | None:
    """The journal of the handler at this instance, if it has one that has waited."""
    journal_id = await broker.call("HGET", broker.keys.waiting_at, address)
    return journal_id.decode() if journal_id else None


async def wait_at(broker: Broker, address: str) -> bytes | None:
    """What the handler at this instance waits for, if it has one that does."""
    journal_id = await journal_at(broker, address)
    return (await waits(broker, [journal_id]))[0] if journal_id else None


async def waits_page(broker: Broker, cursor: int, step: int) -> tuple[int, dict[bytes, bytes]]:
    """The next cursor, which is 0 at the end, and what about `step` handlers wait for, by journal id."""
    following, page = await broker.call("HSCAN", broker.keys.waiting, cursor, "COUNT", step)
    return int(following), as_dict(page)


async def sample_waits(broker: Broker, most: int) -> dict[bytes, bytes]:
    """What up to `most` handlers wait for, by journal id."""
    return await _sample(broker, broker.keys.waiting, most)


async def count_waiting(broker: Broker) -> int:
    return int(await broker.call("HLEN", broker.keys.waiting))


async def _sample(broker: Broker, key: str, most: int) -> dict[bytes, bytes]:
    """Up to `most` fields of a hash, so that looking at a guild in trouble does not add to its load."""
    found: dict[bytes, bytes] = {}
    async for field, value in broker.scan(key, count=min(most, 1000)):
        found[field] = value
        if len(found) == most:
            break
    return found

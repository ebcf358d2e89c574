"""What is stored for instances and their handlers: state, progress records, journals and waits."""

from collections.abc import AsyncIterator, Iterable

from guild.streams.broker import Broker, as_dict


async def state(broker: Broker, agent: str, partition: int, key: str) -> bytes | None:
    stored: bytes | None = await broker.call("HGET", broker.keys.state(agent, partition), key)
    return stored


async def keys_with_state(broker: Broker, agent: str, partition: int, prefix: str) -> AsyncIterator[str]:
    """The keys of a partition's instances, each once, read a page at a time."""
    states, cursor, seen = broker.keys.state(agent, partition), None, set[bytes]()
    while cursor is None or int(cursor):
        cursor, page = await broker.call(*broker.script("fields", [states], (cursor or 0, 250, prefix)))
        for key in page:
            if key not in seen:
                seen.add(key)
                yield key.decode()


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


async def waits(broker: Broker, journal_ids: Iterable[str]) -> list[bytes | None]:
    """What the handler of each journal waits for, or None for one that is not waiting."""
    return list(await broker.call("HMGET", broker.keys.waiting, *journal_ids))


async def wait_at(broker: Broker, address: str) -> bytes | None:
    """What the handler at this instance waits for, if it has one that does."""
    journal_id = await broker.call("HGET", broker.keys.waiting_at, address)
    return (await waits(broker, [journal_id.decode()]))[0] if journal_id else None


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

"""What is stored for one user besides state and logs: threads, open questions and kept answers."""

import asyncio
from collections.abc import AsyncIterator

from guild.streams.broker import Broker, as_dict


async def questions(broker: Broker, user: str) -> list[bytes]:
    by_id = {each: stored async for each, stored in broker.scan(broker.keys.questions(user), count=100)}
    return list(by_id.values())


async def question(broker: Broker, user: str, question_id: str) -> bytes | None:
    stored: bytes | None = await broker.call("HGET", broker.keys.questions(user), question_id)
    return stored


async def transcript(broker: Broker, user: str, thread_key: str) -> tuple[dict[bytes, bytes], list[str]]:
    """A transcript's fields, and the last entry ids of the user's events and pieces at the same moment."""
    keys = [broker.keys.transcript(thread_key), broker.keys.events(user), broker.keys.pieces(user)]
    fields, ends = await broker.call(*broker.script("transcript", keys, ()))
    return as_dict(fields), [end.decode() for end in ends]


async def threads(broker: Broker, user: str) -> list[tuple[str, str, int]]:
    """The id, the title and the time of the last use (µs) of each thread."""
    reads = [broker.call("HGETALL", key) for key in (broker.keys.threads(user), broker.keys.titles(user))]
    times, titles = map(as_dict, await asyncio.gather(*reads))
    return [(each.decode(), titles.get(each, b"").decode(), int(used)) for each, used in times.items()]


async def kept_answer_keys(broker: Broker, user: str) -> AsyncIterator[str]:
    """The keys that hold the answers to this user's asks that had an idempotency key."""
    async for key, _ in broker.scan(broker.keys.kept_for(user), "ZSCAN"):
        yield key.decode()

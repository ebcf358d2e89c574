"""What is stored for one user besides state and logs: open questions and kept answers."""

from collections.abc import AsyncIterator

from guild.streams.broker import Broker


async def questions(broker: Broker, user: str) -> list[bytes]:
    by_id = {each: stored async for each, stored in broker.scan(broker.keys.questions(user), count=100)}
    return list(by_id.values())


async def question(broker: Broker, user: str, question_id: str) -> bytes | None:
    stored: bytes | None = await broker.call("HGET", broker.keys.questions(user), question_id)
    return stored


async def kept_answer_keys(broker: Broker, user: str) -> AsyncIterator[str]:
    """The keys that hold the answers to this user's asks that had an idempotency key."""
    async for key, _ in broker.scan(broker.keys.kept_for(user), "ZSCAN"):
        yield key.decode()

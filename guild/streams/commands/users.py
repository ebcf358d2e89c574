"""What is stored for one user besides state and logs: open questions and kept answers."""

from guild.streams.broker import Broker


async def questions(broker: Broker, user: str) -> list[bytes]:
    return list(await broker.call("HVALS", broker.keys.questions(user)))


async def question(broker: Broker, user: str, question_id: str) -> bytes | None:
    stored: bytes | None = await broker.call("HGET", broker.keys.questions(user), question_id)
    return stored


async def kept_answer_keys(broker: Broker, user: str) -> list[str]:
    """The keys that hold the answers to this user's asks that had an idempotency key."""
    return [key.decode() for key in await broker.call("ZRANGE", broker.keys.kept_for(user), 0, -1)]

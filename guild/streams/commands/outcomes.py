"""Clean-up of the stream in which a client receives the outcomes of its asks."""

from guild.streams.broker import Broker


def trim(broker: Broker, client: str, last_read: bytes) -> None:
    """Remove the entries up to and including `last_read`. Nothing waits for it, since the stream expires."""
    time, _, sequence = last_read.partition(b"-")
    broker.call("XTRIM", broker.keys.outcomes(client), "MINID", b"%s-%d" % (time, int(sequence) + 1))


async def delete(broker: Broker, client: str) -> None:
    await broker.call("DEL", broker.keys.outcomes(client))

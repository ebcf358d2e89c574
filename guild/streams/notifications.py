"""Reads a bell: a capped stream of the names of things that have changed."""

from collections.abc import Callable

from guild.streams.broker import Broker, Entry
from guild.streams.follower import Feed, Follower


async def follow_notifications(
    broker: Broker,
    follower: Follower,
    stream: str,
    *,
    rung: Callable[[str], None],
    missed: Callable[[], None],
) -> Feed:
    """Report each name that is rung from now on, or call `missed` when some have been trimmed away."""
    cursor, fields = await broker.last_entry(stream) or (b"0", [b"", b"0"])
    last = int(fields[1])

    def hear(entries: list[Entry]) -> None:
        nonlocal last
        for _, (_, number, _, names) in entries:
            expected, last = last + 1, int(number)
            if last != expected:
                missed()
            for name in names.decode().split(" "):
                rung(name)

    return follower.follow(stream, cursor, hear)

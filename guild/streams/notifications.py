"""Reads a notification stream, which is a capped stream of the names of things that have changed."""

from collections.abc import Callable

from guild.streams.broker import Broker, Entry
from guild.streams.follower import Feed, Follower


async def follow_notifications(
    broker: Broker,
    follower: Follower,
    stream: str,
    *,
    notified: Callable[[str], None],
    missed: Callable[[], None],
) -> Feed:
    """Call `notified` with each name notified from now on, and `missed` if some were trimmed unread."""
    cursor, fields = await broker.last_entry(stream) or (b"0", [b"", b"0"])
    last = int(fields[1])

    def receive(entries: list[Entry]) -> None:
        nonlocal last
        for _, (_, number, _, names) in entries:
            expected, last = last + 1, int(number)
            if last != expected:
                missed()
            for name in names.decode().split(" "):
                notified(name)

    feed = follower.follow(stream, cursor, receive)
    feed.urgent = True
    return feed

"""Reads that go through a long stream on the server, a page at a time, and bring back only a result."""

from collections import Counter
from typing import NamedTuple

from guild.streams.broker import Broker, Entry
from guild.streams.commands.logs import PAGE_BYTES

PAGE_ENTRIES = 1000


class Counted(NamedTuple):
    last: bytes
    """The id of the last dead letter counted, or empty if there was none."""
    more: bool
    size: int
    """The bytes that those letters hold."""
    length: int
    """How many the whole stream held at that moment."""
    counts: Counter[tuple[str, str]]
    """By agent and reason."""


async def count_dead(broker: Broker, after: bytes, until: bytes = b"+") -> Counted:
    args = (PAGE_ENTRIES, PAGE_BYTES, b"(" + after, until)
    last, more, size, length, rows = await broker.call(*broker.script("tally", [broker.keys.dead], args))
    counts = Counter({(agent.decode(), reason.decode()): count for agent, reason, count in rows})
    return Counted(last, bool(more), size, length, counts)


async def search(
    broker: Broker,
    stream: str,
    text: str,
    *,
    pages: int,
    start: bytes = b"-",
    end: bytes = b"+",
    newest_first: bool = False,
) -> tuple[list[Entry], bool]:
    """The entries whose head holds a text, without bodies, and whether `pages` were enough to see all."""
    command, start, end = ("XREVRANGE", end, start) if newest_first else ("XRANGE", start, end)
    found: list[Entry] = []
    for _ in range(pages):
        args = (PAGE_ENTRIES, PAGE_BYTES, command, start, end, text)
        entries, last = await broker.call(*broker.script("search", [stream], args))
        found += entries
        if not last:
            return found, True
        start = b"(" + last
    return found, False

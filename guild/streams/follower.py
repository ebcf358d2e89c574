"""Follows any number of streams with plain XREAD, on at most two connections.

Redis spends time on every stream that a blocking read names, each time it is called. So when there are
many, a second reader takes the quiet ones, and the read of the busy ones stays short. A stream belongs to
exactly one reader, and moves to the other only while its reader is between reads.

XREAD cannot be bounded in bytes. So it is used only to wait for a few new entries. A reader that may be
behind, as after a start or a pause, catches up with `lua/reads/read.lua`, which is bounded.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from guild.core.settings import MIB
from guild.streams.broker import Broker, Entry
from guild.streams.link import Link

_BLOCK = 2.0
_MOST_BUSY_STREAMS = 24  # Up to this many streams all stay with the busy reader.
_QUIET_AFTER = 1.0
_WAITING_COUNT, _CATCH_UP_COUNT = 32, 512
_READ_BYTES = 8 * MIB

_Streams = list[tuple[bytes, list[Entry]]]


@dataclass(eq=False, slots=True)
class Feed:
    """One stream that is being followed, with its cursor and the function that receives its entries."""

    stream: bytes
    cursor: bytes
    sink: Callable[[list[Entry]], None]
    paused: bool = False
    heard_at: float = 0.0


@dataclass(eq=False, slots=True)
class _Reader:
    """One connection's loop of blocking reads. An entry in its wakeup stream ends a read early."""

    link: Link
    wakeup_stream: str
    wakeup_cursor: bytes = b"0"
    feeds: dict[bytes, Feed] = field(default_factory=dict)
    reading: dict[bytes, Feed] | None = None
    """The feeds of the read in flight. It is None between reads, and once a wakeup has been sent."""
    behind: bool = True
    count: int = _WAITING_COUNT
    wanted: asyncio.Event = field(default_factory=asyncio.Event)


class Follower:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._busy, self._quiet = (
            _Reader(broker.link(patience=None), broker.keys.wakeup(secrets.token_hex(8))) for _ in range(2)
        )
        self._sorted_at = 0.0

    def follow(self, stream: str, cursor: bytes, sink: Callable[[list[Entry]], None]) -> Feed:
        """Hand every entry after `cursor` to `sink`, in order."""
        feed = Feed(stream.encode(), cursor, sink)
        self._assign(feed, self._busy)
        return feed

    def drop(self, feed: Feed) -> None:
        for reader in (self._busy, self._quiet):
            reader.feeds.pop(feed.stream, None)

    def resume(self, feed: Feed) -> None:
        """Undo `feed.paused = True`."""
        feed.paused = False
        self._include_in_read(feed, self._busy if feed.stream in self._busy.feeds else self._quiet)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as readers:
                readers.create_task(self._run(self._quiet), name="guild-quiet-streams")
                await self._run(self._busy)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _assign(self, feed: Feed, reader: _Reader) -> None:
        self.drop(feed)
        reader.feeds[feed.stream] = feed
        self._include_in_read(feed, reader)

    def _include_in_read(self, feed: Feed, reader: _Reader) -> None:
        reader.wanted.set()
        reader.behind = True
        if reader.reading is not None and reader.reading.get(feed.stream) is not feed:
            reader.reading = None
            # If this fails, the read still ends within `_BLOCK`.
            self._broker.wake_reader(reader.wakeup_stream)

    async def _run(self, reader: _Reader) -> None:
        while True:
            if reader is self._busy:
                self._move_quiet_feeds()
            asked = {stream: feed for stream, feed in reader.feeds.items() if not feed.paused}
            if not asked:
                reader.wanted.clear()
                await reader.wanted.wait()
                continue
            now_behind, reader.behind = reader.behind, False
            streams = await (self._catch_up if now_behind else self._wait_for_entries)(reader, asked)
            now = monotonic()
            for stream, entries in streams:
                if (feed := asked[stream]) is reader.feeds.get(stream) and entries:
                    feed.cursor, feed.heard_at = entries[-1][0], now
                    if reader is self._quiet:
                        self._assign(feed, self._busy)
                    else:  # It goes last, so that a read that stops at its size begins elsewhere next time.
                        reader.feeds[stream] = reader.feeds.pop(stream)
                    feed.sink(entries)

    async def _catch_up(self, reader: _Reader, asked: dict[bytes, Feed]) -> _Streams:
        cursors = [feed.cursor for feed in asked.values()]
        script = self._broker.script(
            "read", list(map(bytes.decode, asked)), (_CATCH_UP_COUNT, _READ_BYTES, *cursors)
        )
        streams, more = await reader.link.call(*script)
        reader.behind |= bool(more)
        reader.count = _count_for(streams) or reader.count
        return list(streams)

    async def _wait_for_entries(self, reader: _Reader, asked: dict[bytes, Feed]) -> _Streams:
        wakeup, cursors = reader.wakeup_stream.encode(), [feed.cursor for feed in asked.values()]
        options = ("COUNT", reader.count, "BLOCK", int(_BLOCK * 1000))
        reader.reading = asked
        reply = await reader.link.call(
            "XREAD", *options, "STREAMS", wakeup, *asked, reader.wakeup_cursor, *cursors, block=_BLOCK
        )
        reader.reading, streams = None, []
        for stream, entries in reply or ():
            if stream == wakeup:
                reader.wakeup_cursor = entries[-1][0]
            else:
                streams.append((stream, entries))
                reader.behind |= len(entries) == reader.count
        reader.count = _count_for(streams) or reader.count
        return streams

    def _move_quiet_feeds(self) -> None:
        if len(self._busy.feeds) > _MOST_BUSY_STREAMS or self._quiet.feeds:
            now = monotonic()
            if now - self._sorted_at > _QUIET_AFTER:
                self._sorted_at = now
                for feed in list(self._busy.feeds.values()):
                    if now - feed.heard_at > _QUIET_AFTER and not feed.paused:
                        self._assign(feed, self._quiet)


def _count_for(streams: _Streams) -> int | None:
    """How many entries of each stream the next XREAD may bring, going by the last of these."""
    size = sum([len(entries[-1][1][-1]) + 1 for _, entries in streams if entries])
    return max(1, min(_WAITING_COUNT, _READ_BYTES // size)) if size else None

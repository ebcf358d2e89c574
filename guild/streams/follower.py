"""Follows any number of streams with plain XREAD, on at most two connections.

Redis spends time on every stream that a blocking read names, each time it is called. So when there are
many, a second reader takes the quiet ones, and the read of the busy ones stays short. A stream belongs to
exactly one reader, and moves to the other only while its reader is between reads.

Thousands of quiet streams make even that second read too slow to repeat for each message. Their writers then
say which have grown, and the busy reader fetches just those. The quiet reader only looks now and then, for
entries of writers that do not say.

XREAD cannot be bounded in bytes. So it is used only to wait for a few new entries. A reader that may be
behind, as after a start or a pause, catches up with `lua/reads/read.lua`, which is bounded.
"""

import asyncio
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from guild.core.settings import MIB
from guild.streams.broker import Broker, Entry
from guild.streams.link import Link
from guild.streams.wire import Command

_BLOCK = 2.0
_MOST_BUSY_STREAMS = 24  # Up to this many streams all stay with the busy reader.
_QUIET_AFTER, _BUSY_WITHIN = 1.0, 0.02
_QUIET_PAUSE = 0.5
_WAITING_COUNT, _CATCH_UP_COUNT = 32, 384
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
    urgent: bool = False
    """Whether it stays with the busy reader, however quiet it is."""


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
        self._expected: dict[bytes, Feed] = {}
        self._told_at = -math.inf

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

    def expect(self, stream: str) -> None:
        """This stream has grown. Call it from a sink, so that the busy reader is between reads."""
        self._told_at = monotonic()
        if feed := self._quiet.feeds.get(stream.encode()):
            self._expected[feed.stream] = feed

    def expect_anything(self) -> None:
        self._quiet.wanted.set()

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
                if self._expected:
                    await self._fetch_expected()
            asked = {stream: feed for stream, feed in reader.feeds.items() if not feed.paused}
            reader.wanted.clear()
            if not asked:
                await reader.wanted.wait()
                continue
            now_behind, reader.behind = reader.behind or bool(reader is self._busy and self._expected), False
            cursors = [feed.cursor for feed in asked.values()]
            streams = await (self._catch_up if now_behind else self._wait_for_entries)(reader, asked, cursors)
            # The busy reader may have fetched from a quiet stream meanwhile.
            before = dict(zip(asked, cursors, strict=True)) if reader is self._quiet else None
            for stream, entries in streams:
                feed = asked[stream]
                if (
                    entries
                    and feed is reader.feeds.get(stream)
                    and not (before and before[stream] != feed.cursor)
                ):
                    self._hand_over(feed, entries, is_busy=True)
            if before and not reader.behind and monotonic() - self._told_at < _QUIET_PAUSE:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_QUIET_PAUSE):
                        await reader.wanted.wait()

    async def _fetch_expected(self) -> None:
        asked = {stream: feed for stream, feed in self._expected.items() if not feed.paused}
        self._expected.clear()
        if not asked:
            return
        cursors = {stream: feed.cursor for stream, feed in asked.items()}
        streams, more = await self._busy.link.call(*self._read_script(asked, list(cursors.values())))
        if more:
            self._expected |= asked
        for stream, entries in streams:
            if (feed := asked[stream]).cursor != cursors[stream]:
                self._expected[stream] = feed
            elif entries and feed is self._quiet.feeds.get(stream):
                has_room = len(self._busy.feeds) < _MOST_BUSY_STREAMS
                self._hand_over(
                    feed, entries, is_busy=has_room and monotonic() - feed.heard_at < _BUSY_WITHIN
                )

    def _hand_over(self, feed: Feed, entries: list[Entry], *, is_busy: bool) -> None:
        feed.cursor, feed.heard_at, busy = entries[-1][0], monotonic(), self._busy.feeds
        if (
            feed.stream in busy
        ):  # It goes last, so that a read that stops at its size begins elsewhere next time.
            busy[feed.stream] = busy.pop(feed.stream)
        elif is_busy:
            self._assign(feed, self._busy)
        feed.sink(entries)

    def _read_script(self, asked: dict[bytes, Feed], cursors: list[bytes]) -> Command:
        return self._broker.script(
            "read", list(map(bytes.decode, asked)), (_CATCH_UP_COUNT, _READ_BYTES, *cursors)
        )

    async def _catch_up(self, reader: _Reader, asked: dict[bytes, Feed], cursors: list[bytes]) -> _Streams:
        streams, more = await reader.link.call(*self._read_script(asked, cursors))
        reader.behind |= bool(more)
        reader.count = _count_for(streams) or reader.count
        return list(streams)

    async def _wait_for_entries(
        self, reader: _Reader, asked: dict[bytes, Feed], cursors: list[bytes]
    ) -> _Streams:
        wakeup = reader.wakeup_stream.encode()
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
                    if now - feed.heard_at > _QUIET_AFTER and not (feed.paused or feed.urgent):
                        self._assign(feed, self._quiet)


def _count_for(streams: _Streams) -> int | None:
    """How many entries of each stream the next XREAD may bring, going by the last of these."""
    size = sum([len(entries[-1][1][-1]) + 1 for _, entries in streams if entries])
    return max(1, min(_WAITING_COUNT, _READ_BYTES // size)) if size else None

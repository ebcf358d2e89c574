"""How many dead letters each agent has, by reason.

Redis keeps no such count, so a process counts them once, in stretches, and remembers the result. Letters
come only at the stream's end, so later it counts just the new ones. A stretch can only shrink, so it counts
stretches again only while its total exceeds the stream's length.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from guild.streams.broker import Broker
from guild.streams.commands import surveys
from guild.streams.commands.logs import PAGE_BYTES

MOST_PAGES = 100
"""The most pages of new letters that one call counts. The next call goes on from there."""

_START = b"0-0"


class Stretch(NamedTuple):
    """The dead letters after one id, up to another. It fits in one page."""

    after: bytes
    last: bytes
    size: int
    counts: Counter[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class Tally:
    length: int
    stretches: tuple[Stretch, ...]

    @property
    def counts(self) -> Counter[tuple[str, str]]:
        """By agent and reason. They add up to `length`, unless there were too many for one call."""
        counts: Counter[tuple[str, str]] = Counter()
        for stretch in self.stretches:
            counts.update(stretch.counts)
        return counts

    @property
    def last(self) -> bytes:
        return self.stretches[-1].last if self.stretches else _START


@dataclass(slots=True)
class _Memory:
    stretches: list[Stretch] = field(default_factory=list)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_memories: WeakKeyDictionary[Broker, _Memory] = WeakKeyDictionary()


async def read_tally(broker: Broker) -> Tally:
    memory = _memories.setdefault(broker, _Memory())
    async with memory.lock:
        stretches = memory.stretches
        page = await _count_new(broker, stretches)
        if not page.more and _total(stretches) < page.length:  # A failover has brought letters back.
            stretches.clear()
            page = await _count_new(broker, stretches)
        if not page.more:
            await _count_again(broker, stretches, _total(stretches) - page.length)
        return Tally(page.length, tuple(stretches))


def _total(stretches: list[Stretch]) -> int:
    return sum(stretch.counts.total() for stretch in stretches)


async def _count_new(broker: Broker, stretches: list[Stretch]) -> surveys.Counted:
    for _ in range(MOST_PAGES):
        after = stretches[-1].last if stretches else _START
        page = await surveys.count_dead(broker, after)
        if page.last:
            _append(stretches, Stretch(after, page.last, page.size, page.counts))
        if not page.more:
            break
    return page


def _append(stretches: list[Stretch], new: Stretch) -> None:
    if stretches:
        old = stretches[-1]
        joined = Stretch(old.after, new.last, old.size + new.size, old.counts + new.counts)
        if joined.size <= PAGE_BYTES and joined.counts.total() <= surveys.PAGE_ENTRIES:
            stretches[-1] = joined
            return
    stretches.append(new)


async def _count_again(broker: Broker, stretches: list[Stretch], missing: int) -> None:
    """Letters expire at the oldest end and are mostly dealt with at the newest, so it works inwards."""
    for index in sorted(range(len(stretches)), key=lambda index: min(index, len(stretches) - index)):
        if missing <= 0:
            break
        old = stretches[index]
        page = await surveys.count_dead(broker, old.after, old.last)
        stretches[index] = old._replace(size=page.size, counts=page.counts)
        missing -= old.counts.total() - page.counts.total()
    stretches[:] = [stretch for stretch in stretches if stretch.counts]

"""Carries the entries of outboxes to their shards, each exactly once and in order.

The target keeps a *mark* for each source: the last entry that it applied. The script that applies entries
moves the mark too, and does neither unless the mark is where the courier thought. So any process may carry
any outbox at any time, and no lease is needed. An entry leaves its outbox once the mark has passed it.

With `wait_replicas`, both steps wait for the replicas. No failover can then take an entry from the source
after the target has applied it, nor from the target after the source has let it go.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from guild.core.errors import BrokerError, GuildError, NotFound, Overloaded
from guild.core.log import get_logger
from guild.core.settings import Settings
from guild.outbound.batch import Batch
from guild.outbound.catalog import Catalog
from guild.outbound.forwarding import ShardedBatch, read_calls
from guild.streams.commands import outboxes
from guild.streams.connect.refusals import wrong_type
from guild.streams.link import Link
from guild.streams.pipeline import settle
from guild.streams.shards import Shards
from guild.streams.writer import BatchResult, Writer

T = TypeVar("T")
R = TypeVar("R")

_WRITER_TTL_MS = 60_000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class _Parcel(NamedTuple):
    source: int
    mark_before: str
    page: outboxes.Page
    collected_at: float

    def write(self, batch: Batch) -> str:
        carried_ms = int((monotonic() - self.collected_at) * 1000)
        with batch.if_marked(self.source, self.mark_before, self.page.mark) as guard:
            for waited_ms, entry in self.page.entries:
                for method, args in read_calls(entry, waited_ms + carried_ms):
                    method(batch, *args)
        return str(guard)


class Courier:
    """It reads all of a shard's outboxes in one script call, and writes all that a shard gets in one.

    So a message costs no more in a guild of many shards, though each pair of them has few messages.
    """

    def __init__(
        self,
        shards: Shards,
        settings: Settings,
        batch_class: type[Batch] | None = None,
        on_applied: Callable[[Batch, list[str]], None] | None = None,
        *,
        perseveres: bool = False,
    ) -> None:
        """If it `perseveres`, it builds each try anew, so that an outage counts towards deadlines."""
        links = [broker.link(patience=0) if perseveres else broker.link() for broker in shards]
        self.writers = [Writer(*each, _WRITER_TTL_MS) for each in zip(shards, links, strict=True)]
        self._shards = shards
        self._replicas = settings.wait_replicas
        self._batch_class = batch_class or ShardedBatch
        self._on_applied = on_applied
        self._catalogs = [Catalog(broker, settings, shards) for broker in shards]
        self._sources = [_Together(partial(self._collect, n, each.link())) for n, each in enumerate(shards)]
        self._targets = [_Together(partial(self._apply, n)) for n in range(len(shards))]
        self._marks: dict[tuple[int, int], str] = {}
        self._locks: defaultdict[tuple[int, int], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def carry(self, source: int, target: int) -> bool:
        """Return once the target has all that the outbox holds now. The result is False if it was empty."""
        pair, found = (source, target), False
        async with self._locks[pair]:
            while True:
                mark = self._marks.get(pair, outboxes.NO_MARK)
                page = await self._sources[source].call((target, mark))
                if not page.entries:
                    return found
                found = True
                self._marks[pair] = await self._targets[target].call(_Parcel(source, mark, page, monotonic()))
                if self._marks[pair] == page.mark and not page.more:
                    return True

    async def flush(self, source: int, target: int) -> None:
        """Carry what the outbox holds, and then remove that from it."""
        if await self.carry(source, target):
            await self.carry(source, target)

    async def persevere(self, source: int, target: int) -> bool:
        """Like `carry`, and it waits out a target that is down, full, broken or without its replicas."""
        pause = 0.0
        while True:
            try:
                return await self.carry(source, target)
            except GuildError as error:
                if not pause:
                    log = get_logger(guild=self._shards[source].keys.guild_id, shard=source)
                    log.warning("Messages for another shard wait", to_shard=target, why=str(error))
                await asyncio.sleep(pause := min(pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE))

    async def aclose(self) -> None:
        for source, target in zip(self._sources, self._targets, strict=True):
            await source.close()
            await target.close()

    async def _collect(self, source: int, link: Link, marks: list[tuple[int, str]]) -> list[outboxes.Page]:
        return await outboxes.collect(self._shards[source], link, marks, self._replicas)

    async def _apply(self, target: int, parcels: list[_Parcel]) -> list[str]:
        """Returns the target's mark for each parcel's source."""
        keys, catalog = self._shards[target].keys, self._catalogs[target]
        strict, broken = True, dict[str, str]()
        while True:
            if not catalog.version:
                await catalog.find_newer("")
            batch = self._batch_class(keys, catalog.directory, catalog.settings, strict=strict)
            batch.broken = broken
            try:
                guards = [parcel.write(batch) for parcel in parcels]
            except NotFound:
                # The source may know of a new agent that this shard has yet to hear of.
                strict = await catalog.find_newer(catalog.version)
                continue
            batch.seal()
            status, details = await self._write(batch, catalog.version, parcels)
            if status == "ok":
                if self._on_applied:
                    self._on_applied(batch, details)
                found = dict(detail.split("=") for detail in details if "=" in detail)
                return [found.get(guard, each.page.mark) for guard, each in zip(guards, parcels, strict=True)]
            if status != "wrongtype":
                await catalog.refresh()
            elif keys.agent_of_inbox(details[0]) and details[0] not in broken:
                broken[details[0]] = wrong_type(*details)
            else:
                raise BrokerError(wrong_type(*details))

    async def _write(self, batch: Batch, version: str, parcels: list[_Parcel]) -> BatchResult:
        """A full shard takes entries only from one that is full too, or neither could ever drain."""
        writer = self.writers[batch.keys.shard]
        try:
            return await writer.send(batch, version, load=(), max_backlog=0, replicas=self._replicas)
        except Overloaded:
            if not any([await outboxes.is_full(self._shards[parcel.source]) for parcel in parcels]):
                raise
        return await writer.amend(batch, version, replicas=self._replicas)


class _Together(Generic[T, R]):
    """Makes one call of a function at a time, for all the items that have come meanwhile."""

    def __init__(self, function: Callable[[list[T]], Awaitable[list[R]]]) -> None:
        self._function = function
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._task: asyncio.Task[None] | None = None

    def call(self, item: T) -> asyncio.Future[R]:
        self._waiting.append((item, future := asyncio.get_running_loop().create_future()))
        if self._task is None:
            # It serves every caller, so it must not count as a task of the handler that happened to start it.
            self._task = asyncio.create_task(self._run(), name="guild-courier", context=Context())
        return future

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        for _, future in self._waiting:
            settle(future, BrokerError("The guild was closed while this call waited for Redis."))

    async def _run(self) -> None:
        try:
            while calls := self._waiting[:]:
                try:
                    outcomes: list[R] | list[Exception] = await self._function([item for item, _ in calls])
                except Exception as error:
                    outcomes = [error] * len(calls)
                del self._waiting[: len(calls)]
                for (_, future), outcome in zip(calls, outcomes, strict=True):
                    settle(future, outcome)
        finally:
            self._task = None

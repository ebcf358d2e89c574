"""Writes a client's changes in call order, each exactly once, with all that are waiting in one batch."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, takewhile
from typing import Any

from guild.client.crossings import Crossings, inbox_full
from guild.client.idempotency import KeyReused, MessageIdentity, identify
from guild.core.durations import milliseconds
from guild.core.errors import BrokerError, GuildError, NotFound, SendUncertain, Unavailable
from guild.core.ids import check_length, check_text
from guild.core.settings import MIB
from guild.core.shards import home_of
from guild.outbound.batch import Batch, Effect
from guild.outbound.catalog import Catalog
from guild.outbound.forwarding import batch_class_for
from guild.streams.broker import Broker
from guild.streams.connect.refusals import wrong_type
from guild.streams.link import NoReply
from guild.streams.pipeline import settle
from guild.streams.writer import BatchResult, Writer

_MOST_WRITES, _MOST_BYTES = 1024, 4 * MIB


@dataclass(eq=False, slots=True)
class _Write:
    effect: Effect
    identity: MessageIdentity | None
    future: asyncio.Future[bool]
    guard: int | None = None
    crosses: bool = False
    """Whether it leaves anything in an outbox."""
    applied: bool = False

    @property
    def pending(self) -> bool:
        return not (self.applied or self.future.done())


class QueuedWriter:
    def __init__(
        self,
        broker: Broker,
        catalog: Catalog,
        declare: Callable[[], Awaitable[None]],
        crossings: Crossings | None,
    ) -> None:
        """`declare` puts the guild back if Redis turns out not to have it."""
        self._broker = broker
        self._catalog = catalog
        self._declare = declare
        self._crossings = crossings
        self._batch_class = batch_class_for(broker.keys)
        self._home = home_of(broker.keys.shard, broker.keys.shards)
        # The last batch must be remembered for as long as the link may repeat it, whatever the settings.
        remembered = max(
            catalog.settings.idempotency_ttl,
            catalog.settings.send_timeout + catalog.settings.redis_timeout + 180,
        )
        self._writer = Writer(broker, broker.link(), milliseconds(remembered))
        self._seed_prefix, self._seed_numbers = secrets.token_hex(12), count()
        self._queue: deque[_Write] = deque()
        self._earlier: list[asyncio.Future[Any]] = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def identify(self, destination: object, key: str | None, name: str, body: bytes) -> MessageIdentity:
        """Give a new message its id. `key` is its idempotency key."""
        if key is not None:
            check_length(check_text(key, "idempotency key"), max(self._catalog.settings.max_key_length, 80))
        identity = identify(destination, f"{self._seed_prefix}{next(self._seed_numbers):x}", key, name, body)
        identity.home = self._home
        return identity

    def submit(self, effect: Effect, identity: MessageIdentity | None = None) -> asyncio.Future[bool]:
        """Queue a write. One with an `identity` is a new message, which a full inbox or Redis refuses.

        The result is False if its idempotency key was used before, or the effect returned a guard that
        failed.
        """
        if self._closed:
            raise BrokerError("The guild is closed. Use it inside its `async with` block.")
        write = _Write(effect, identity, asyncio.get_running_loop().create_future())
        self._queue.append(write)
        if self._task is None:
            self._task = asyncio.create_task(self._run(), name="guild-writer")
        return write.future

    def after(self, read: asyncio.Future[Any]) -> None:
        """Write nothing more until this read is done."""
        self._earlier = [*(earlier for earlier in self._earlier if not earlier.done()), read]

    async def close(self) -> None:
        self._closed = True
        if task := self._task:
            try:
                await asyncio.wait([task], timeout=self._catalog.settings.send_timeout)
            finally:
                task.cancel()
                for write in self._queue:
                    settle(
                        write.future, Unavailable("The guild was closed before Redis confirmed this call.")
                    )
            await asyncio.wait([task])
        # After a reconnect, a copy of the last batch may still be on its way, and only the key stops it.
        link = self._writer.link
        if self._writer.number and link.connections == 1 and not link.failing:
            link.patience, link.timeout = 0, min(link.timeout, 1)
            with suppress(GuildError):
                await self._writer.delete_record()

    async def _run(self) -> None:
        try:
            while self._queue:
                while self._earlier:
                    earlier, self._earlier = self._earlier, []
                    await asyncio.wait(earlier)
                new_work = self._queue[0].identity is not None
                alike = takewhile(lambda write: (write.identity is not None) == new_work, self._queue)  # noqa: B023
                writes = list(islice(alike, _MOST_WRITES))
                try:
                    await self._write(writes)
                except Exception as error:
                    # If Redis is unreachable, the writes that were queued meanwhile fail too.
                    for write in self._queue if isinstance(error, Unavailable) else writes:
                        if write.pending:
                            settle(write.future, error)
                while self._queue and not self._queue[0].pending:
                    self._queue.popleft()
        finally:
            self._task = None

    async def _write(self, writes: list[_Write]) -> None:
        """Settle the batch's writes, or as many from its start as fit in one call."""
        fresh = False
        if self._crossings and writes[0].identity:
            await self._crossings.clear_the_way(self._broker.keys.shard)
        while writes := [write for write in writes if write.pending]:
            batch, version = self._new_batch(), self._catalog.version
            try:
                for built, write in enumerate(writes, 1):
                    self._build(write, batch)
                    if batch.size > _MOST_BYTES:
                        del writes[built:]
            except GuildError as error:
                if isinstance(error, NotFound) and not fresh:
                    fresh = not await self._refresh(version)
                else:
                    settle(write.future, error)
                continue
            if batch.forwarded and writes[0].identity and await self._refuse_crossing(writes, batch):
                continue
            status, details = await self._call(writes, batch)
            if status == "ok":
                _settle_applied(writes, details, self._flush(batch))
            elif status == "full":
                self._refuse_overflow(writes, agent=details[0], room=int(details[1]))
            elif status == "wrongtype":
                self._refuse_users_of(details[0], writes, BrokerError(wrong_type(*details)))
            else:
                await self._refresh(version)

    def _new_batch(self) -> Batch:
        return self._batch_class(
            self._broker.keys, self._catalog.directory, self._catalog.settings, strict=True
        )

    def _build(self, write: _Write, batch: Batch) -> None:
        identity, forwarded = write.identity, self._crossings and batch.forwarded.total()
        if identity is None or identity.key is None:
            write.guard = write.effect(batch)
        else:
            write.guard = identity.write_once(batch, write.effect, self._writer.ttl_ms)
        if self._crossings:
            write.crosses = batch.forwarded.total() != forwarded

    def _flush(self, batch: Batch) -> asyncio.Task[None] | None:
        crossings = self._crossings
        return crossings.flush(batch.keys.shard, batch.targets) if crossings and batch.forwarded else None

    async def _refresh(self, before: str) -> bool:
        """Returns whether the directory has changed."""
        catalog = self._catalog
        await catalog.find_newer(before)
        if not catalog.version:
            await self._declare()
            await catalog.catch_up()
        return catalog.version != before

    async def _call(self, writes: list[_Write], batch: Batch) -> BatchResult:
        writer, catalog, settings = self._writer, self._catalog, self._catalog.settings
        batch.seal()
        try:
            if writes[0].identity is None:
                return await writer.amend(batch, catalog.version, replicas=settings.wait_replicas)
            return await writer.send(
                batch,
                catalog.version,
                load=[(agent, load, batch.directory[agent].partitions) for agent, load in batch.load.items()],
                max_backlog=settings.max_backlog,
                replicas=settings.wait_replicas,
            )
        except NoReply as error:
            for write in writes:
                if identity := write.identity:
                    key = identity.resend_key(writer.id, writer.number)
                    advice = f"The message may have arrived. Repeat the call with idempotency_key={key!r}."
                    settle(write.future, SendUncertain(f"{error} {advice}", key))
            writer.start_afresh()
            raise Unavailable(str(error)) from None

    def _refuse_users_of(self, key: str, writes: list[_Write], error: BrokerError) -> None:
        """Refuse the writes that need a broken key. If it is one that every batch needs, refuse all."""
        users, agent = [], self._broker.keys.agent_of_inbox(key)
        for write in writes:
            self._build(write, batch := self._new_batch())
            batch.seal()
            users += [write] if key in batch.named or agent in batch.load else []
        for write in users or writes:
            settle(write.future, error)

    def _refuse_overflow(self, writes: list[_Write], agent: str, room: int) -> None:
        error = inbox_full(agent, self._catalog.settings)
        for write in writes:
            self._build(write, batch := self._new_batch())
            needed = batch.load.get(agent, 0)
            if needed > max(room, 0):
                settle(write.future, error)
            else:
                room -= needed

    async def _refuse_crossing(self, writes: list[_Write], batch: Batch) -> bool:
        """Refuse the writes for which another shard, or its outbox, has no room. Says if there were any."""
        assert self._crossings
        shortages = await self._crossings.shortages(batch)
        for lacking, (room, error) in shortages.items():
            for write in writes:
                self._build(write, alone := self._new_batch())
                if alone.forwarded[lacking] > max(room, 0):
                    settle(write.future, error)
                else:
                    room -= alone.forwarded[lacking]
        return bool(shortages)


def _settle_applied(writes: list[_Write], details: list[str], flushing: asyncio.Task[None] | None) -> None:
    """Settle the writes of a batch that was applied, except for repeats that must be tried once more."""
    failed = set(details)
    uses = dict(detail.split("=", 1) for detail in details if "=" in detail)
    for write in writes:
        guard = str(write.guard)
        try:
            if write.identity is None or guard not in uses or write.identity.accept_repeat(uses[guard]):
                write.applied = True
                if flushing and write.crosses:
                    flushing.add_done_callback(partial(_settle_after, write.future, guard not in failed))
                else:
                    settle(write.future, guard not in failed)
        except KeyReused as error:
            settle(write.future, error)


def _settle_after(future: asyncio.Future[bool], result: bool, _flushed: object) -> None:
    settle(future, result)

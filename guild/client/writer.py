"""Writes a client's changes in call order, each exactly once, with all that are waiting in one batch."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Any

from guild.client.idempotency import KeyReused, MessageIdentity, identify
from guild.core.durations import milliseconds
from guild.core.errors import BrokerError, GuildError, NotFound, Overloaded, SendUncertain, Unavailable
from guild.core.ids import check_length, check_text
from guild.core.settings import MIB
from guild.outbound.batch import Batch, Effect
from guild.outbound.catalog import Catalog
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


class QueuedWriter:
    def __init__(self, broker: Broker, catalog: Catalog, declare: Callable[[], Awaitable[None]]) -> None:
        """`declare` puts the guild back if Redis turns out not to have it."""
        self._broker = broker
        self._catalog = catalog
        self._declare = declare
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
        return identify(destination, f"{self._seed_prefix}{next(self._seed_numbers):x}", key, name, body)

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
                        settle(write.future, error)
                while self._queue and self._queue[0].future.done():
                    self._queue.popleft()
        finally:
            self._task = None

    async def _write(self, writes: list[_Write]) -> None:
        """Settle the batch's writes, or as many from its start as fit in one call."""
        fresh = False
        while writes := [write for write in writes if not write.future.done()]:
            batch = self._new_batch()
            try:
                for built, write in enumerate(writes, 1):
                    self._build(write, batch)
                    if batch.size > _MOST_BYTES:
                        del writes[built:]
            except GuildError as error:
                if isinstance(error, NotFound) and not fresh:
                    fresh = await self._refresh()
                else:
                    settle(write.future, error)
                continue
            status, details = await self._call(writes, batch)
            if status == "ok":
                _settle_applied(writes, details)
            elif status == "full":
                self._refuse_overflow(writes, agent=details[0], room=int(details[1]))
            elif status == "wrongtype":
                self._refuse_users_of(details[0], writes, BrokerError(wrong_type(*details)))
            else:
                fresh = await self._refresh()

    def _new_batch(self) -> Batch:
        return Batch(self._broker.keys, self._catalog.directory, self._catalog.settings, strict=True)

    def _build(self, write: _Write, batch: Batch) -> None:
        identity = write.identity
        if identity is None or identity.key is None:
            write.guard = write.effect(batch)
        else:
            write.guard = identity.write_once(batch, write.effect, self._writer.ttl_ms)

    async def _refresh(self) -> bool:
        await self._catalog.refresh()
        if not self._catalog.version:
            await self._declare()
        return True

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
        limit = self._catalog.settings.max_backlog
        error = Overloaded(
            f"The inbox of {agent!r} is full: settings.max_backlog is {limit}. Try later, or add workers."
        )
        for write in writes:
            self._build(write, batch := self._new_batch())
            needed = batch.load.get(agent, 0)
            if needed > max(room, 0):
                settle(write.future, error)
            else:
                room -= needed


def _settle_applied(writes: list[_Write], details: list[str]) -> None:
    """Settle the writes of a batch that was applied, except for repeats that must be tried once more."""
    failed = set(details)
    uses = dict(detail.split("=", 1) for detail in details if "=" in detail)
    for write in writes:
        guard = str(write.guard)
        try:
            if write.identity is None or guard not in uses or write.identity.accept_repeat(uses[guard]):
                settle(write.future, guard not in failed)
        except KeyReused as error:
            settle(write.future, error)

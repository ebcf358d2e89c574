"""Receives the outcomes of a client's asks, and the notifications that logs it follows have grown."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Protocol
from weakref import WeakSet

from guild.core.errors import BrokerError, GuildError
from guild.streams.broker import Broker, Entry
from guild.streams.commands import outcomes
from guild.streams.follower import Feed, Follower
from guild.streams.notifications import follow_notifications

_TRIM_AFTER = 0.2


class PendingAsk(Protocol):
    """An ask that is waiting for its outcome."""

    def receive(self, name: str, body: bytes) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Listener:
    """Reads for all of a client's asks and logs, on one connection that it opens at first use."""

    def __init__(self, broker: Broker) -> None:
        self.id = secrets.token_hex(8)
        self.asks: dict[str, list[PendingAsk]] = {}
        """By request id. Repeats under one idempotency key share theirs."""
        self.failure: GuildError | None = None
        self._broker = broker
        self._stream = broker.keys.outcomes(self.id)
        self._follower = Follower(broker)
        self._task: asyncio.Task[None] | None = None
        self._outcomes: Feed | None = None
        self._news: asyncio.Task[Feed] | None = None
        self._watchers: dict[str, WeakSet[asyncio.Event]] = {}
        self._patterns: set[str] = set()
        """The names among those that have a `*`."""
        self._prune_at = 64
        self._trim: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self.failure:
            raise self.failure
        if self._task is None:
            self._outcomes = self._follower.follow(self._stream, b"0", self._receive)
            self._task = asyncio.create_task(self._run(), name="guild-listener")

    async def watch(self, logs: Iterable[str], grown: asyncio.Event) -> None:
        """Set `grown` whenever one of the logs may have grown, for as long as the caller keeps it."""
        self.start()
        if len(self._watchers) > self._prune_at:
            self._watchers = {name: events for name, events in self._watchers.items() if events}
            self._patterns &= self._watchers.keys()
            self._prune_at = 2 * len(self._watchers) + 64
        for log in logs:
            self._watchers.setdefault(name := self._broker.keys.name_of(log), WeakSet()).add(grown)
            if "*" in name:
                self._patterns.add(name)
        if self._news is None or (self._news.done() and self._news.exception()):
            self._news = asyncio.create_task(
                follow_notifications(
                    self._broker,
                    self._follower,
                    self._broker.keys.news,
                    notified=self._wake,
                    missed=self._wake_all,
                )
            )
        await asyncio.shield(self._news)

    async def close(self) -> None:
        self._fail(BrokerError("The guild is closed. Use it inside its `async with` block."))
        if self._trim:
            self._trim.cancel()
        if tasks := [task for task in (self._task, self._news) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._outcomes and self._outcomes.cursor != b"0" and not self._broker.failing:
            with suppress(GuildError, TimeoutError):
                async with asyncio.timeout(1):
                    await outcomes.delete(self._broker, self.id)

    async def _run(self) -> None:
        try:
            await self._follower.run()
        except Exception as error:
            self._fail(error if isinstance(error, GuildError) else BrokerError(f"Reading failed: {error!r}"))

    def _fail(self, error: GuildError) -> None:
        self.failure = error
        for pending in self.asks.values():
            for ask in pending:
                ask.fail(error)
        self._wake_all()

    def _receive(self, entries: list[Entry]) -> None:
        for _, (_, request_id, _, name, _, body) in entries:
            for ask in self.asks.get(request_id.decode(), ()):
                ask.receive(name.decode(), body)
        if self._trim is None:
            self._trim = asyncio.get_running_loop().call_later(_TRIM_AFTER, self._trim_received)

    def _trim_received(self) -> None:
        assert self._outcomes
        self._trim = None
        outcomes.trim(self._broker, self.id, self._outcomes.cursor)

    def _wake(self, name: str) -> None:
        for watched in (name, *(pattern for pattern in self._patterns if fnmatchcase(name, pattern))):
            for grown in self._watchers.get(watched, ()):
                grown.set()

    def _wake_all(self) -> None:
        for name in self._watchers:
            self._wake(name)

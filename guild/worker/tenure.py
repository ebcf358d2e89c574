"""A worker's time with one server, from joining the guild until it leaves or can no longer be sure.

Everything that a worker remembers belongs to its tenure. Whatever puts that memory in doubt (another
server, a lost guild, a lost lease or commit) ends the tenure, and the next one takes new epochs and
reads from the beginning. A mere reconnect to the same server disturbs nothing.
"""

import asyncio
import contextvars
import os
import secrets
import socket
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from guild.core.directory import WorkerInfo
from guild.core.durations import milliseconds
from guild.core.errors import GuildError
from guild.handling.policies import Budget
from guild.journal.journal import Journal
from guild.outbound.catalog import Catalog
from guild.outbound.clock import Clock
from guild.streams.broker import Beat, Broker
from guild.streams.follower import Follower
from guild.streams.link import ServerChanged
from guild.streams.notifications import follow_notifications
from guild.streams.writer import Writer
from guild.worker.committer import Committer
from guild.worker.heartbeat import Heartbeat
from guild.worker.leases import Leases
from guild.worker.timers import Timers

if TYPE_CHECKING:
    from guild.worker.worker import Worker

_SWEEP_EVERY = 30.0


class Tenure:
    def __init__(self, worker: "Worker", broker: Broker, generation: str) -> None:
        """`broker` is pinned to the server on which the guild was found to be of this generation."""
        self.id = secrets.token_hex(4)
        self.worker = worker
        self.guild_id = worker.spec.id
        self.settings = settings = worker.spec.settings
        self.observer = worker.observer
        self.log = worker.log
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.broker = broker
        self.keys = broker.keys
        self.clock = Clock()
        self.catalog = Catalog(broker, settings)
        self.follower = Follower(broker)
        self._writer = Writer(broker, broker.link(), milliseconds(10 * settings.lease + 60))
        self.committer = Committer(self, self._writer)
        self.timers = Timers(self)
        self.leases = Leases(self)
        self.budget = Budget(settings)
        self.journals: dict[str, Journal] = {}
        self.cancelled: set[str] = set()
        self.solitary = asyncio.Lock()
        """Held by the one message that runs under suspicion of killing its worker."""
        self.start_id = ""
        self.ended: asyncio.Future[BaseException] = self.loop.create_future()
        self._generation = generation
        self._roster = -1
        self._beat_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def healthy(self) -> bool:
        return (
            not (self.ended.done() or self.broker.failing)
            and monotonic() - self._beat_at < self.settings.lease
        )

    async def begin(self) -> None:
        await follow_notifications(
            self.broker, self.follower, self.keys.signals, rung=self._signal, missed=self._look_at_everything
        )
        await self.catalog.refresh()
        self.catalog.on_change = self._directory_changed
        await self._load_cancels()
        for part in (self.committer.run(), self.follower.run(), self.timers.run(), self._keep_house()):
            self.spawn(part)
        await self.leases.reconcile()
        await self.committer.drain()
        self.spawn(self.leases.run())

    async def leave(self) -> None:
        await self.leases.leave()
        await self.committer.drain()

    async def end(self, *, leaving: bool) -> None:
        """Stop everything. What was not committed is done again by the partitions' next owners."""
        self.fail(asyncio.CancelledError())
        for task in (tasks := list(self._tasks)):
            task.cancel()
        try:
            await self.leases.abandon()
            await asyncio.gather(*tasks, return_exceptions=True)
            if leaving and not self.broker.failing:
                with suppress(GuildError, TimeoutError):
                    async with asyncio.timeout(1):
                        await self.broker.leave(self.worker.id)
                        await self.broker.call("DEL", self._writer.key)
        finally:
            await self.broker.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a part of the tenure. If it fails, the tenure ends."""
        self._tasks.add(task := asyncio.create_task(work, name=f"guild-{work.__qualname__}"))  # type: ignore[attr-defined]
        task.add_done_callback(self._part_ended)
        if self.ended.done():
            task.cancel()
        return task

    def _part_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            self.leases.pause_everything()

    def broke(self, error: BaseException) -> bool:
        """Whether an error in a handler is really the end of the tenure, and so no fault of the message."""
        if isinstance(error, ServerChanged):
            self.fail(error)
        return self.ended.done()

    # Heartbeats

    async def announce(self, agents: tuple[str, ...]) -> None:
        """Join the roster, or say that this worker now hosts other agents."""
        worker, first = self.worker, not self._beat_at
        info = WorkerInfo(
            id=worker.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            revision=worker.spec.revision,
            agents=agents,
        )
        self._on_beat(await self._beat(self.broker, (info.model_dump_json(), worker.id)), monotonic())
        if first:
            self.spawn(Heartbeat(self.broker, self._beat, self._on_beat, self.settings, self.log).run())

    async def _beat(self, broker: Broker, join: Sequence[str] = ()) -> Beat:
        return await broker.heartbeat(
            worker=self.worker.id,
            lease_ms=milliseconds(self.settings.lease),
            generation=self._generation,
            writer=self._writer.key,
            writer_ttl_ms=self._writer.ttl_ms,
            join=join,
        )

    def _on_beat(self, beat: Beat, heard_at: float) -> None:
        """Signals bring the same news sooner. This is what makes losing one harmless."""
        self._beat_at, self.start_id, self.clock.skew_ms = heard_at, beat.start, beat.skew_ms
        self.clock.set(beat.now_ms, heard_at)
        self.timers.expect(beat.next_timer_ms)
        if beat.version != self.catalog.version:
            self.spawn(self.catalog.refresh())
        if beat.roster != self._roster or not self.leases.satisfied:
            self._roster = beat.roster
            self.leases.look_again()

    # Signals

    def _signal(self, name: str) -> None:
        match name.split(":"):
            case ["journal", journal_id, field]:
                if journal := self.journals.get(journal_id):
                    journal.look_at(field)
            case ["cancel", conversation]:
                self.note_cancelled([conversation])
            case ["timers"]:
                self.timers.expect(0)
            case ["clock", skew_ms]:
                self._skip_ahead(int(skew_ms))
            case ["roster"]:
                self.leases.look_again()
            case ["directory"]:
                self.spawn(self.catalog.refresh())

    def _look_at_everything(self) -> None:
        for journal in list(self.journals.values()):
            journal.look_at_everything()
        self.spawn(self._load_cancels())

    def _directory_changed(self) -> None:
        if self.catalog.generation != self._generation:
            self.fail(ServerChanged("Redis has lost the guild."))
        self.leases.look_again()
        self._reconsider_blocked()

    def _skip_ahead(self, skew_ms: int) -> None:
        self.clock.offset_ms += skew_ms - self.clock.skew_ms
        self.clock.skew_ms = skew_ms
        self.timers.expect(0)
        self._reconsider_blocked()

    def _reconsider_blocked(self) -> None:
        for host in self.leases.hosts.values():
            for instance in list(host.blocked):
                instance.reconsider()

    def note_cancelled(self, conversations: Iterable[str]) -> None:
        self.cancelled |= (news := set(conversations))
        for host in self.leases.hosts.values():
            for instance in [each for each in host.instances() if each.mailbox]:
                instance.overrule_all(news)

    async def _load_cancels(self) -> None:
        known = set(self.cancelled)
        stored = {
            conversation.decode() async for conversation, _ in self.broker.scan(self.keys.cancelled, "ZSCAN")
        }
        self.cancelled -= known - stored
        self.note_cancelled(stored - known)

    def regulate(self) -> None:
        for host in self.leases.hosts.values():
            if host.throttled:
                host.regulate()

    async def _keep_house(self) -> None:
        settings = self.settings
        period = min(
            _SWEEP_EVERY, settings.instance_idle / 2, settings.dead_letter_ttl / 2, settings.cancel_ttl / 2
        )
        while True:
            expired, cancels = await self.broker.sweep(milliseconds(settings.dead_letter_ttl))
            if expired:
                self.log.warning("Dead letters have expired", count=expired)
            if len(self.cancelled) > 2 * cancels:
                await self._load_cancels()
            for host in self.leases.hosts.values():
                host.evict(idle_before=monotonic() - settings.instance_idle)
            await asyncio.sleep(max(period, 0.01))

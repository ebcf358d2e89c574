"""A worker's time with one shard's server, from joining until it leaves or can no longer be sure.

Everything that a worker remembers belongs to its tenure. Whatever puts that memory in doubt (another
server, a lost guild, a lost lease or commit) ends the tenure, and the next one takes new epochs and
reads from the beginning. A mere reconnect to the same server disturbs nothing.

`Tenure` builds the worker's parts, and passes news from Redis to them. No part refers back to it.
"""

import asyncio
import contextvars
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from guild.core.durations import milliseconds
from guild.core.errors import GuildError
from guild.handling.interfaces import Services
from guild.handling.threads import allow_threads
from guild.outbound.backlogs import Backlogs
from guild.outbound.catalog import Catalog
from guild.outbound.clock import Clock
from guild.outbound.declarations import Hosting
from guild.outbound.limiter import Holder
from guild.streams.broker import Beat, Broker
from guild.streams.commands.worker_reads import WorkerReads
from guild.streams.follower import Follower
from guild.streams.link import ServerChanged
from guild.streams.notifications import follow_notifications
from guild.streams.shards import if_reachable
from guild.streams.writer import Writer
from guild.worker.commons import Commons
from guild.worker.handovers import Handovers
from guild.worker.hosted_agent import HostedAgent
from guild.worker.leases import Leases
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.holdback import Holdback
from guild.worker.partitions.instance import Collaborators
from guild.worker.partitions.partition import Partition
from guild.worker.partitions.poison import PoisonDetector
from guild.worker.partitions.read_ahead import ReadAhead
from guild.worker.roster import RosterEntry
from guild.worker.rounds import Rounds
from guild.worker.tasks import TaskScope
from guild.worker.timers import Timers

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_SWEEP_EVERY = 30.0


class Tenure:
    def __init__(
        self,
        commons: Commons,
        hostings: Mapping[str, Hosting],
        log: "FilteringBoundLogger",
        broker: Broker,
        generation: str,
    ) -> None:
        """`broker` is pinned to the server on which the guild was found to be of this generation."""
        worker_id, spec, observer = commons.worker_id, commons.spec, commons.observer
        shards, courier = commons.shards.using(broker), commons.courier
        self._commons = commons
        self._settings = settings = spec.settings
        self._broker = broker
        self._generation = generation
        self._observer = observer
        self._context = contextvars.copy_context()
        self._roster_number = -1
        self._catalog = catalog = Catalog(broker, settings, shards)
        self._follower = Follower(broker)
        self._writer = Writer(broker, broker.link(), milliseconds(10 * settings.lease + 60))
        self._backlogs = Backlogs(shards, settings.max_backlog, log)
        self.clock = Clock()
        self.cancelled: set[str] = set()
        self.tasks = tasks = TaskScope(on_failure=self._pause)
        self._roster = RosterEntry(
            worker_id, spec, generation, broker, self._writer, tasks, log, self._on_beat
        )
        self.limiter = commons.limiter
        self._rounds = Rounds(courier, broker, worker_id, tasks) if courier else None
        self._services = Services(
            guild_id=spec.id,
            worker_id=worker_id,
            settings=settings,
            clock=self.clock,
            catalog=catalog,
            reads=WorkerReads(broker, shards),
            router=commons.router,
            budget=commons.budget,
            backlogs=self._backlogs,
            limiter=self.limiter,
            courier=courier,
            cancelled=self.cancelled,
            journals={},
            log=log,
            stamp=observer.stamp if observer else None,
            around_step=observer.around_step if observer else None,
            fail=tasks.fail,
            is_worker_failure=tasks.explains,
        )
        self.committer = Committer(
            self._writer,
            broker.keys,
            catalog,
            observer,
            log,
            holdback=Holdback(broker, settings.max_outbox_bytes, log) if courier else None,
            on_batch=self._regulate,
            on_cancelled=self._cancel,
        )
        self._timers = Timers(broker, shards, self.clock, self.committer, log)
        handovers = Handovers(self.committer, tasks, settings.grace, log, on_ended=self._rebalance)
        self._leases = Leases(
            broker, catalog, self._roster, handovers, hostings, self._host, self._on_workers
        )
        self._poison = PoisonDetector(
            self.committer, settings.max_crashes, worker_id, self._is_alive, commons.suspect_alone
        )
        self.agents = self._leases.agents

    def _host(self, hosting: Hosting, partition_count: int) -> HostedAgent:
        settings, watch = self._settings, self._observer.watch if self._observer else None
        concurrency = hosting.spec.concurrency or settings.concurrency
        allow_threads(self._services.guild_id, hosting.spec.id, concurrency)
        scheduler = self._commons.scheduler(hosting)
        read_ahead = ReadAhead(settings, scheduler, self.committer, self._follower)
        shared = Collaborators(
            hosting=hosting,
            services=self._services,
            scheduler=scheduler,
            read_ahead=read_ahead,
            committer=self.committer,
            poison=self._poison,
            waiters=self._commons.waiters,
            watch=watch,
            on_parked=self._observer.parked if self._observer else None,
            context=self._context,
            serves_everybody=(hosting.spec.scope or hosting.blueprint.scope) == "shared",
            keeps_nothing="_keeps_nothing_by_task" in vars(hosting.blueprint.cls),
        )
        self._timers.arm(hosting, self._roster.start_id)
        return HostedAgent(shared, partition_count, self._broker.keys, self._follower, self.tasks)

    @property
    def healthy(self) -> bool:
        return self._roster.alive and not (
            self.tasks.failed.done() or self._broker.failing or self.committer.stalled
        )

    # Starting and stopping

    @property
    def has_partitions(self) -> bool:
        return any(agent.partitions for agent in self.agents.values())

    async def begin(self) -> None:
        await follow_notifications(
            self._broker,
            self._follower,
            self._broker.keys.signals,
            notified=self._on_signal,
            missed=self._look_at_everything,
        )
        await follow_notifications(
            self._broker,
            self._follower,
            self._broker.keys.arrivals,
            notified=lambda name: self._follower.expect(self._broker.keys.prefix + name),
            missed=self._follower.expect_anything,
        )
        await self._catalog.refresh()
        self._catalog.on_change = self._on_directory_change
        await self._load_cancels()
        for part in (self.committer.run(), self._follower.run(), self._timers.run(), self._sweep()):
            self.tasks.spawn(part)
        await self._leases.reconcile()
        if not self._broker.keys.shard:
            name = f"{self._roster.worker_id} {self._roster.tenure_id}"
            self.limiter.hold_as(Holder(self._broker, name, self.clock, self.tasks.fail))
        await self.committer.drain()
        self.tasks.spawn(self._leases.run())

    async def take_up_changes(self) -> None:
        """Return once the worker hosts what the directory and its own list of agents now say."""
        await self._catalog.catch_up()
        await self._leases.reconcile()
        await self.committer.drain()

    async def leave(self) -> None:
        await self._leases.leave()
        await self.committer.drain()

    async def end(self, *, leaving: bool) -> None:
        """Stop everything. What was not committed is done again by the partitions' next owners."""
        cancelled = self.tasks.cancel()
        self._backlogs.close()
        self._poison.close()
        try:
            await self._leases.abandon()
            await cancelled
            if leaving and not self._broker.failing:
                with suppress(GuildError, TimeoutError):
                    async with asyncio.timeout(1):
                        await self._broker.leave(self._roster.worker_id)
                        await self._writer.delete_record()
        finally:
            await self._broker.close()

    # News from Redis

    def _on_beat(self, beat: Beat, heard_at: float) -> None:
        """Signals bring the same news sooner. This is what makes losing one harmless."""
        self.clock.skew_ms = beat.skew_ms
        self.clock.set(beat.now_ms, heard_at)
        self._timers.expect(beat.next_timer_ms)
        if beat.version != self._catalog.version:
            self.tasks.spawn(self._catalog.refresh())
        if beat.roster != self._roster_number or not self._leases.satisfied:
            self._roster_number = beat.roster
            self.limiter.look_again()
            self._rebalance()

    def _on_signal(self, name: str) -> None:
        match name.split(":"):
            case ["journal", journal_id, field]:
                if listener := self._services.journals.get(journal_id):
                    listener.look_at(field)
                else:
                    for partition in self._partitions():
                        partition.journal_changed(journal_id)
            case ["cancel", conversation]:
                self._cancel([conversation])
            case ["limit", limit, key]:
                self.limiter.look_again(f"{limit}:{key}")
            case ["outbox", target] if self._rounds:
                self._rounds.look_at(int(target))
            case ["timers"]:
                self._timers.expect(0)
            case ["clock", skew_ms]:
                self._skip_ahead(int(skew_ms))
            case ["roster"]:
                self._rebalance()
            case ["directory"]:
                self.tasks.spawn(self._catalog.refresh())

    def _look_at_everything(self) -> None:
        for listener in list(self._services.journals.values()):
            listener.look_at_everything()
        for partition in self._partitions():
            partition.signals_missed()
        self.limiter.look_again()
        self.tasks.spawn(self._load_cancels())
        if self._rounds:
            self._rounds.look_at_everything()

    def _on_workers(self, workers: set[str]) -> None:
        if self._rounds:
            self._rounds.share_with(workers)

    def _on_directory_change(self) -> None:
        if self._catalog.generation != self._generation:
            self.tasks.fail(ServerChanged("Redis has lost the guild."))
        self._rebalance()
        self._reconsider_blocked()

    def _skip_ahead(self, skew_ms: int) -> None:
        self.clock.offset_ms += skew_ms - self.clock.skew_ms
        self.clock.skew_ms = skew_ms
        self._timers.expect(0)
        self._reconsider_blocked()

    async def _load_cancels(self) -> None:
        known = set(self.cancelled)
        stored = await self._services.reads.cancelled_conversations()
        self.cancelled -= known - stored
        self._cancel(stored - known)

    # What concerns every hosted agent

    def _partitions(self) -> Iterator[Partition]:
        return (partition for agent in self.agents.values() for partition in agent.partitions.values())

    def _is_alive(self, worker_id: str) -> bool:
        return worker_id in self._leases.live_workers

    def _pause(self) -> None:
        self._leases.pause_everything()
        if not self._broker.keys.shard:
            self.limiter.hold_as(None)

    def _rebalance(self) -> None:
        self._leases.look_again()

    def _reconsider_blocked(self) -> None:
        for agent in self.agents.values():
            for instance in list(agent.scheduler.blocked):
                instance.reconsider()

    def _cancel(self, conversations: Iterable[str]) -> None:
        self.cancelled |= (news := set(conversations))
        for partition in self._partitions():
            for conversation in news:
                partition.cancel(conversation)

    def _regulate(self) -> None:
        for agent in self.agents.values():
            if agent.read_ahead.throttled:
                agent.read_ahead.regulate()

    async def _sweep(self) -> None:
        """Let go of what has outlived its time: dead letters, cancels and idle instances.

        On the same round it makes up for the timers of crons and limits that format 1 has dropped, and for
        a change of the directory whose maker died before it had updated the mirrors.
        """
        settings = self._settings
        period = min(
            _SWEEP_EVERY, settings.instance_idle / 2, settings.dead_letter_ttl / 2, settings.cancel_ttl / 2
        )
        while True:
            expired, cancels = await self._broker.sweep(milliseconds(settings.dead_letter_ttl))
            if expired:
                self._services.log.warning("Dead letters have expired", count=expired)
            if len(self.cancelled) > 2 * cancels:
                await self._load_cancels()
            for agent in self.agents.values():
                agent.scheduler.evict(idle_before=monotonic() - settings.instance_idle)
            await self._timers.restore_crons()
            if self._broker.keys.shard:
                await if_reachable(self._commons.shards[0], lambda _: self._catalog.catch_up(), period)
            self.limiter.look_again()
            await asyncio.sleep(max(period, 0.01))

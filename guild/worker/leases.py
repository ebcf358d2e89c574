"""Brings the partitions that a worker holds in line with its fair share, and hands over the rest."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from guild.core.directory import WorkerInfo
from guild.handling.run import Run
from guild.outbound.batch import Batch
from guild.streams.link import ServerChanged
from guild.worker.assignment import eligible, fair_shares
from guild.worker.committer import Change
from guild.worker.partition import Partition, lease_field
from guild.worker.scheduler import Scheduler

if TYPE_CHECKING:
    from guild.worker.tenure import Tenure

_FIRST_PATIENCE = 0.25
_UNWIND = 1.0
"""Seconds that an interrupted handler gets to unwind. After that it is left behind, unable to commit."""


class Leases:
    def __init__(self, tenure: "Tenure") -> None:
        self.hosts: dict[str, Scheduler] = {}
        self.satisfied = False
        """Whether the last look found nothing left to claim."""
        self._tenure = tenure
        self._announced: tuple[str, ...] | None = None
        self._handovers: dict[Partition, asyncio.Task[None]] = {}
        self._unwanted: dict[Partition, float] = {}
        """The partitions to give up, each with the time after which its handlers are interrupted."""
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._leaving = False

    def look_again(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.reconcile()

    async def reconcile(self) -> None:
        async with self._lock:
            if not self._leaving:
                await self._update_hosts()
                await self._rebalance()

    async def leave(self) -> None:
        """Start nothing new, let running handlers finish within the grace time, and release everything."""
        self.pause_everything()
        async with self._lock:
            await self._tenure.announce(())
            await self._retire(list(self.hosts.values()))

    async def abandon(self) -> None:
        """Stop every handler now, and commit nothing more."""
        partitions = self.pause_everything()
        await self._stop_handlers(partitions)
        await self._unload(partitions)

    def pause_everything(self) -> list[Partition]:
        """For good: from here on, the worker only gives partitions up."""
        self._leaving = True
        partitions = [partition for host in self.hosts.values() for partition in host.partitions.values()]
        for partition in partitions:
            partition.paused = True
        return partitions

    async def _update_hosts(self) -> None:
        tenure = self._tenure
        directory, hostings = tenure.catalog.directory, tenure.worker.hostings
        wanted = {
            agent: (hosting, directory[agent].partitions)
            for agent, hosting in hostings.items()
            if agent in directory
        }
        await self._retire(
            [
                host
                for agent, host in self.hosts.items()
                if wanted.get(agent) != (host.hosting, host.partition_count)
            ]
        )
        if self._announced != tuple(wanted):
            await tenure.announce(tuple(wanted))
            self._announced = tuple(wanted)
        for agent in wanted.keys() - self.hosts.keys():
            self.hosts[agent] = Scheduler(tenure, *wanted[agent])
            tenure.timers.arm(wanted[agent][0], tenure.start_id)

    async def _retire(self, hosts: list[Scheduler]) -> None:
        deadline = monotonic() + self._tenure.settings.grace
        await asyncio.gather(
            *[self._give_up(each, deadline) for host in hosts for each in host.partitions.values()]
        )
        for host in hosts:
            del self.hosts[host.agent_id]

    def _give_up(self, partition: Partition, deadline: float) -> asyncio.Task[None]:
        self._unwanted[partition] = deadline
        if partition not in self._handovers:
            self._handovers[partition] = self._tenure.spawn(self._hand_over(partition))
        return self._handovers[partition]

    async def _rebalance(self) -> None:
        tenure, me = self._tenure, self._tenure.worker.id
        written, holders = await tenure.broker.roster()
        workers = [WorkerInfo.model_validate_json(each) for each in written]
        wanted: dict[str, tuple[Scheduler, int]] = {}
        self._unwanted.clear()
        for host in self.hosts.values():
            if (info := tenure.catalog.directory.agents.get(host.agent_id)) is None:
                continue
            fields = [lease_field(info.id, number) for number in range(host.partition_count)]
            owners = [holders.get(field) for field in fields]
            for number, planned in enumerate(fair_shares(owners, eligible(info, workers))):
                partition = host.partitions.get(number)
                if partition is None:
                    # A lease from an earlier tenure is taken back, even if only to be released.
                    if me in (planned, owners[number]):
                        wanted[fields[number]] = host, number
                elif owners[number] != me and partition not in self._handovers:
                    raise ServerChanged(f"The lease of {partition.field} has passed to another worker.")
                elif planned != me:
                    self._give_up(partition, math.inf)
        taken = await tenure.broker.claim(worker=me, tenure=tenure.id, fields=list(wanted)) if wanted else []
        self.satisfied = len(taken) == len(wanted)
        if taken:
            await tenure.catalog.refresh()
            self._note_revisions()
            await asyncio.gather(
                *(self._open(*wanted[field], lease, abandoned) for field, lease, abandoned in taken)
            )
            self.look_again()

    def _note_revisions(self) -> None:
        """Newer code can have written a partition's state only before this worker took it."""
        for agent in self._tenure.catalog.directory:
            if host := self.hosts.get(agent.id):
                host.hosting.outdated = agent.revision > self._tenure.worker.spec.revision

    async def _open(self, host: Scheduler, number: int, lease: str, abandoned: bool) -> None:
        partition = host.partitions[number] = Partition(host, number, lease, abandoned=abandoned)
        partition.paused = self._leaving
        await partition.open()

    async def _hand_over(self, partition: Partition) -> None:
        """Pause a partition until none of its handlers runs, and release it.

        Without a deadline, a slow handler is never interrupted. The pause is lifted for the sake of
        the other instances, and tried again, for longer, once that handler has ended.
        """
        patience, paused_at, slow = _FIRST_PATIENCE, 0.0, list[Run]()
        try:
            while (deadline := self._unwanted.get(partition)) is not None:
                now, running = (
                    monotonic(),
                    [each for each in partition.host.working if each.partition is partition],
                )
                if not running or now > deadline:
                    return await self._release(partition)
                if deadline < math.inf:
                    partition.paused = True
                elif not partition.paused and not any(run in slow for each in running if (run := each.run)):
                    partition.paused, paused_at = True, now
                elif partition.paused and now > paused_at + patience:
                    slow = [each.run for each in running if each.run]
                    patience = min(patience * 2, self._tenure.settings.grace)
                    self._resume(partition)
                await asyncio.sleep(0.005 if partition.paused else 0.05)
            self._resume(partition)
        finally:
            del self._handovers[partition]
            self.look_again()

    def _resume(self, partition: Partition) -> None:
        partition.paused = self._leaving
        for instance in list(partition.instances.values()):
            instance.wake()
        partition.host.pump()

    async def _release(self, partition: Partition) -> None:
        partition.paused = True
        await self._stop_handlers([partition])
        await self._unload([partition])
        release = partial(Batch.release, field=partition.field, lease=partition.lease)
        released = self._tenure.committer.commit(Change([release], partition))
        partition.closed = True
        await released
        self._unwanted.pop(partition, None)
        del partition.host.partitions[partition.number]
        partition.host.regulate()

    async def _stop_handlers(self, partitions: Iterable[Partition]) -> None:
        tasks = []
        for partition in partitions:
            if partition.feed:
                self._tenure.follower.drop(partition.feed)
                partition.feed = None
            for instance in partition.instances.values():
                instance.stop()
                tasks += [instance.task] if instance.task else []
        if tasks and (stuck := (await asyncio.wait(tasks, timeout=_UNWIND))[1]):
            self._tenure.log.warning("Some handlers ignore being cancelled", count=len(stuck))
            for task in stuck:
                task.cancel()

    async def _unload(self, partitions: Iterable[Partition]) -> None:
        instances = [instance for partition in partitions for instance in partition.instances.values()]
        closing = deque(instance.actor for instance in instances if instance.actor.needs_closing)

        async def close_some() -> None:
            while closing:
                await closing.popleft().close(self._tenure.log)

        await asyncio.gather(*(close_some() for _ in range(min(len(closing), 100))))

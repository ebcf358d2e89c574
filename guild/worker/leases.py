"""Brings the agents and partitions that a worker holds in line with its fair share."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from guild.core.directory import WorkerInfo
from guild.outbound.catalog import Catalog
from guild.outbound.declarations import Hosting
from guild.streams.broker import Broker
from guild.streams.link import ServerChanged
from guild.worker.assignment import eligible, fair_shares
from guild.worker.handovers import Handovers
from guild.worker.hosted_agent import HostedAgent
from guild.worker.partitions.inbox import lease_field
from guild.worker.partitions.partition import Partition
from guild.worker.roster import RosterEntry


class Leases:
    def __init__(
        self,
        broker: Broker,
        catalog: Catalog,
        roster: RosterEntry,
        handovers: Handovers,
        hostings: Mapping[str, Hosting],
        host: Callable[[Hosting, int], HostedAgent],
        on_workers: Callable[[set[str]], None],
    ) -> None:
        """`hostings` has all that the worker could run. `host` sets one up, given its count of partitions.

        `on_workers` gets the live workers after each look at the roster.
        """
        self.agents: dict[str, HostedAgent] = {}
        self.live_workers = {roster.worker_id}
        """Those on the roster at the last look."""
        self.satisfied = False
        """Whether the last look found nothing left to claim."""
        self._broker = broker
        self._catalog = catalog
        self._roster = roster
        self._handovers = handovers
        self._hostings = hostings
        self._host = host
        self._on_workers = on_workers
        self._announced: tuple[str, ...] | None = None
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()

    def look_again(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await self.reconcile()

    async def reconcile(self) -> None:
        async with self._lock:
            if not self._handovers.leaving:
                await self._update_agents()
                await self._rebalance()

    async def leave(self) -> None:
        """Start nothing new, let running handlers finish within the grace time, and release everything."""
        self.pause_everything()
        async with self._lock:
            await self._roster.announce(())
            await self._retire(list(self.agents.values()))

    async def abandon(self) -> None:
        """Stop every handler now, and commit nothing more."""
        try:
            await self._handovers.stop(self.pause_everything())
        finally:
            for agent in self.agents.values():
                agent.close()

    def pause_everything(self) -> list[Partition]:
        """This is for good: from here on, the worker only gives partitions up."""
        self._handovers.leaving = True
        partitions = [partition for agent in self.agents.values() for partition in agent.partitions.values()]
        for partition in partitions:
            partition.inbox.paused = True
        return partitions

    async def _update_agents(self) -> None:
        directory = self._catalog.directory
        wanted = {
            agent_id: (hosting, directory[agent_id].partitions)
            for agent_id, hosting in self._hostings.items()
            if agent_id in directory
        }
        await self._retire(
            [
                each
                for each in self.agents.values()
                if wanted.get(each.id) != (each.hosting, each.partition_count)
            ]
        )
        if self._announced != tuple(wanted):
            await self._roster.announce(tuple(wanted))
            self._announced = tuple(wanted)
        for agent_id in wanted.keys() - self.agents.keys():
            self.agents[agent_id] = self._host(*wanted[agent_id])

    async def _retire(self, agents: list[HostedAgent]) -> None:
        deadline = monotonic() + self._catalog.settings.grace
        await asyncio.gather(
            *[
                self._handovers.start(agent, each, deadline)
                for agent in agents
                for each in agent.partitions.values()
            ]
        )
        for agent in agents:
            self.agents.pop(agent.id).close()

    async def _rebalance(self) -> None:
        me = self._roster.worker_id
        written, holders = await self._broker.roster()
        workers = [WorkerInfo.model_validate_json(each) for each in written]
        self.live_workers = {me, *(worker.id for worker in workers)}
        self._on_workers(self.live_workers)
        wanted: dict[str, tuple[HostedAgent, int]] = {}
        self._handovers.call_off_all()
        for agent in self.agents.values():
            if (info := self._catalog.directory.agents.get(agent.id)) is None:
                continue
            fields = [lease_field(info.id, number) for number in range(agent.partition_count)]
            owners = [holders.get(field) for field in fields]
            for number, planned in enumerate(fair_shares(owners, eligible(info, workers))):
                partition = agent.partitions.get(number)
                if partition is None:
                    # A lease from an earlier tenure is taken back, even if only to be released.
                    if me in (planned, owners[number]):
                        wanted[fields[number]] = agent, number
                elif owners[number] != me and partition not in self._handovers:
                    raise ServerChanged(f"The lease of {fields[number]} has passed to another worker.")
                elif planned != me:
                    self._handovers.start(agent, partition)
        taken = (
            await self._broker.claim(worker=me, tenure=self._roster.tenure_id, fields=list(wanted))
            if wanted
            else []
        )
        self.satisfied = len(taken) == len(wanted)
        if taken:
            await self._catalog.refresh()
            self._note_revisions()
            await asyncio.gather(
                *(self._open(*wanted[field], lease, abandoned) for field, lease, abandoned in taken)
            )
            self.look_again()

    def _note_revisions(self) -> None:
        """Newer code can have written a partition's state only before this worker took it."""
        for info in self._catalog.directory:
            if agent := self.agents.get(info.id):
                agent.hosting.outdated = info.revision > self._roster.revision

    async def _open(self, agent: HostedAgent, number: int, lease: str, abandoned: bool) -> None:
        partition = agent.add_partition(number, lease, abandoned=abandoned)
        partition.inbox.paused = self._handovers.leaving
        await partition.open()

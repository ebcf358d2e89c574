"""Gives partitions up: waits until none of a partition's handlers runs, and then releases its lease."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from guild.handling.run import Run
from guild.outbound.batch import Batch
from guild.worker.hosted_agent import HostedAgent
from guild.worker.partitions.commits import Change
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.partition import Partition
from guild.worker.tasks import TaskScope

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_FIRST_PATIENCE = 0.25
_UNWIND = 1.0
"""Seconds that an interrupted handler gets to unwind. After that it is left behind, unable to commit."""


class Handovers:
    def __init__(
        self,
        committer: Committer,
        tasks: TaskScope,
        grace: float,
        log: "FilteringBoundLogger",
        on_ended: Callable[[], None],
    ) -> None:
        self.leaving = False
        """Once set, a paused partition stays paused."""
        self._committer = committer
        self._tasks = tasks
        self._grace = grace
        self._log = log
        self._on_ended = on_ended
        self._running: dict[Partition, asyncio.Task[None]] = {}
        self._deadlines: dict[Partition, float] = {}
        """The partitions to give up, each with the time after which its handlers are interrupted."""

    def __contains__(self, partition: Partition) -> bool:
        return partition in self._running

    def start(
        self, agent: HostedAgent, partition: Partition, deadline: float = math.inf
    ) -> asyncio.Task[None]:
        self._deadlines[partition] = deadline
        if partition not in self._running:
            self._running[partition] = self._tasks.spawn(self._hand_over(agent, partition))
        return self._running[partition]

    def call_off_all(self) -> None:
        """A handover that is not started again before it next looks gives its partition back."""
        self._deadlines.clear()

    async def stop(self, partitions: Sequence[Partition]) -> None:
        """Interrupt the partitions' handlers now, and close their agents."""
        tasks = [task for partition in partitions for task in partition.stop()]
        if tasks and (stuck := (await asyncio.wait(tasks, timeout=_UNWIND))[1]):
            self._log.warning("Some handlers ignore being cancelled", count=len(stuck))
            for task in stuck:
                task.cancel()
        await self._close_agents(partitions)

    async def _hand_over(self, agent: HostedAgent, partition: Partition) -> None:
        """Without a deadline, a slow handler is never interrupted.

        The pause is then lifted for the sake of the other instances, and is tried again, for longer, once
        that handler has ended.
        """
        inbox, patience, paused_at, slow = partition.inbox, _FIRST_PATIENCE, 0.0, list[Run]()
        try:
            while (deadline := self._deadlines.get(partition)) is not None:
                now, working = monotonic(), partition.working()
                if not working or now > deadline:
                    return await self._release(agent, partition)
                if deadline < math.inf:
                    inbox.paused = True
                elif not inbox.paused and not any(each.run in slow for each in working):
                    inbox.paused, paused_at = True, now
                elif inbox.paused and now > paused_at + patience:
                    slow = [each.run for each in working if each.run]
                    patience = min(patience * 2, self._grace)
                    self._resume(partition)
                await asyncio.sleep(0.005 if inbox.paused else 0.05)
            self._resume(partition)
        finally:
            del self._running[partition]
            self._on_ended()

    def _resume(self, partition: Partition) -> None:
        if not self.leaving:
            partition.resume()

    async def _release(self, agent: HostedAgent, partition: Partition) -> None:
        inbox = partition.inbox
        inbox.paused = True
        await self.stop([partition])
        release = partial(Batch.release, field=inbox.field, lease=inbox.lease)
        released = self._committer.commit(Change([release], inbox))
        inbox.closed = True
        await released
        self._deadlines.pop(partition, None)
        agent.remove_partition(partition)

    async def _close_agents(self, partitions: Iterable[Partition]) -> None:
        instances = [instance for partition in partitions for instance in partition.instances.values()]
        closing = deque(instance.actor for instance in instances if instance.actor.needs_closing)

        async def close_some() -> None:
            while closing:
                await closing.popleft().close(self._log)

        await asyncio.gather(*(close_some() for _ in range(min(len(closing), 100))))

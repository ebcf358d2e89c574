"""One agent in one worker: which of its instances run, how far it reads ahead, and what stays loaded."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING

from guild.outbound.declarations import Hosting
from guild.worker.instance import Instance
from guild.worker.partition import Partition

if TYPE_CHECKING:
    from guild.worker.tenure import Tenure

_ENOUGH_READY = 128
_MOST_SPILLED = 2_000_000
_TIMEOUT_CHECK = 0.05


class Scheduler:
    def __init__(self, tenure: "Tenure", hosting: Hosting, partition_count: int) -> None:
        self.tenure = tenure
        self.hosting = hosting
        self.blueprint = hosting.blueprint
        self.agent_id = hosting.spec.id
        self.stateful = bool(self.blueprint.state_class or self.blueprint.custom_state)
        self.partition_count = partition_count
        self.partitions: dict[int, Partition] = {}
        self.working: set[Instance] = set()
        """The instances that hold one of the `concurrency` slots."""
        self.ready: deque[Instance] = deque()
        """Those that want one."""
        self.blocked: set[Instance] = set()
        """Those whose message waits: in the journal, for a retry, or for a newer worker."""
        self.idle: OrderedDict[Instance, float] = OrderedDict()
        """Those with nothing to do or to commit, and since when, oldest first."""
        self.last_to_run = ""
        """The address of the instance that last started a handler."""
        self.loading = 0
        self.throttled = False
        self._concurrency = hosting.spec.concurrency or tenure.settings.concurrency
        self._timeout_check: asyncio.TimerHandle | None = None

    def instances(self) -> Iterator[Instance]:
        return (
            instance for partition in self.partitions.values() for instance in partition.instances.values()
        )

    def pump(self) -> None:
        """Give the free slots to those that have waited longest."""
        ready, working = self.ready, self.working
        while ready and len(working) < self._concurrency:
            ready.popleft().take_turn()
        if working and self._timeout_check is None:
            self._timeout_check = self.tenure.loop.call_later(_TIMEOUT_CHECK, self._check_timeouts)
        if self.throttled and not ready:
            self.regulate()

    def room(self) -> tuple[int, int]:
        """What is left of the read-ahead, in messages and in bytes."""
        settings = self.tenure.settings
        room, room_bytes = settings.read_ahead, settings.read_ahead_bytes
        for partition in self.partitions.values():
            room -= partition.held
            room_bytes -= partition.held_bytes
        return room, room_bytes

    def regulate(self) -> None:
        """Read while the read-ahead is under half full, or while what fills it cannot be worked on.

        In the second case, messages for instances that already have some are remembered by position
        only. That is how the keys behind a flooded one keep moving.
        """
        settings = self.tenure.settings
        room, room_bytes = self.room()
        read = len(self.blocked) < settings.max_waiting and (
            (room * 2 > settings.read_ahead and room_bytes * 2 > settings.read_ahead_bytes)
            or (
                len(self.ready) + self.loading < (_ENOUGH_READY if room_bytes > 0 else 1)
                and len(self.tenure.committer.queue) * 2 < settings.read_ahead
                and sum(partition.spilled for partition in self.partitions.values()) < _MOST_SPILLED
            )
        )
        if read and not self.throttled:
            return
        self.throttled = not read
        for partition in self.partitions.values():
            if partition.feed and read:
                self.tenure.follower.resume(partition.feed)
            elif partition.feed:
                partition.feed.paused = True

    def evict(self, idle_before: float = 0) -> None:
        """Unload the instances that are over the limit, and those idle since before this time."""
        idle, most = self.idle, self.tenure.settings.max_instances
        while idle and (len(idle) > most or next(iter(idle.values())) < idle_before):
            idle.popitem(last=False)[0].evict()

    def _check_timeouts(self) -> None:
        """One timer serves all running handlers, where one each would cost more than most handlers do."""
        self._timeout_check, now = None, monotonic()
        for instance in list(self.working):
            if instance.run and instance.run.deadline < now:
                instance.run.interrupt("timeout")
        self.pump()

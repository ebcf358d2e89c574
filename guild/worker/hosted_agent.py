"""One agent in one worker: the partitions that it holds, and what their instances share."""

from guild.streams.follower import Follower
from guild.streams.keys import Keys
from guild.worker.partitions.inbox import Inbox
from guild.worker.partitions.instance import Collaborators
from guild.worker.partitions.partition import Partition
from guild.worker.partitions.poison import SUSPECTS
from guild.worker.tasks import TaskScope


class HostedAgent:
    def __init__(
        self, shared: Collaborators, partition_count: int, keys: Keys, follower: Follower, tasks: TaskScope
    ) -> None:
        self.id = shared.hosting.spec.id
        self.hosting = shared.hosting
        self.scheduler = shared.scheduler
        self.read_ahead = shared.read_ahead
        self.partition_count = partition_count
        self.partitions: dict[int, Partition] = {}
        self._shared = shared
        self._keys = keys
        self._tasks = tasks
        self._follower = follower

    def add_partition(self, number: int, lease: str, *, abandoned: bool) -> Partition:
        """It is `abandoned` if its last owner went without releasing it."""
        inbox = Inbox(self._keys, self.id, number, lease, self._shared.services)
        inbox.suspects = SUSPECTS if abandoned else 0
        self.read_ahead.inboxes.append(inbox)
        self.partitions[number] = Partition(inbox, self._shared, self._follower, self._tasks.spawn)
        return self.partitions[number]

    def close(self) -> None:
        """Take its instances out of the scheduler, which outlives the tenure."""
        self.read_ahead.close()
        for partition in self.partitions.values():
            for instance in partition.instances.values():
                self.scheduler.forget(instance)
                self._shared.waiters.discard(instance)
        self.scheduler.fill_slots()

    def remove_partition(self, partition: Partition) -> None:
        del self.partitions[partition.inbox.number]
        self.read_ahead.inboxes.remove(partition.inbox)
        self.read_ahead.regulate()

"""A worker's share of the carrying of one shard's outboxes.

Each outbox falls to one of the shard's live workers, so that no work is done twice. Nothing else depends on
that, since a courier needs no lease. A commit signals when it writes to an empty outbox, so nothing polls.
"""

from guild.core.ids import derive_id
from guild.outbound.courier import Courier
from guild.streams.broker import Broker
from guild.streams.commands import outboxes
from guild.worker.tasks import TaskScope


class Rounds:
    def __init__(self, courier: Courier, broker: Broker, worker_id: str, tasks: TaskScope) -> None:
        self._courier = courier
        self._broker = broker
        self._source = broker.keys.shard
        self._worker_id = worker_id
        self._tasks = tasks
        self._workers: set[str] = set()
        self._mine: set[int] = set()
        self._wanted: set[int] = set()
        self._under_way: set[int] = set()

    def share_with(self, workers: set[str]) -> None:
        """Take this worker's share. All of a shard's workers give each outbox to the same one."""
        if workers != self._workers:
            self._workers, source = workers, self._source
            self._mine = {
                target
                for target in range(self._broker.keys.shards)
                if max(workers, key=lambda each: derive_id(f"{source} {target} {each}")) == self._worker_id
            }
            self.look_at_everything()

    def look_at_everything(self) -> None:
        self._tasks.spawn(self._look_at_everything())

    def look_at(self, target: int) -> None:
        if target in self._mine:
            self._wanted.add(target)
            if target not in self._under_way:
                self._under_way.add(target)
                self._tasks.spawn(self._carry_until_empty(target))

    async def _look_at_everything(self) -> None:
        for target in (await outboxes.sizes(self._broker)).by_target:
            self.look_at(target)

    async def _carry_until_empty(self, target: int) -> None:
        while target in self._wanted and target in self._mine:
            self._wanted.remove(target)
            if await self._courier.persevere(self._source, target):
                self._wanted.add(target)
        self._under_way.remove(target)

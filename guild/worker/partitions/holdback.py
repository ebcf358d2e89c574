"""Bounds a shard's outboxes, by keeping back the changes that would add to one that is full.

An instance's later changes wait behind the one that is kept back, and everybody else's pass it. Those that
wait count against their agent's read-ahead, so in the end that agent's inboxes fill up, and senders notice.
"""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from guild.outbound.batch import Batch
from guild.streams.broker import Broker
from guild.streams.commands import outboxes
from guild.worker.partitions.commits import Change, ChangeListener

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

LOOK_EVERY = 0.1


class Holdback:
    def __init__(self, broker: Broker, most_bytes: int, log: "FilteringBoundLogger") -> None:
        self._broker = broker
        self._most_bytes = most_bytes
        self._log = log
        self._full: set[int] = set()
        self._looked_at = 0.0
        self._added = most_bytes
        """About how many bytes have gone into the outboxes since the last look."""

    def note(self, committed: Batch) -> None:
        self._added += committed.size if committed.forwarded else 0

    async def passing(self, queue: Sequence[Change], new_batch: Callable[[], Batch]) -> Sequence[Change]:
        """The changes that may be committed now."""
        due = (self._added or self._full) and monotonic() - self._looked_at > LOOK_EVERY
        if due or self._added >= self._most_bytes:
            await self._look()
        if not self._full:
            return queue
        held, passing = set[ChangeListener](), []
        for change in queue:
            # The changes of a partition that is being given up must be in Redis before its release.
            may_wait = not (change.inbox and change.inbox.closed)
            if may_wait and change.listener and (change.listener in held or self._adds(change, new_batch)):
                held.add(change.listener)
            else:
                passing.append(change)
        return passing

    async def _look(self) -> None:
        sizes = (await outboxes.sizes(self._broker)).by_target
        full = {target for target, size in sizes.items() if size >= self._most_bytes}
        for target in full - self._full:
            self._log.warning("Handlers that send to a shard wait, since its outbox is full", to_shard=target)
        self._full, self._added, self._looked_at = full, 0, monotonic()

    def _adds(self, change: Change, new_batch: Callable[[], Batch]) -> bool:
        if change.targets is None:
            trial = new_batch()
            for effect in change.effects:
                effect(trial)
            change.targets = trial.targets
        return not self._full.isdisjoint(change.targets)

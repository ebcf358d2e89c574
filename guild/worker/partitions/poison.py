"""Finds a poison message, one that kills its process, without blaming those that ran beside it.

After a worker has died, the first messages that it left are marked in Redis before they run, and the
mark is cleared when they end or wait. Each mark that stays counts as a crash. All that were running
share the first crashes. After those, marked messages run one at a time.

A mark also stays when Redis goes away in mid-run. That is no crash, so a mark names its worker, and does
not count while that worker lives.
"""

import asyncio
from collections.abc import Callable

from guild.handling.failures import PoisonMessage
from guild.handling.mailbox import Delivery
from guild.worker.partitions.commits import Change, save_progress
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.inbox import Inbox

SUSPECTS = 256
"""How many of the messages that a dead worker left in a partition are marked."""

_SHARED_CRASHES = 2


class PoisonDetector:
    """One serves a whole tenure."""

    def __init__(
        self,
        committer: Committer,
        max_crashes: int,
        worker_id: str,
        is_alive: Callable[[str], bool],
        alone: asyncio.Lock,
    ) -> None:
        self.committer = committer
        self.max_crashes = max_crashes
        self.worker_id = worker_id
        self.is_alive = is_alive
        self.alone = alone
        self.running_alone: CrashMark | None = None

    def close(self) -> None:
        if self.running_alone:
            self.running_alone.let_others_run()

    def mark_for(self, delivery: Delivery, inbox: Inbox) -> "CrashMark | None":
        """The mark that a run of this message needs, if it is a suspect."""
        crashed = delivery.progress and delivery.progress.crashes
        left_behind = inbox.suspects > 0 and delivery.arrived_ms <= inbox.taken_at_ms
        return CrashMark(delivery, inbox, self) if crashed or left_behind else None


class CrashMark:
    def __init__(self, delivery: Delivery, inbox: Inbox, detector: PoisonDetector) -> None:
        self._delivery = delivery
        self._inbox = inbox
        self._detector = detector
        self._marked = False

    async def set(self) -> None:
        """Returns once Redis has the mark. Raises `PoisonMessage` if there have been too many crashes."""
        progress = self._delivery.track()
        dead = [worker for worker in progress.marked_by if not self._detector.is_alive(worker)]
        progress.crashes -= len(progress.marked_by) - len(dead)
        progress.marked_by = dead
        if progress.crashes >= _SHARED_CRASHES + self._detector.max_crashes:
            raise PoisonMessage(
                f"The worker's process died {progress.crashes} times while it handled this message."
            )
        if progress.crashes >= _SHARED_CRASHES:
            await self._detector.alone.acquire()
            self._detector.running_alone = self
        if self._inbox.suspects and not progress.journal:
            self._inbox.suspects -= 1
        progress.crashes += 1
        progress.marked_by.append(self._detector.worker_id)
        self._marked = True
        await self._detector.committer.commit(self._change())

    def let_others_run(self) -> None:
        if self._detector.running_alone is self:
            self._detector.running_alone = None
            self._detector.alone.release()

    def clear(self) -> None:
        """For a message that has not killed the worker, and is not finished either."""
        self.let_others_run()
        if self._marked:
            progress = self._delivery.track()
            progress.crashes, progress.marked_by, self._marked = 0, [], False
            self._detector.committer.add(self._change())

    def _change(self) -> Change:
        return Change([save_progress(self._inbox, self._delivery)], self._inbox)

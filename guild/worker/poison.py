"""Finds a poison message, one that kills its process, without blaming those that ran beside it.

After a worker has died, the first messages that it left are marked in Redis before they run, and the
mark is cleared when they end or wait. Each mark that stays counts as a crash. All that were running
share the first crashes. After those, marked messages run one at a time.
"""

import asyncio

from guild.handling.failures import PoisonMessage
from guild.handling.mailbox import Delivery
from guild.worker.committer import Change, Committer, save_progress
from guild.worker.inbox import Inbox

SUSPECTS = 256
"""How many of the messages that a dead worker left in a partition are marked."""

_SHARED_CRASHES = 2


def is_suspect(delivery: Delivery, inbox: Inbox) -> bool:
    if delivery.progress and delivery.progress.crashes:
        return True
    return inbox.suspects > 0 and delivery.arrived_ms <= inbox.taken_at_ms


class CrashMark:
    """The mark on one run of a suspect."""

    def __init__(
        self, delivery: Delivery, inbox: Inbox, committer: Committer, alone: asyncio.Lock, max_crashes: int
    ) -> None:
        """`alone` is the worker's one lock for suspects that must run by themselves."""
        self._delivery = delivery
        self._inbox = inbox
        self._committer = committer
        self._alone = alone
        self._max_crashes = max_crashes
        self._marked = self._locked = False

    async def set(self) -> None:
        """Returns once Redis has the mark. Raises `PoisonMessage` if there have been too many crashes."""
        progress = self._delivery.track()
        if progress.crashes >= _SHARED_CRASHES + self._max_crashes:
            raise PoisonMessage(
                f"The worker's process died {progress.crashes} times while it handled this message."
            )
        if progress.crashes >= _SHARED_CRASHES:
            await self._alone.acquire()
            self._locked = True
        if self._inbox.suspects and not progress.journal:
            self._inbox.suspects -= 1
        progress.crashes += 1
        self._marked = True
        await self._committer.commit(self._change())

    def let_others_run(self) -> None:
        if self._locked:
            self._locked = False
            self._alone.release()

    def clear(self) -> None:
        """For a message that has not killed the worker, and is not finished either."""
        self.let_others_run()
        if self._marked:
            self._delivery.track().crashes, self._marked = 0, False
            self._committer.add(self._change())

    def _change(self) -> Change:
        return Change([save_progress(self._inbox, self._delivery)], self._inbox)

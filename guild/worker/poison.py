"""Finds the message that kills its process, without blaming those that ran beside it.

After a worker has died, the first messages that it left are marked in Redis before they run, and the
mark is taken off when they end or wait. Marks that stay are deaths. All that were running share the
first ones; after those, the marked run one at a time.
"""

from typing import TYPE_CHECKING

from guild.core.errors import GuildError
from guild.worker.committer import Change

if TYPE_CHECKING:
    from guild.handling.run import Run

_SHARED_DEATHS = 2


class KillsItsWorker(GuildError):
    pass


class Suspicion:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._marked = self._alone = False

    @staticmethod
    def falls_on(run: "Run") -> bool:
        delivery, partition = run.delivery, run.instance.partition
        if delivery.progress and delivery.progress.crashes:
            return True
        return partition.suspects > 0 and delivery.arrived_ms <= partition.taken_at_ms

    async def mark(self) -> None:
        tenure, partition = self._run.tenure, self._run.instance.partition
        progress = self._run.delivery.track()
        if progress.crashes >= _SHARED_DEATHS + tenure.settings.max_crashes:
            raise KillsItsWorker(
                f"The worker's process died {progress.crashes} times while it handled this message."
            )
        if progress.crashes >= _SHARED_DEATHS:
            await tenure.solitary.acquire()
            self._alone = True
        if partition.suspects and not progress.journal:
            partition.suspects -= 1
        progress.crashes += 1
        self._marked = True
        await tenure.committer.commit(Change([self._run.save_progress()], partition))

    def let_others_run(self) -> None:
        if self._alone:
            self._alone = False
            self._run.tenure.solitary.release()

    def acquit(self) -> None:
        """For a message that has not killed the worker, and is not finished either."""
        self.let_others_run()
        if self._marked:
            self._run.delivery.track().crashes, self._marked = 0, False
            self._run.tenure.committer.add(Change([self._run.save_progress()], self._run.instance.partition))

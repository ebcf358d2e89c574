"""Makes the commits, which `commits.py` builds. One script call takes all that handlers have
finished, while the next ones run.

The committer knows a change only as data, and a listener with two callbacks. Invariants:
- Changes reach Redis in the order they were queued, and one batch is in flight at a time. Only those
  of different instances can pass each other, while an outbox is full.
- An instance's next handler may build on a change that is still queued. So a change is never
  dropped alone: those of the same instance behind it are refused with it.
- Redis refuses a batch whole. If the refusal means that this worker's view is wrong, `run` raises.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from guild.handling.observer import Observer
from guild.outbound.batch import Batch
from guild.outbound.catalog import Catalog
from guild.outbound.forwarding import batch_class_for
from guild.streams.connect.refusals import wrong_type
from guild.streams.keys import Keys
from guild.streams.link import ServerChanged
from guild.streams.pipeline import settle
from guild.streams.writer import Writer
from guild.worker.partitions.commits import Change, ChangeListener, build_commit
from guild.worker.partitions.holdback import LOOK_EVERY, Holdback

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Committer:
    def __init__(
        self,
        writer: Writer,
        keys: Keys,
        catalog: Catalog,
        observer: Observer | None,
        log: "FilteringBoundLogger",
        *,
        holdback: Holdback | None,
        on_batch: Callable[[], None],
        on_cancelled: Callable[[set[str]], None],
    ) -> None:
        """`on_batch` follows each commit. `on_cancelled` gets the conversations that Redis refused."""
        self.queue: list[Change] = []
        self.stalled = False
        """Whether it is waiting for an operator to mend a key."""
        self._broken: dict[str, str] = {}
        self._log = log
        self._writer = writer
        self._keys = keys
        self._catalog = catalog
        self._observer = observer
        self._batch_class = (observer and observer.batch_class) or batch_class_for(keys)
        self._holdback = holdback
        self._on_batch = on_batch
        self._on_cancelled = on_cancelled
        self._wanted = asyncio.Event()

    def add(self, change: Change) -> bool:
        """Queue a change. One for a partition that is being released is dropped, which gives False."""
        if change.inbox and change.inbox.closed:
            return False
        if self._holdback or not self.queue:
            self._wanted.set()
        self.queue.append(change)
        return True

    def commit(self, change: Change) -> asyncio.Future[list[str]]:
        """Queue a change, and tell when it and all before it are in Redis."""
        change.done = asyncio.get_running_loop().create_future()
        self.add(change)
        return change.done

    async def drain(self) -> None:
        if self.queue:
            await self.commit(Change())

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            while self.queue:
                await self._commit_some()

    def _new_batch(self) -> Batch:
        return self._batch_class(self._keys, self._catalog.directory, self._catalog.settings, strict=False)

    async def _commit_some(self) -> None:
        catalog, observer, holdback = self._catalog, self._observer, self._holdback
        self._wanted.clear()
        changes = await holdback.passing(self.queue, self._new_batch) if holdback else self.queue
        if not changes:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY):
                    await self._wanted.wait()
            return
        batch = self._new_batch()
        batch.broken = self._broken
        count, fences, conversations = build_commit(changes, batch)
        status, details = await self._writer.commit(
            batch, catalog.version, fences=fences, conversations=conversations
        )
        if status == "ok":
            if observer:
                observer.committed(batch, details)
            if holdback:
                holdback.note(batch)
            committed, self._broken, self.stalled = changes[:count], {}, False
            if changes is self.queue:
                del self.queue[:count]
            else:
                gone = set(committed)
                self.queue = [change for change in self.queue if change not in gone]
            self._confirm(committed, details)
        elif status == "stale":
            await catalog.refresh()
        elif status == "cancelled":
            self._refuse(set(details))
        elif status == "wrongtype":
            await self._work_around(details[0], wrong_type(*details))
        else:
            raise ServerChanged(f"A commit was refused: {status} {' '.join(details)}.")

    async def _work_around(self, key: str, problem: str) -> None:
        """Messages for a broken inbox become dead letters. Any other key must be mended first."""
        if self._keys.agent_of_inbox(key) and key not in self._broken:
            self._broken[key] = problem
            self._log.error("Messages for an inbox become dead letters", why=problem)
            return
        if not self.stalled:
            self.stalled = True
            self._log.error("Cannot commit; trying again every second", why=problem)
        self._broken = {}
        await asyncio.sleep(1)

    def _confirm(self, changes: Sequence[Change], failed_guards: list[str]) -> None:
        for change in changes:
            if change.removes and change.inbox:
                change.inbox.let_go(change.removes)
            elif change.batched and change.inbox:
                for delivery in change.batched:
                    change.inbox.let_go(delivery)
            if change.listener:
                change.listener.committed()
            if change.done:
                settle(change.done, failed_guards)
        self._on_batch()

    def _refuse(self, cancelled: set[str]) -> None:
        """Take back what handlers did in conversations that were cancelled before it could be committed."""
        refused: dict[ChangeListener, list[Change]] = {}
        kept = []
        for change in self.queue:
            conversations = {change.conversation, *(each.head["conv"] for each in change.batched)}
            if change.listener and (change.listener in refused or conversations & cancelled):
                refused.setdefault(change.listener, []).append(change)
            else:
                kept.append(change)
        self.queue = kept
        for listener, changes in refused.items():
            listener.refused(changes)
        self._on_cancelled(cancelled)

"""Builds the commits. One script call takes all that handlers have finished, while the next ones run.

The committer knows a change only as data, and a listener with two callbacks. Invariants:
- Changes reach Redis in the order they were queued, and one batch is in flight at a time.
- An instance's next handler may build on a change that is still queued. So a change is never
  dropped alone: those of the same instance behind it are refused with it.
- Redis refuses a batch whole. If the refusal means that this worker's view is wrong, `run` raises.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from guild.core.settings import MIB
from guild.handling.mailbox import Delivery
from guild.handling.observer import Observer
from guild.handling.results import FORGOTTEN
from guild.outbound.batch import Batch, Effect
from guild.outbound.catalog import Catalog
from guild.outbound.removal import remove_instance
from guild.streams.broker import entry_order
from guild.streams.connect.refusals import wrong_type
from guild.streams.keys import Keys
from guild.streams.link import ServerChanged
from guild.streams.pipeline import settle
from guild.streams.writer import Fence, Writer
from guild.worker.partitions.inbox import Inbox

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_MOST_CHANGES, _MOST_BYTES = 2048, 4 * MIB


class ChangeListener(Protocol):
    def committed(self) -> None: ...

    def refused(self, changes: "list[Change]") -> None:
        """Gets a change that cannot be committed, and all its later ones."""


@dataclass(eq=False, slots=True)
class Change:
    """Writes that belong together."""

    effects: Sequence[Effect] = ()
    inbox: Inbox | None = None
    """Its partition's lease must still be held."""
    conversation: str | None = None
    """It must not have been cancelled."""
    listener: ChangeListener | None = None
    """Set when later changes of the same listener build on this one."""
    removes: Delivery | None = None
    key: str = ""
    """The instance that `state` belongs to."""
    state: bytes | None = None
    state_before: bytes | None = None
    row: tuple[Any, ...] | None = None
    """For the handled log, in the order of its `LOG_COLUMNS`."""
    done: asyncio.Future[list[str]] | None = None
    """Gets the batch's failed guards."""


class Committer:
    def __init__(
        self,
        writer: Writer,
        keys: Keys,
        catalog: Catalog,
        observer: Observer | None,
        log: "FilteringBoundLogger",
        *,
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
        self._on_batch = on_batch
        self._on_cancelled = on_cancelled
        self._wanted = asyncio.Event()

    def add(self, change: Change) -> bool:
        """Queue a change. One for a partition that is being released is dropped, which gives False."""
        if change.inbox and change.inbox.closed:
            return False
        if not self.queue:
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

    async def _commit_some(self) -> None:
        catalog, observer = self._catalog, self._observer
        batch_class = observer.batch_class if observer else Batch
        batch = batch_class(self._keys, catalog.directory, catalog.settings, strict=False)
        batch.broken = self._broken
        count, fences, conversations = build_commit(self.queue, batch)
        status, details = await self._writer.commit(
            batch, catalog.version, fences=fences, conversations=conversations
        )
        if status == "ok":
            if observer:
                observer.committed(batch, details)
            changes, self.queue, self._broken, self.stalled = (
                self.queue[:count],
                self.queue[count:],
                {},
                False,
            )
            self._confirm(changes, details)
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

    def _confirm(self, changes: list[Change], failed_guards: list[str]) -> None:
        for change in changes:
            if change.removes and change.inbox:
                change.inbox.let_go(change.removes)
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
            if change.listener and (change.listener in refused or change.conversation in cancelled):
                refused.setdefault(change.listener, []).append(change)
            else:
                kept.append(change)
        self.queue = kept
        for listener, changes in refused.items():
            listener.refused(changes)
        self._on_cancelled(cancelled)


def build_commit(changes: Sequence[Change], batch: Batch) -> tuple[int, list[Fence], set[str]]:
    """Write the first changes into a batch.

    Returns how many fitted, and what Redis must check first: the fences, and the conversations.
    """
    removed: defaultdict[Inbox, list[bytes]] = defaultdict(list)
    states: defaultdict[Inbox, dict[str, bytes]] = defaultdict(dict)
    conversations, rows, count = set(), [], 0
    for change in changes:
        for effect in change.effects:
            effect(batch)
        if inbox := change.inbox:
            entry_ids = removed[inbox]
            if delivery := change.removes:
                entry_ids.append(delivery.entry_id)
                if delivery.progress:
                    batch.drop(inbox.progress_key, delivery.entry_id)
            if change.state == FORGOTTEN:
                states[inbox].pop(change.key, None)
                remove_instance(inbox.agent_id, inbox.number, change.key, batch)
            elif change.state is not None:
                states[inbox][change.key] = change.state
                batch.size += len(change.state)
        if change.conversation:
            conversations.add(change.conversation)
        if change.row:
            rows.append(change.row)
        count += 1
        if count == _MOST_CHANGES or batch.size > _MOST_BYTES:
            break

    for inbox, entry_ids in removed.items():
        batch.remove_entries(inbox.stream, entry_ids)
    for inbox, by_key in states.items():
        batch.put(inbox.state_key, *[part for item in by_key.items() for part in item])
    if rows:
        batch.log(len(rows), batch.settings.handled_log_length, orjson.dumps(rows))
        for (agent, outcome), number in Counter([row[:2] for row in rows]).items():
            batch.count(f"{agent}:{outcome}", number)
    batch.seal()
    return count, [_fence(inbox, entry_ids) for inbox, entry_ids in removed.items()], conversations


def _fence(inbox: Inbox, entry_ids: list[bytes]) -> Fence:
    """Redis loses writes from the end, so if the newest input is still there, the older ones are too."""
    last_ms = max(entry_ids, default=b"").partition(b"-")[0]
    newest = max([each for each in entry_ids if each >= last_ms], key=entry_order, default=b"")
    return Fence(inbox.field, inbox.lease, inbox.stream, newest.decode())


def save_progress(inbox: Inbox, delivery: Delivery) -> Effect:
    """Writes a message's attempts, crashes and journal id, as they are now."""
    key, entry_id, record = inbox.progress_key, delivery.entry_id, delivery.track().to_json()
    return lambda batch: batch.put(key, entry_id, record)

"""Group commit: one script call takes all that handlers have finished, while the next ones run.

Invariants:
- Changes reach Redis in the order they were queued, and one batch is in flight at a time.
- An instance's next handler may build on a change that is still queued. So a change is never
  dropped alone: those of the same instance behind it go too, and are redone (`_rewind`).
- A batch is refused whole. If the refusal means that this worker's view is wrong, the tenure ends.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import orjson

from guild.core.settings import MIB
from guild.handling.mailbox import Delivery
from guild.outbound.batch import Batch, Effect
from guild.streams.broker import entry_order
from guild.streams.link import ServerChanged
from guild.streams.pipeline import settle
from guild.streams.writer import Fence, Verdict, Writer

if TYPE_CHECKING:
    from guild.worker.instance import Instance
    from guild.worker.partition import Partition
    from guild.worker.tenure import Tenure

_MOST_CHANGES, _MOST_BYTES = 2048, 4 * MIB

LOG_COLUMNS = (
    "agent",
    "outcome",
    "key",
    "type",
    "id",
    "parent",
    "conversation",
    "at",
    "ms",
    "attempt",
    "error",
    "sender",
)
"""A row of the handled log. Part of the storage format."""

FORGOTTEN = b""
"""As a change's state: remove it."""


@dataclass(eq=False, slots=True)
class Change:
    """Writes that belong together."""

    effects: Sequence[Effect] = ()
    partition: "Partition | None" = None
    """Its lease must still be held."""
    instance: "Instance | None" = None
    """Set when the instance's later changes build on this one."""
    conversation: str | None = None
    """It must not have been cancelled."""
    removes: Delivery | None = None
    state: bytes | None = None
    state_before: bytes | None = None
    row: tuple[Any, ...] | None = None
    done: asyncio.Future[list[str]] | None = None
    """Gets the batch's failed guards."""


class Committer:
    def __init__(self, tenure: "Tenure", writer: Writer) -> None:
        self.queue: list[Change] = []
        self._tenure = tenure
        self._writer = writer
        self._wanted = asyncio.Event()

    def add(self, change: Change) -> None:
        if change.partition and change.partition.closed:
            return
        if change.instance:
            change.instance.uncommitted += 1
        if not self.queue:
            self._wanted.set()
        self.queue.append(change)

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
                count, (status, details) = await self._send_batch()
                if status == "ok":
                    changes, self.queue = self.queue[:count], self.queue[count:]
                    self._settle(changes, details)
                elif status == "stale":
                    await self._tenure.catalog.refresh()
                elif status == "cancelled":
                    self._rewind(set(details))
                else:
                    raise ServerChanged(f"A commit was refused: {status} {' '.join(details)}.")

    async def _send_batch(self) -> tuple[int, Verdict]:
        tenure = self._tenure
        batch_class = tenure.observer.batch_class if tenure.observer else Batch
        batch = batch_class(tenure.keys, tenure.catalog.directory, tenure.settings, strict=False)
        removed: defaultdict[Partition, list[bytes]] = defaultdict(list)
        states: defaultdict[Partition, dict[str, bytes]] = defaultdict(dict)
        conversations, rows, count = set(), [], 0
        for change in self.queue:
            for effect in change.effects:
                effect(batch)
            if partition := change.partition:
                entry_ids = removed[partition]
                if delivery := change.removes:
                    entry_ids.append(delivery.entry_id)
                    if delivery.progress:
                        batch.drop(partition.progress_key, delivery.entry_id)
                if change.state is not None and change.instance:
                    states[partition][change.instance.key] = change.state
                    batch.size += len(change.state)
            if change.conversation:
                conversations.add(change.conversation)
            if change.row:
                rows.append(change.row)
            count += 1
            if count == _MOST_CHANGES or batch.size > _MOST_BYTES:
                break

        fences = []
        for partition, entry_ids in removed.items():
            # Redis loses writes from the end, so if a newer input is there, older ones are too.
            last_ms = max(entry_ids, default=b"").partition(b"-")[0]
            newest = max(
                [each for each in entry_ids if each >= last_ms], key=entry_order, default=b""
            ).decode()
            fences.append(Fence(partition.field, partition.lease, partition.inbox, newest))
            batch.remove_entries(partition.inbox, entry_ids)
        for partition, by_key in states.items():
            batch.put(partition.state_key, *[part for item in by_key.items() if item[1] for part in item])
            batch.drop(partition.state_key, *[key for key, state in by_key.items() if state == FORGOTTEN])
        if rows:
            batch.log(len(rows), tenure.settings.handled_log_length, orjson.dumps(rows))
            for (agent, outcome), number in Counter([row[:2] for row in rows]).items():
                batch.count(f"{agent}:{outcome}", number)
        batch.seal()
        version = tenure.catalog.version
        verdict = await self._writer.commit(batch, version, fences=fences, conversations=conversations)
        if tenure.observer and verdict.status == "ok":
            tenure.observer.committed(batch, verdict.details)
        return count, verdict

    def _settle(self, changes: list[Change], failed_guards: list[str]) -> None:
        for change in changes:
            if change.removes and change.partition:
                change.partition.let_go(change.removes)
            if instance := change.instance:
                instance.uncommitted -= 1
                if not instance.uncommitted:
                    instance.rest()
            if change.done:
                settle(change.done, failed_guards)
        self._tenure.regulate()

    def _rewind(self, cancelled: set[str]) -> None:
        """Take back what handlers did in conversations that were cancelled before it could be committed."""
        undone: dict[Instance, list[Change]] = {}
        kept = []
        for change in self.queue:
            if change.instance and (change.instance in undone or change.conversation in cancelled):
                undone.setdefault(change.instance, []).append(change)
            else:
                kept.append(change)
        self.queue = kept
        for instance, changes in undone.items():
            instance.rewind(changes)
        self._tenure.note_cancelled(cancelled)

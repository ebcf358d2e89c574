"""A *change* is a set of writes that belong together. A commit is built from many of them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from guild.core.settings import MIB
from guild.handling.mailbox import Delivery
from guild.handling.results import FORGOTTEN
from guild.outbound.batch import Batch, Effect
from guild.outbound.removal import remove_instance
from guild.streams.broker import entry_order
from guild.streams.writer import Fence
from guild.worker.partitions.inbox import Inbox

_MOST_CHANGES, _MOST_ROWS, _MOST_BYTES = 2048, 4096, 4 * MIB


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
    batched: Sequence[Delivery] = ()
    """The messages of a batch. They are removed too, and their conversations must not have been cancelled."""
    batched_rows: Sequence[tuple[Any, ...]] = ()
    targets: set[int] | None = None
    """The other shards that it writes to, once anybody has needed to know."""


def build_commit(changes: Sequence[Change], batch: Batch) -> tuple[int, list[Fence], set[str]]:
    """Write the first changes into a batch.

    Returns how many fitted, and what Redis must check first: the fences, and the conversations.
    """
    removed: defaultdict[Inbox, list[bytes]] = defaultdict(list)
    states: defaultdict[Inbox, dict[str, bytes]] = defaultdict(dict)
    conversations, rows, count = set[str](), list[tuple[Any, ...]](), 0
    for change in changes:
        for effect in change.effects:
            effect(batch)
        if inbox := change.inbox:
            entry_ids = removed[inbox]
            if delivery := change.removes:
                entry_ids.append(delivery.entry_id)
                if delivery.progress:
                    batch.drop(inbox.progress_key, delivery.entry_id)
            if change.batched:
                entry_ids += [each.entry_id for each in change.batched]
                conversations |= {each.head["conv"] for each in change.batched}
                rows += change.batched_rows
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
        if count == _MOST_CHANGES or batch.size > _MOST_BYTES or len(rows) > _MOST_ROWS:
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

"""What follows when a handler with a journal ends, for its timers, its questions and its compensations."""

from collections.abc import Iterable

from guild.core.envelope import Head
from guild.journal.entries import Entry
from guild.outbound.batch import Batch

UNDONE = b'{"undone":"1"}'
"""Stands for the journal in a dead letter whose compensations were sent."""

COMPENSATION = "undo-"
"""Starts the id of a compensation, and so that of its conversation."""


def is_undoing(head: Head) -> bool:
    """Whether this is a compensation, or a message that one has caused."""
    return head["conv"].startswith(COMPENSATION)


def send_compensations(entries: Iterable[Entry], batch: Batch) -> None:
    for entry in sorted(entries, key=lambda entry: -entry.slot):
        if undo := entry.undo:
            batch.deliver(undo["agent"], undo["key"], undo["head"], undo["body"].encode(), strict=False)


def discard_journal(journal_id: str, entries: Iterable[Entry], batch: Batch) -> None:
    """Remove a journal, with the questions and deadlines that it still has open."""
    for entry in entries:
        if entry.question:
            batch.close_question(entry.question)
        elif entry.timer:
            batch.remove_timer(entry.timer)
    batch.delete(batch.keys.journal(journal_id))
    batch.drop(batch.keys.waiting, journal_id)

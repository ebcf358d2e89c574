"""Messages that could not be handled: listing, retrying and discarding them."""

import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from guild.client.connection import Connection
from guild.core.codec import codec_for
from guild.core.envelope import BASE_FORMAT, FORMAT, Head, read_entry
from guild.core.errors import Cancelled, InvalidMessage, InvalidValue, NotFound
from guild.core.ids import DEFAULT_KEY, AgentId, derive_id
from guild.handling.checkpoints import write_journal
from guild.handling.undo import UNDONE
from guild.journal.entries import Fields
from guild.outbound.batch import Batch
from guild.outbound.clock import moment
from guild.streams.broker import Entry, as_dict, entry_order
from guild.streams.commands import logs

_ID = r"(0|[1-9][0-9]{0,17})-(0|[1-9][0-9]{0,17})"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    id: str
    agent: AgentId
    type: str
    payload: Any
    """The message as JSON data, or as text if it is not JSON."""
    reason: str
    """One of `failed`, `refused`, `no_handler`, `invalid`, `bad_state`, `runaway`, `crashed`,
    `unknown_agent`, `broken_inbox` and `unreadable`."""
    error: str
    attempts: int
    at: datetime
    message_id: str = ""
    conversation_id: str = ""
    user_id: str | None = None


def read_dead_letter(entry: Entry) -> DeadLetter:
    entry_id, fields = entry[0], as_dict(entry[1])
    text = {name.decode(): value.decode(errors="backslashreplace") for name, value in fields.items()}
    try:
        head = dict(orjson.loads(fields[b"head"]))
    except (ValueError, TypeError):
        head = {}
    try:
        payload = codec_for(Any).load(fields[b"body"])
    except InvalidMessage:
        payload = text["body"]
    return DeadLetter(
        id=entry_id.decode(),
        agent=AgentId(text["agent"], text["key"] or DEFAULT_KEY),
        type=str(head.get("type", "")),
        payload=payload,
        reason=text["reason"],
        error=text["error"],
        attempts=int(text["attempts"]),
        at=moment(entry_order(entry_id)[0]),
        message_id=str(head.get("id", "")),
        conversation_id=str(head.get("conv", "")),
        user_id=head.get("user"),
    )


async def oldest(connection: Connection, limit: int | None) -> list[DeadLetter]:
    most = None if limit is None or limit < 0 else limit
    pages = logs.pages(connection.broker, connection.keys.dead, whole=True, most=most)
    return [read_dead_letter(entry) async for page in pages for entry in page]


async def retry(connection: Connection, letter_id: str, *, resume: bool = False) -> None:
    """Put a dead letter at the end of its inbox. Its attempts and its conversation's limits start anew.

    With `resume`, it gets its journal back. Without, the ids of its sends are new too. A letter of a
    cancelled conversation is left as it is, since a worker would only drop it.
    """
    fields = as_dict((await find(connection, letter_id))[1])
    key, old, body = read_entry(
        [part for name in (b"key", b"head", b"body") for part in (name, fields[name])]
    )
    head: Head = {**old, "v": BASE_FORMAT, "hops": 0, "spell": letter_id}
    head.pop("ttl", None)
    head.pop("chain", None)
    head.pop("journal", None)
    journal = await _journal_to_resume(connection, letter_id, fields) if resume else {}
    if journal:
        head["v"], head["journal"] = FORMAT, derive_id(f"{head['id']} resumed {letter_id}")
    else:
        head["revived"] = old.get("revived", 0) + 1
    if fields.get(b"journal") == UNDONE:
        head["undone"] = old.get("undone", 0) + 1

    def requeue(batch: Batch) -> int:
        with batch.if_not_cancelled(head["conv"]), batch.if_taken(batch.keys.dead, letter_id) as guard:
            if journal:
                write_journal(head["journal"], journal, batch)
            batch.deliver(fields[b"agent"].decode(), key, head, body)
        return guard

    if not await connection.writer.submit(requeue):
        await find(connection, letter_id, whole=False)
        raise Cancelled(
            f"The dead letter {letter_id} was not retried, because its conversation was cancelled. "
            "It is still kept. Send its message anew, or discard it."
        )


async def _journal_to_resume(connection: Connection, letter_id: str, fields: dict[bytes, bytes]) -> Fields:
    """It is empty if the handler made no checkpoint, so that its beginning is where it goes on."""
    if (kept := fields.get(b"journal")) is None:
        raise InvalidValue(
            f"The dead letter {letter_id} cannot be resumed, because it has no record of its checkpoints. "
            "An older release or a removed agent left it, or they were larger than "
            "settings.max_message_bytes. Retry it from the top."
        )
    if kept == UNDONE:
        raise InvalidValue(
            f"The dead letter {letter_id} cannot be resumed, because its compensations were sent. "
            "Retry it from the top."
        )
    agent, workers = fields[b"agent"].decode(), (await connection.catalog.with_workers()).workers
    if older := [worker.id for worker in workers if agent in worker.agents and worker.format < FORMAT]:
        raise InvalidValue(
            f"The workers {', '.join(older)} run an older release, which cannot resume a dead letter. "
            "Finish the upgrade first."
        )
    return dict(orjson.loads(kept))


async def discard(connection: Connection, letter_id: str) -> None:
    """Of several callers that retry or discard one letter, all but the first get `NotFound`."""

    def take(batch: Batch) -> int:
        with batch.if_taken(batch.keys.dead, letter_id) as guard:
            return guard

    if not (is_id(letter_id) and await connection.writer.submit(take)):
        raise gone(letter_id)


async def find(connection: Connection, letter_id: str, *, whole: bool = True) -> Entry:
    found = [entry async for page in find_each(connection, [letter_id], whole=whole) for entry in page]
    if not found:
        raise gone(letter_id)
    return found[0]


def find_each(connection: Connection, ids: Iterable[str], *, whole: bool) -> AsyncIterator[list[Entry]]:
    """The dead letters with these ids, a page at a time. An id that names none is passed over."""
    return logs.find(
        connection.broker, connection.keys.dead, [each for each in ids if is_id(each)], whole=whole
    )


def is_id(text: str) -> bool:
    return bool(re.fullmatch(_ID, str(text)))


def gone(letter_id: str) -> NotFound:
    return NotFound(f"There is no dead letter {letter_id!r}. It may have been retried, discarded or expired.")

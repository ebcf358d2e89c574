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

_ID = r"(0|[1-9][0-9]{0,17})-(0|[1-9][0-9]{0,17})(\.[1-9][0-9]{0,2})?"
"""The id of its entry. Its shard's number follows, unless that is 0."""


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


def read_dead_letter(entry: Entry, shard: int = 0) -> DeadLetter:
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
        id=f"{entry_id.decode()}.{shard}" if shard else entry_id.decode(),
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
    letters = [
        read_dead_letter(entry, shard.keys.shard)
        for shard in connection.shards
        async for page in logs.pages(shard.broker, shard.keys.dead, whole=True, most=most)
        for entry in page
    ]
    return sorted(letters, key=lambda letter: letter_order(letter.id))[:most]


def letter_order(letter_id: str) -> tuple[int, int, int]:
    """The time, the sequence number and the shard in a dead letter's id."""
    entry_id, _, shard = letter_id.partition(".")
    return *entry_order(entry_id.encode()), int(shard or 0)


def _locate(connection: Connection, letter_id: str) -> tuple[Connection, str]:
    """A dead letter's shard and its entry's id."""
    if not is_id(letter_id) or (shard := letter_order(letter_id)[2]) >= len(connection.shards):
        raise gone(letter_id)
    return connection.shards[shard], letter_id.partition(".")[0]


async def retry(connection: Connection, letter_id: str, *, resume: bool = False) -> None:
    """Put a dead letter at the end of its inbox. Its attempts and its conversation's limits start anew.

    With `resume`, it gets its journal back. Without, the ids of its sends are new too. A letter of a
    cancelled conversation is left as it is, since a worker would only drop it.
    """
    connection, entry_id = _locate(connection, letter_id)
    fields = as_dict((await _find(connection, letter_id))[1])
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
        with batch.if_not_cancelled(head["conv"]), batch.if_taken(batch.keys.dead, entry_id) as guard:
            if journal:
                write_journal(head["journal"], journal, batch)
            batch.deliver(fields[b"agent"].decode(), key, head, body)
        return guard

    if not await connection.writer.submit(requeue):
        await _find(connection, letter_id, whole=False)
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
    connection, entry_id = _locate(connection, letter_id)

    def take(batch: Batch) -> int:
        with batch.if_taken(batch.keys.dead, entry_id) as guard:
            return guard

    if not await connection.writer.submit(take):
        raise gone(letter_id)


async def find(connection: Connection, letter_id: str) -> DeadLetter:
    return read_dead_letter(await _find(connection, letter_id), letter_order(letter_id)[2])


async def _find(connection: Connection, letter_id: str, *, whole: bool = True) -> Entry:
    shard, entry_id = _locate(connection, letter_id)
    async for (entry,) in logs.find(shard.broker, shard.keys.dead, [entry_id], whole=whole):
        return entry
    raise gone(letter_id)


async def find_each(
    connection: Connection, ids: Iterable[str], *, whole: bool
) -> AsyncIterator[list[DeadLetter]]:
    """The dead letters with these ids, a page at a time. An id that names none is passed over."""
    well_formed = [(letter_order(each)[2], each.partition(".")[0]) for each in ids if is_id(each)]
    for number, shard in enumerate(connection.shards):
        entry_ids = [entry_id for at, entry_id in well_formed if at == number]
        async for page in logs.find(shard.broker, shard.keys.dead, entry_ids, whole=whole):
            yield [read_dead_letter(entry, number) for entry in page]


def is_id(text: str) -> bool:
    return bool(re.fullmatch(_ID, str(text)))


def gone(letter_id: str) -> NotFound:
    return NotFound(f"There is no dead letter {letter_id!r}. It may have been retried, discarded or expired.")

"""Messages that could not be handled: listing, retrying and discarding them."""

import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import orjson

from guild.client.connection import Connection
from guild.core.codec import codec_for
from guild.core.envelope import Head, read_entry
from guild.core.errors import InvalidMessage, NotFound
from guild.core.ids import DEFAULT_KEY, AgentId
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
    `unknown_agent` and `unreadable`."""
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


async def retry(connection: Connection, letter_id: str) -> None:
    """Put a dead letter at the end of its inbox. Its attempts and its conversation's limits start anew."""
    fields = as_dict((await find(connection, letter_id))[1])
    key, old, body = read_entry(
        [part for name in (b"key", b"head", b"body") for part in (name, fields[name])]
    )
    head: Head = {**old, "revived": old.get("revived", 0) + 1, "hops": 0, "spell": letter_id}
    head.pop("ttl", None)
    head.pop("chain", None)

    def requeue(batch: Batch) -> int:
        with batch.if_taken(batch.keys.dead, letter_id) as guard:
            batch.deliver(fields[b"agent"].decode(), key, head, body)
        return guard

    if not await connection.writer.submit(requeue):
        raise gone(letter_id)


async def discard(connection: Connection, letter_id: str) -> None:
    await find(connection, letter_id, whole=False)
    await connection.writer.submit(lambda batch: batch.remove_entries(batch.keys.dead, [letter_id]))


async def find(connection: Connection, letter_id: str, *, whole: bool = True) -> Entry:
    found = [entry async for page in find_each(connection, [letter_id], whole=whole) for entry in page]
    if not found:
        raise gone(letter_id)
    return found[0]


def find_each(connection: Connection, ids: Iterable[str], *, whole: bool) -> AsyncIterator[list[Entry]]:
    """The dead letters with these ids, a page at a time. An id that names none is passed over."""
    well_formed = [each for each in ids if re.fullmatch(_ID, str(each))]
    return logs.find(connection.broker, connection.keys.dead, well_formed, whole=whole)


def gone(letter_id: str) -> NotFound:
    return NotFound(f"There is no dead letter {letter_id!r}. It may have been retried, discarded or expired.")

"""Messages that are still in an inbox, and why: they are queued, being retried, or their handler waits."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple, Self

import orjson
from pydantic import TypeAdapter

from guild.admin.samples import sample_hash, sample_stream
from guild.client.connection import Connection
from guild.core.envelope import Head, read_entry
from guild.core.errors import InvalidMessage
from guild.handling.mailbox import Progress
from guild.outbound.clock import moment
from guild.streams.broker import Entry, entry_order

MOST_RECORDS = 20_000
"""Waiting handlers, and messages in hand, that one query reads."""

_read_progress = TypeAdapter(Progress).validate_json


@dataclass(frozen=True, slots=True)
class Unfinished:
    agent: str
    """The instance, as `type/key`."""
    type: str
    message_id: str
    conversation_id: str
    state: Literal["queued", "retrying", "waiting", "delayed"]
    """Redis cannot tell a running message from a `queued` one."""
    since: datetime
    """When its wait began, else when it arrives or arrived."""
    until: datetime | None = None
    """The next attempt, or the first deadline of the wait."""
    why: str = ""
    parent_id: str | None = None
    sender: str | None = None

    @classmethod
    def of(cls, instance: str, head: Head, since: datetime) -> Self:
        queued = cls(instance, head["type"], head["id"], head["conv"], "queued", since)
        return replace(queued, parent_id=head.get("parent"), sender=head.get("sender"))


class Peek(NamedTuple):
    """One end of an inbox."""

    first_arrived_at: datetime | None
    messages: list[Unfinished]


@dataclass(frozen=True, slots=True)
class Inbox:
    """One partition that holds messages."""

    connection: Connection
    agent: str
    partition: int
    length: int
    skew_ms: int
    """Entry ids are on Redis's clock, and every other time is on the guild's."""

    @property
    def _stream(self) -> str:
        return self.connection.keys.inbox(self.agent, self.partition)

    @property
    def _progress(self) -> str:
        return self.connection.keys.progress(self.agent, self.partition)

    async def in_hand(self, most: int) -> dict[bytes, Progress]:
        """By entry id, the messages that have failed before or have a journal."""
        records = await sample_hash(self.connection.broker, self._progress, most)
        return {entry_id: _read_progress(record) for entry_id, record in records.items()}

    async def peek(self, most: int, *, newest_first: bool = False) -> Peek:
        entries = await sample_stream(self.connection.broker, self._stream, most, newest_first=newest_first)
        return Peek(self._arrival(entries[0][0]) if entries else None, await self._explain(entries))

    def _arrival(self, entry_id: bytes) -> datetime:
        return moment(entry_order(entry_id)[0] + self.skew_ms)

    async def look_up(self, entry_ids: Iterable[bytes]) -> list[Unfinished]:
        """Those that have not been finished meanwhile."""
        call = self.connection.broker.call
        found = await asyncio.gather(*(call("XRANGE", self._stream, each, each) for each in entry_ids))
        return await self._explain([entry for entries in found for entry in entries])

    async def _explain(self, entries: Sequence[Entry]) -> list[Unfinished]:
        if not entries:
            return []
        call = self.connection.broker.call
        records = await call("HMGET", self._progress, *(entry_id for entry_id, _ in entries))
        progresses = [_read_progress(record) if record else Progress() for record in records]
        waits = await call(
            "HMGET", self.connection.keys.waiting, *(each.journal or "" for each in progresses)
        )
        messages = []
        for (entry_id, fields), progress, wait in zip(entries, progresses, waits, strict=True):
            with suppress(InvalidMessage):  # The first worker to read it makes it a dead letter.
                key, head, _ = read_entry(fields)
                message = Unfinished.of(f"{self.agent}/{key}", head, self._arrival(entry_id))
                messages.append(_explained(message, progress, wait))
        return messages


def _explained(message: Unfinished, progress: Progress, wait: bytes | None) -> Unfinished:
    if wait:
        return replace(_read_wait(wait), parent_id=message.parent_id, sender=message.sender)
    if progress.failures:
        why = f"Attempt {progress.failures} failed: {progress.error}"
        return replace(message, state="retrying", until=moment(progress.retry_at), why=why)
    return message


async def busy_inboxes(connection: Connection, skew_ms: int) -> list[Inbox]:
    places = [(agent.id, n) for agent in connection.catalog.directory for n in range(agent.partitions)]
    call, keys = connection.broker.call, connection.keys
    lengths = await asyncio.gather(*(call("XLEN", keys.inbox(*place)) for place in places))
    return [
        Inbox(connection, *place, length, skew_ms)
        for place, length in zip(places, lengths, strict=True)
        if length
    ]


async def waiting_handlers(connection: Connection) -> dict[str, Unfinished]:
    """By journal id."""
    records = await sample_hash(connection.broker, connection.keys.waiting, MOST_RECORDS)
    return {journal.decode(): _read_wait(record) for journal, record in records.items()}


def _read_wait(record: bytes) -> Unfinished:
    stored = orjson.loads(record)
    awaited = [_awaited(wait["kind"], wait["target"]) for wait in stored["waits"]]
    deadline = min((wait["until"] for wait in stored["waits"] if wait["until"]), default=None)
    return Unfinished(
        agent=stored["agent"],
        type=stored["type"],
        message_id=stored["message"],
        conversation_id=stored["conversation"],
        state="waiting",
        since=moment(stored["since"]),
        until=moment(deadline) if deadline else None,
        why=f"Waits for {', and for '.join(dict.fromkeys(awaited))}.",
    )


def _awaited(kind: str, target: str) -> str:
    match kind:
        case "ask":
            request, _, responder = target.partition(" to ")
            return f"{responder} to answer {request}"
        case "ask_user":
            return f"the user {target} to answer"
        case "wait_for":
            return f"the message {target}"
    return "its sleep to end" if kind == "sleep" else f"{kind}({target})"

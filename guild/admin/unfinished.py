"""Messages that are still in an inbox, and why: they are queued, retrying, waiting or parked."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import orjson

from guild.admin.journals import read_compensations
from guild.admin.paging import MOST_STEPS, Page, numbers_in
from guild.client.connection import Connection
from guild.core.envelope import Head, read_entry
from guild.core.errors import InvalidMessage
from guild.handling.mailbox import Progress
from guild.journal.replay import ADVICE
from guild.outbound.clock import moment
from guild.streams.broker import Broker, Entry, entry_order
from guild.streams.commands import instances, logs, surveys

MOST_RECORDS = 20_000
"""The most waiting handlers, and the most progress records, that one query reads."""

_FILTERED_STEP = 100


@dataclass(frozen=True, slots=True)
class Unfinished:
    agent: str
    """The instance, as `type/key`."""
    type: str
    message_id: str
    conversation_id: str
    state: Literal["queued", "retrying", "waiting", "parked", "delayed"]
    """Redis cannot tell a running message from a `queued` one."""
    since: datetime
    """When its wait began, else when it arrives or arrived."""
    until: datetime | None = None
    """The next attempt, or the first deadline of the wait."""
    why: str = ""
    parent_id: str | None = None
    sender: str | None = None
    limits: tuple[str, ...] = ()
    """The limits at which its steps wait."""
    journal_id: str | None = None
    compensations: tuple[str, ...] = ()
    """What is sent if it ends without success. Only `with_compensations` fills this in."""
    unhosted: bool = False
    """No live worker hosts its agent. Only a trace fills this in."""

    @classmethod
    def of(cls, instance: str, head: Head, since: datetime) -> Self:
        queued = cls(instance, head["type"], head["id"], head["conv"], "queued", since)
        return replace(queued, parent_id=head.get("parent"), sender=head.get("sender"))


class Peek(NamedTuple):
    """The messages at the front of an inbox."""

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

    async def progress_records(self, most: int) -> dict[bytes, Progress]:
        """Read the records of the messages that have failed before or have a journal, by entry id."""
        records = await instances.sample_progress(self.connection.broker, self.agent, self.partition, most)
        return {entry_id: Progress.from_json(record) for entry_id, record in records.items()}

    async def peek(self, most: int) -> Peek:
        entries, _ = await logs.sample(self.connection.broker, self._stream, most)
        return Peek(self._arrival(entries[0][0]) if entries else None, await self._explain(entries))

    async def search(self, conversation_id: str, pages: int) -> tuple[list[Unfinished], bool]:
        """A conversation's messages, and whether all were seen. If not, the newest page was read as well."""
        find = partial(surveys.search, self.connection.broker, self._stream, conversation_id)
        entries, whole = await find(pages=pages)
        if not whole:
            entries += (await find(pages=1, newest_first=True))[0]
        return await self._explain(entries), whole

    def _arrival(self, entry_id: bytes) -> datetime:
        return moment(entry_order(entry_id)[0] + self.skew_ms)

    async def look_up(self, entry_ids: Iterable[bytes]) -> list[Unfinished]:
        """Describe the messages with these entry ids, except those that were finished meanwhile."""
        pages = logs.find(self.connection.broker, self._stream, list(entry_ids), whole=False)
        return [message async for page in pages for message in await self._explain(page)]

    async def _explain(self, entries: Sequence[Entry]) -> list[Unfinished]:
        if not entries:
            return []
        broker = self.connection.broker
        records = await instances.progress(
            broker, self.agent, self.partition, (entry[0] for entry in entries)
        )
        progresses = [Progress.from_json(record) if record else Progress() for record in records]
        waits = await instances.waits(broker, (each.journal or "" for each in progresses))
        messages = []
        for (entry_id, fields), progress, wait in zip(entries, progresses, waits, strict=True):
            with suppress(InvalidMessage):  # The first worker to read it makes it a dead letter.
                key, head, _ = read_entry(fields)
                message = Unfinished.of(f"{self.agent}/{key}", head, self._arrival(entry_id))
                messages.append(_explained(message, progress, wait))
        return messages


def _explained(message: Unfinished, progress: Progress, wait: bytes | None) -> Unfinished:
    if wait and progress.journal:
        return replace(read_wait(progress.journal, wait), parent_id=message.parent_id, sender=message.sender)
    message = replace(message, journal_id=progress.journal)
    if progress.failures:
        why = f"Attempt {progress.failures} failed: {progress.error}"
        return replace(message, state="retrying", until=moment(progress.retry_at), why=why)
    return message


async def busy_inboxes(connection: Connection, skew_ms: int) -> list[Inbox]:
    partitions = [(agent.id, n) for agent in connection.catalog.directory for n in range(agent.partitions)]
    broker, keys = connection.broker, connection.keys
    lengths = await asyncio.gather(*(logs.length(broker, keys.inbox(*each)) for each in partitions))
    return [
        Inbox(connection, *partition, length, skew_ms)
        for partition, length in zip(partitions, lengths, strict=True)
        if length
    ]


async def waiting_handlers(connection: Connection) -> dict[str, Unfinished]:
    """Describe the messages whose handlers are waiting, by journal id."""
    records = await instances.sample_waits(connection.broker, MOST_RECORDS)
    return {journal.decode(): read_wait(journal.decode(), record) for journal, record in records.items()}


async def handlers_page(
    broker: Broker, agent: str | None, state: str | None, cursor: str | None, most: int
) -> Page[Unfinished]:
    """About `most` of the waiting and parked handlers that match. Only each page is in order of age."""
    (position,) = numbers_in(cursor or "0", 1)
    found: dict[bytes, Unfinished] = {}
    for _ in range(MOST_STEPS):
        step = _FILTERED_STEP if agent or state else most - len(found)
        position, records = await instances.waits_page(broker, position, step)
        for journal, record in records.items():
            handler = read_wait(journal.decode(), record)
            if agent in (None, handler.agent.partition("/")[0]) and state in (None, handler.state):
                found[journal] = handler
        if not position or len(found) >= most:
            break
    return Page(sorted(found.values(), key=lambda each: each.since), str(position) if position else None)


async def with_compensations(broker: Broker, messages: Iterable[Unfinished]) -> list[Unfinished]:
    """It reads each one's journal, so it is for those that are shown."""

    async def read(message: Unfinished) -> Unfinished:
        return replace(message, compensations=await read_compensations(broker, message.journal_id))

    return await asyncio.gather(*map(read, messages))


def read_wait(journal_id: str, record: bytes) -> Unfinished:
    stored = orjson.loads(record)
    awaited = [_awaited(wait) for wait in stored["waits"]]
    deadline = min((wait["until"] for wait in stored["waits"] if wait["until"]), default=None)
    return Unfinished(
        agent=stored["agent"],
        type=stored["type"],
        message_id=stored["message"],
        conversation_id=stored["conversation"],
        state="parked" if "mismatch" in stored else "waiting",
        since=moment(stored["since"]),
        until=moment(deadline) if deadline else None,
        why=without_advice(stored.get("mismatch", ""))
        or f"Waits for {', and for '.join(dict.fromkeys(awaited))}.",
        limits=tuple({wait["target"]: None for wait in stored["waits"] if wait["kind"] == "limit"}),
        journal_id=journal_id,
    )


def without_advice(mismatch: str) -> str:
    """A mismatch's two calls. The advice is the same for all, so a report gives it once."""
    return mismatch.removesuffix(ADVICE).rstrip()


def _awaited(wait: dict[str, Any]) -> str:
    kind, target = wait["kind"], wait["target"]
    match kind:
        case "ask":
            request, _, responder = target.partition(" to ")
            return f"{responder} to answer {request}"
        case "ask_user":
            return f"the user {target} to answer"
        case "wait_for":
            return f"the message {target.replace('|', ' or ')}"
        case "retry":
            cause = f", after {wait['error'].rstrip('.')}" if "error" in wait else ""
            return f"the pause before its step {target}{cause}"
        case "limit":
            return f"its turn at the limit {target}" + (
                f", for its step {wait['step']}" if "step" in wait else ""
            )
    return "its sleep to end" if kind == "sleep" else f"{kind}({target})"

"""The tree of what caused what in one conversation."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import orjson

from guild.admin.dead_letters import newest_letters
from guild.admin.traffic import Filter, Handled, recent
from guild.admin.unfinished import MOST_RECORDS, Inbox, Unfinished, busy_inboxes, waiting_handlers
from guild.client.connection import Connection
from guild.core.ids import partition_of
from guild.outbound.clock import moment
from guild.streams.commands import timers

_MOST_ROWS = 5000
_MOST_DELAYED = 200
_INBOX_END = 200


@dataclass(slots=True)
class Span:
    """One message at one instance. A published message has a span at each subscriber."""

    agent: str
    type: str
    message_id: str
    parent_id: str | None
    sender: str | None
    at: datetime
    state: str = ""
    """The outcome of its last attempt, or the state of `unfinished`."""
    depth: int = 0
    attempts: list[Handled] = field(default_factory=list)
    unfinished: Unfinished | None = None
    dead_letter_id: str | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    conversation_id: str
    at: datetime
    cancelled: bool
    spans: list[Span]
    """Each is followed by those that it caused, one deeper. A list, since chains can be very long."""
    truncated: bool
    """The conversation is too long to show, so its start is left out."""


async def read_trace(connection: Connection, conversation_id: str) -> Trace:
    broker = connection.broker
    now_ms, skew_ms = await timers.guild_time(broker)
    now = moment(now_ms)
    rows = await recent(connection, _MOST_ROWS + 1, Filter(conversation_id=conversation_id))
    unfinished = await _in_inboxes(connection, conversation_id, rows, skew_ms)
    spans = _spans(rows[-_MOST_ROWS:], unfinished + await _delayed(connection, conversation_id))
    if any(span.state == "dead" for span in spans.values()):
        for letter in await newest_letters(connection):
            if span := spans.get((letter.message_id, str(letter.agent))):
                span.dead_letter_id = letter.id
    cancelled = await timers.is_cancelled(broker, conversation_id)
    return Trace(conversation_id, now, cancelled, list(in_tree_order(spans.values())), len(rows) > _MOST_ROWS)


def _spans(rows: Iterable[Handled], unfinished: Iterable[Unfinished]) -> dict[tuple[str, str], Span]:
    spans: dict[tuple[str, str], Span] = {}

    def span_of(each: Handled | Unfinished, at: datetime) -> Span:
        new = Span(each.agent, each.type, each.message_id, each.parent_id, each.sender, at)
        return spans.setdefault((each.message_id, each.agent), new)

    for row in rows:
        span = span_of(row, row.at)
        span.attempts.append(row)
        span.state = row.outcome
    for message in unfinished:
        span = span_of(message, message.since)
        span.unfinished, span.state = message, message.state
    return spans


def in_tree_order(spans: Iterable[Span]) -> Iterator[Span]:
    """Yield spans depth first, and set their depths. One whose cause is not among them is a root."""
    ordered = sorted(spans, key=lambda span: span.at)
    recipients: defaultdict[str | None, dict[str | None, int]] = defaultdict(dict)
    for index, span in enumerate(ordered):
        recipients[span.message_id][span.agent] = index
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    for index, span in enumerate(ordered):
        causes = recipients[span.parent_id]
        children[causes.get(span.sender, next(iter(causes.values()), None))].append(index)
    stack = [(index, 0) for index in reversed(children[None])]
    while stack:
        index, depth = stack.pop()
        ordered[index].depth = depth
        yield ordered[index]
        stack += [(child, depth + 1) for child in reversed(children[index])]


async def _in_inboxes(
    connection: Connection, conversation_id: str, rows: Sequence[Handled], skew_ms: int
) -> list[Unfinished]:
    """Find the conversation's messages that wait, are being retried, or are near an end of an inbox."""
    waiting = (await waiting_handlers(connection)).values()
    holders = {each.agent for each in waiting if each.conversation_id == conversation_id}
    holders |= {row.agent for row in rows if row.outcome == "retried"}
    directory = connection.catalog.directory
    keys_at: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
    for agent, _, key in (holder.partition("/") for holder in holders):
        if agent in directory:
            keys_at[agent, partition_of(key, directory[agent].partitions)].add(key)

    async def search(inbox: Inbox) -> list[Unfinished]:
        found = (await inbox.peek(_INBOX_END)).messages
        if len(found) < inbox.length:
            found += (await inbox.peek(_INBOX_END, newest_first=True)).messages
            if keys := keys_at[inbox.agent, inbox.partition]:
                records = await inbox.progress_records(MOST_RECORDS)
                found += await inbox.look_up(each for each in records if records[each].key in keys)
        return [message for message in found if message.conversation_id == conversation_id]

    searches = await asyncio.gather(*map(search, await busy_inboxes(connection, skew_ms)))
    return [message for found in searches for message in found]


async def _delayed(connection: Connection, conversation_id: str) -> list[Unfinished]:
    broker, messages = connection.broker, []
    for timer_id in (await timers.delayed_sends(broker, conversation_id))[:_MOST_DELAYED]:
        if found := await timers.find(broker, timer_id):
            due, data = found
            timer = orjson.loads(data)
            message = Unfinished.of(f"{timer['agent']}/{timer['key']}", timer["head"], moment(due))
            messages.append(replace(message, state="delayed"))
    return messages

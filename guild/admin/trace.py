"""The tree of what caused what in one conversation."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import orjson

from guild.admin.traffic import Filter, Handled, in_time_order, recent
from guild.admin.unfinished import (
    MOST_RECORDS,
    Inbox,
    Unfinished,
    busy_inboxes,
    waiting_handlers,
    with_compensations,
)
from guild.client.connection import Connection
from guild.client.dead_letters import read_dead_letter
from guild.core.ids import partition_of
from guild.outbound.clock import moment
from guild.outbound.forwarding import deliveries_in
from guild.streams.broker import Broker, entry_order
from guild.streams.commands import handled_log, logs, outboxes, surveys, timers

_MOST_ROWS = 5000
_MOST_DELAYED = 200
_MOST_OUTBOX_ENTRIES = 5000
_MOST_PAGES = 100
"""How many pages of all the inboxes together are searched, and how many of the dead letters."""
_COMMIT_MARGIN_MS = 60_000
"""How long after its last attempt a dead letter is expected to be stored."""
_CLOCK_MARGIN_MS = 1000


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
    searched_all: bool
    """False if the inboxes were too long to search whole, so that queued messages may be missing."""
    finished: bool
    """Nothing of it is queued, running, waiting or delayed, so a cancel would stop nothing."""


async def read_trace(connection: Connection, conversation_id: str) -> Trace:
    broker, shards, wanted = connection.broker, connection.shards, Filter(conversation_id=conversation_id)
    now_ms, skew_ms = await timers.guild_time(broker)
    ends = [await handled_log.last_number(shard.broker) for shard in shards]
    # Outboxes are searched first, since their messages move on to the inboxes.
    unfinished = [
        message for shard in shards for message in await _in_outboxes(shard, conversation_id, skew_ms)
    ]
    earlier, later, searched_all = [], [], True
    for shard, end in zip(shards, ends, strict=True):
        await shard.catalog.refresh()
        earlier.append(await recent(shard, _MOST_ROWS + 1, wanted, end))
        unfinished += await _delayed(shard, conversation_id)
        queued, whole = await _in_inboxes(shard, conversation_id, earlier[-1], skew_ms)
        unfinished += await _explained(shard, queued)
        searched_all &= whole
    # A message that was handled during the search may have sent to an inbox that had been searched.
    for shard, end in zip(shards, ends, strict=True):
        later.append(await recent(shard, _MOST_ROWS, wanted, after=end))
    rows = in_time_order(earlier) + in_time_order(later)
    spans = _spans(rows[-_MOST_ROWS:], unfinished)
    for shard in shards:
        await _find_dead_letters(shard.broker, conversation_id, spans, skew_ms)
    return Trace(
        conversation_id=conversation_id,
        at=moment(now_ms),
        cancelled=await timers.is_cancelled(broker, conversation_id),
        spans=list(in_tree_order(spans.values())),
        truncated=len(rows) > _MOST_ROWS,
        searched_all=searched_all,
        finished=searched_all and not (unfinished or any(later)),
    )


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
) -> tuple[list[Unfinished], bool]:
    """Find the conversation's unfinished messages, and say whether every inbox was searched whole."""
    inboxes = await busy_inboxes(connection, skew_ms)
    backlog = sum(inbox.length for inbox in inboxes)
    searches = await asyncio.gather(
        *(inbox.search(conversation_id, _MOST_PAGES * inbox.length // backlog + 1) for inbox in inboxes)
    )
    found = [message for messages, _ in searches for message in messages]
    if too_long := [inbox for inbox, (_, whole) in zip(inboxes, searches, strict=True) if not whole]:
        found += await _started(connection, conversation_id, rows, too_long)
    return [message for message in found if message.conversation_id == conversation_id], not too_long


async def _started(
    connection: Connection, conversation_id: str, rows: Sequence[Handled], inboxes: Sequence[Inbox]
) -> list[Unfinished]:
    """The messages that wait or are retried have records, by which they are found however deep they lie."""
    waiting = (await waiting_handlers(connection)).values()
    holders = {each.agent for each in waiting if each.conversation_id == conversation_id}
    holders |= {row.agent for row in rows if row.outcome == "retried"}
    directory = connection.catalog.directory
    keys_at: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
    for agent, _, key in (holder.partition("/") for holder in holders):
        if agent in directory:
            keys_at[agent, partition_of(key, directory[agent].partitions)].add(key)
    found = []
    for inbox in inboxes:
        if keys := keys_at[inbox.agent, inbox.partition]:
            records = await inbox.progress_records(MOST_RECORDS)
            found += await inbox.look_up(each for each in records if records[each].key in keys)
    return found


async def _explained(connection: Connection, messages: Sequence[Unfinished]) -> list[Unfinished]:
    """Add each message's compensations, and say which of them no worker will take."""
    if not messages:
        return []
    hosted = {
        agent for worker in (await connection.catalog.with_workers()).workers for agent in worker.agents
    }
    return [
        replace(message, unhosted=message.agent.partition("/")[0] not in hosted)
        for message in await with_compensations(connection.broker, messages)
    ]


async def _find_dead_letters(
    broker: Broker, conversation_id: str, spans: Mapping[tuple[str, str], Span], skew_ms: int
) -> None:
    """A dead letter's id is the time of its commit, so only those from about that time are searched."""
    lasts = [span.attempts[-1] for span in spans.values() if span.state == "dead"]
    if ends := [int(last.at.timestamp() * 1000) + last.ms for last in lasts]:
        start, end = b"%d" % (min(ends) - skew_ms - _CLOCK_MARGIN_MS), b"%d" % (max(ends) + _COMMIT_MARGIN_MS)
        entries, _ = await surveys.search(
            broker, broker.keys.dead, conversation_id, pages=_MOST_PAGES, start=start, end=end
        )
        for letter in (read_dead_letter(entry, broker.keys.shard) for entry in entries):
            if span := spans.get((letter.message_id, str(letter.agent))):
                span.dead_letter_id = letter.id


async def _in_outboxes(connection: Connection, conversation_id: str, skew_ms: int) -> list[Unfinished]:
    broker, messages = connection.broker, list[Unfinished]()
    for target in (await outboxes.sizes(broker)).by_target if len(connection.shards) > 1 else ():
        async for page in logs.pages(
            broker, broker.keys.outbox(target), whole=True, most=_MOST_OUTBOX_ENTRIES
        ):
            for entry_id, (_, calls) in page:
                since = moment(entry_order(entry_id)[0] + skew_ms)
                messages += (
                    replace(Unfinished.of(to, head, since), why=f"It is in the outbox for shard {target}.")
                    for to, head in deliveries_in(calls, conversation_id)
                )
    return messages


async def _delayed(connection: Connection, conversation_id: str) -> list[Unfinished]:
    broker, messages = connection.broker, []
    for timer_id in (await timers.delayed_sends(broker, conversation_id))[:_MOST_DELAYED]:
        if found := await timers.find(broker, timer_id):
            due, data = found
            timer = orjson.loads(data)
            message = Unfinished.of(f"{timer['agent']}/{timer['key']}", timer["head"], moment(due))
            messages.append(replace(message, state="delayed"))
    return messages

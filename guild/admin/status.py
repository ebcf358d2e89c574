"""Reads a guild's status, at a cost that is bounded however long its backlog is."""

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import get_args

from guild.admin import stuck
from guild.admin.dead_tally import read_tally
from guild.admin.limits import LimitStatus, read_limits
from guild.admin.schedules import ScheduleStatus, read_schedules
from guild.admin.stuck import Stuck
from guild.admin.traffic import FAILURES, rates
from guild.admin.unfinished import (
    MOST_RECORDS,
    Inbox,
    Unfinished,
    busy_inboxes,
    waiting_handlers,
    with_compensations,
)
from guild.client.connection import Connection
from guild.core.directory import WorkerInfo
from guild.outbound.clock import moment
from guild.streams.broker import entry_order
from guild.streams.commands import handled_log, instances, timers

_FRONT = 32
_LEAST_SHARE = 100


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    revision: int
    agents: tuple[str, ...]
    partitions: int
    """How many it holds the lease of."""


@dataclass(frozen=True, slots=True)
class AgentStatus:
    id: str
    workers: int
    """Those that host it. In a guild of several shards, the fewest that any shard has."""
    backlog: int
    """Unfinished messages: queued, running, retrying, waiting and parked."""
    waiting: int
    parked: int
    retrying: int
    oldest_at: datetime | None
    senders: list[str]
    """The agents that sent the oldest part of its backlog."""
    rate: float
    """Messages finished per second, lately."""
    handled: int
    """Messages ever finished, however that was."""
    failures: int
    """Attempts that ever went wrong."""
    dead_letters: int
    """Those that are kept now."""
    outcomes: dict[str, int]


@dataclass(frozen=True, slots=True)
class OutboxStatus:
    target: int
    bytes: int
    oldest_at: datetime


@dataclass(frozen=True, slots=True)
class ShardStatus:
    number: int
    reachable: bool
    workers: int
    backlog: int
    outboxes: list[OutboxStatus]
    """Those that hold anything."""


@dataclass(frozen=True, slots=True)
class Status:
    guild: str
    name: str
    at: datetime
    """On Redis's clock, like every other time here."""
    healthy: bool
    """Nothing is stuck, besides handlers that wait."""
    workers: list[WorkerStatus]
    agents: list[AgentStatus]
    stuck: list[Stuck]
    """The most pressing kind first, and within a kind the oldest."""
    more_stuck: int
    """Parked, retrying and waiting messages that `stuck` leaves out."""
    waiting: int
    parked: int
    """Those among the handlers that were read. One that was not read counts as `waiting`."""
    unread: int
    """How many waiting or parked handlers were not read, because there are too many."""
    dead_letters: int
    expired_dead_letters: int
    limits: list[LimitStatus]
    schedules: list[ScheduleStatus]
    sampled: bool
    """There were too many to read, so an agent's counts of messages by state may be too low."""
    shards: list[ShardStatus] = field(default_factory=list)
    """Empty for a guild that has only one."""


async def read_status(connection: Connection, guild_id: str, *, most: int, slow_after: float) -> Status:
    broker, directory = connection.broker, connection.catalog.directory
    now_ms, skew_ms = await timers.guild_time(broker)
    now = moment(now_ms)
    inboxes = await busy_inboxes(connection, skew_ms)
    fronts = await asyncio.gather(*(inbox.peek(_FRONT) for inbox in inboxes))
    (described, leases), counts, rate, tally = await asyncio.gather(
        broker.roster(), _counts(connection), rates(connection, now), read_tally(broker)
    )
    waiting_total, waiting = await asyncio.gather(
        instances.count_waiting(broker), waiting_handlers(connection)
    )
    retries, retrying, retries_sampled = await _retries(inboxes, waiting, most)

    workers = sorted(map(WorkerInfo.model_validate_json, described), key=lambda worker: worker.id)
    waits = Counter((message.agent.partition("/")[0], message.state) for message in waiting.values())
    parked = sum(message.state == "parked" for message in waiting.values())
    dead: Counter[str] = Counter()
    for (agent_id, _), count in tally.counts.items():
        dead[agent_id] += count
    patience = {
        "lease": timedelta(seconds=connection.settings.lease),
        "slow_after": timedelta(seconds=slow_after),
    }
    agents, found = (
        [],
        [Stuck.of("retrying", message) for message in await with_compensations(broker, retries)],
    )
    for agent in directory:
        own = {inbox: front for inbox, front in zip(inboxes, fronts, strict=True) if inbox.agent == agent.id}
        hosts, outcomes = [worker for worker in workers if agent.id in worker.agents], counts[agent.id]
        row = AgentStatus(
            id=agent.id,
            workers=len(hosts),
            backlog=sum(inbox.length for inbox in own),
            waiting=waits[agent.id, "waiting"],
            parked=waits[agent.id, "parked"],
            retrying=retrying[agent.id],
            oldest_at=min(filter(None, (front.first_arrived_at for front in own.values())), default=None),
            senders=sorted(
                {m.sender.partition("/")[0] for front in own.values() for m in front.messages if m.sender}
            ),
            rate=round(rate.get(agent.id, 0.0), 2),
            handled=sum(outcomes.values()) - outcomes.get("retried", 0),
            failures=sum(outcomes.get(outcome, 0) for outcome in FAILURES),
            dead_letters=dead[agent.id],
            outcomes=outcomes,
        )
        agents.append(row)
        if not hosts:
            found.append(stuck.unhosted(agent, row.backlog, row.oldest_at))
        elif first := stuck.oldest_ready(front.messages for front in own.values()):
            found += filter(None, [stuck.held_up(first, agent, hosts, age=now - first.since, **patience)])
    longest = heapq.nsmallest(most, waiting.values(), key=lambda each: (each.state != "parked", each.since))
    longest = await with_compensations(broker, longest)
    found += (Stuck.of("parked" if each.state == "parked" else "waiting", each) for each in longest)

    held = Counter(leases.values())
    return Status(
        guild=guild_id,
        name=connection.catalog.about.name or guild_id,
        at=now,
        healthy=all(each.kind == "waiting" for each in found),
        workers=[WorkerStatus(w.id, w.host, w.pid, w.revision, w.agents, held[w.id]) for w in workers],
        agents=agents,
        stuck=sorted(found, key=lambda each: get_args(stuck.Kind).index(each.kind)),
        more_stuck=max(retrying.total() - most, 0) + max(waiting_total - most, 0),
        waiting=max(waiting_total - parked, 0),
        parked=parked,
        unread=max(waiting_total - MOST_RECORDS, 0),
        dead_letters=tally.length,
        expired_dead_letters=counts[""].get("dead_expired", 0),
        limits=await read_limits(broker, connection.catalog.about.limits, waiting.values(), now_ms),
        schedules=await read_schedules(broker, directory),
        sampled=retries_sampled or len(waiting) == MOST_RECORDS or dead.total() < tally.length,
    )


async def _counts(connection: Connection) -> defaultdict[str, dict[str, int]]:
    counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, count in sorted((await handled_log.outcome_counts(connection.broker)).items()):
        agent, _, outcome = name.decode().partition(":")
        counts[agent][outcome] = int(count)
    return counts


async def _retries(
    inboxes: Sequence[Inbox], waiting: Mapping[str, Unfinished], most: int
) -> tuple[list[Unfinished], Counter[str], bool]:
    """The oldest messages that are being retried, how many each agent has, and whether some went unread."""
    backlog = sum(inbox.length for inbox in inboxes)
    shares = {inbox: max(MOST_RECORDS * inbox.length // backlog, _LEAST_SHARE) for inbox in inboxes}
    samples = await asyncio.gather(*(inbox.progress_records(share) for inbox, share in shares.items()))
    failed = [
        (inbox, entry_id)
        for inbox, records in zip(inboxes, samples, strict=True)
        for entry_id, progress in records.items()
        if progress.failures and progress.journal not in waiting
    ]
    oldest = heapq.nsmallest(most, failed, key=lambda each: entry_order(each[1]))
    found = await asyncio.gather(*(inbox.look_up([entry_id]) for inbox, entry_id in oldest))
    return (
        [message for messages in found for message in messages if message.state == "retrying"],
        Counter(inbox.agent for inbox, _ in failed),
        any(
            len(records) == shares[inbox] < inbox.length
            for inbox, records in zip(inboxes, samples, strict=True)
        ),
    )

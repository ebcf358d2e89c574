"""The status of a guild of several shards: that of each shard, put together, and of the outboxes."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar, get_args

from guild.admin.limits import LimitStatus
from guild.admin.status import AgentStatus, OutboxStatus, ShardStatus, Status, WorkerStatus, read_status
from guild.admin.stuck import Kind, Stuck
from guild.client.connection import Connection
from guild.core.errors import Unavailable
from guild.core.ids import DEFAULT_KEY
from guild.streams.commands import outboxes

T = TypeVar("T", Status, AgentStatus, WorkerStatus, LimitStatus)

_PATIENCE = 3.0
_ORDER = get_args(Kind)


async def read_sharded_status(
    connection: Connection, guild_id: str, *, most: int, slow_after: float
) -> Status:
    """A shard that is down is listed as that, and left out of the counts."""

    async def read(shard: Connection) -> tuple[Status | None, ShardStatus]:
        number = shard.keys.shard
        try:
            async with asyncio.timeout(_PATIENCE):
                await shard.catalog.refresh()
            status = await read_status(shard, guild_id, most=most, slow_after=slow_after)
            held = await _read_outboxes(shard, status.at)
        except (Unavailable, TimeoutError):
            return None, ShardStatus(number, reachable=False, workers=0, backlog=0, outboxes=[])
        backlog = sum(agent.backlog for agent in status.agents)
        return status, ShardStatus(number, True, len(status.workers), backlog, held)

    both = await asyncio.gather(*map(read, connection.shards))
    statuses, shards = [status for status, _ in both], [shard for _, shard in both]
    if not (found := [status for status in statuses if status]):
        raise Unavailable(f"No shard at {connection.broker.connector.location} can be reached.")
    lags_after = timedelta(seconds=min(slow_after, 2 * connection.settings.lease))
    troubles = [trouble for shard in shards for trouble in _troubles(shard, found[0].at, lags_after)]
    stuck, left_out = _most_pressing([*troubles, *_named_by_shard(statuses)], most)
    total = _summed(
        found, "more_stuck", "waiting", "parked", "unread", "dead_letters", "expired_dead_letters"
    )
    with_schedules = statuses[connection.at(DEFAULT_KEY).keys.shard]
    return replace(
        total,
        healthy=all(each.kind == "waiting" for each in stuck),
        workers=[_summed(each, "partitions") for each in _by("id", (s.workers for s in found))],
        agents=list(map(_agent, _by("id", (status.agents for status in found)))),
        stuck=stuck,
        more_stuck=total.more_stuck + left_out,
        limits=[
            _summed(each, "running", "used", "waiting") for each in _by("name", (s.limits for s in found))
        ],
        schedules=with_schedules.schedules if with_schedules else [],
        sampled=any(status.sampled for status in found),
        shards=shards,
    )


async def _read_outboxes(shard: Connection, now: datetime) -> list[OutboxStatus]:
    return [
        OutboxStatus(target, size, now - timedelta(milliseconds=await outboxes.age_ms(shard.broker, target)))
        for target, size in sorted((await outboxes.sizes(shard.broker)).by_target.items())
    ]


def _troubles(shard: ShardStatus, now: datetime, lags_after: timedelta) -> Iterable[Stuck]:
    name = f"shard {shard.number}"
    if not shard.reachable:
        yield Stuck("shard", name, "Its node is down or its slot is moving, so its messages wait.")
    for outbox in shard.outboxes:
        if now - outbox.oldest_at > lags_after:
            why = (
                f"Its outbox for shard {outbox.target} holds {outbox.bytes:,} bytes. That shard is down, "
                f"full or moving, or no worker serves {name}."
            )
            yield Stuck("shard", name, why, outbox.oldest_at)


def _named_by_shard(statuses: Sequence[Status | None]) -> Iterable[Stuck]:
    for number, status in enumerate(statuses):
        for each in status.stuck if status else ():
            yield replace(each, why=f"In shard {number}: {each.why}") if each.kind == "unhosted" else each


def _most_pressing(found: list[Stuck], most: int) -> tuple[list[Stuck], int]:
    """Keep as many retrying and as many waiting messages as one shard lists, and count the others."""
    found.sort(key=lambda each: (_ORDER.index(each.kind), each.since.timestamp() if each.since else 0))
    listed, kept = Counter[str](), []
    for each in found:
        listed[group := "waiting" if each.kind == "parked" else each.kind] += 1
        if group not in ("retrying", "waiting") or listed[group] <= most:
            kept.append(each)
    return kept, len(found) - len(kept)


def _agent(rows: list[AgentStatus]) -> AgentStatus:
    total = _summed(
        rows, "backlog", "waiting", "parked", "retrying", "rate", "handled", "failures", "dead_letters"
    )
    return replace(
        total,
        workers=min(row.workers for row in rows),
        rate=round(total.rate, 2),
        oldest_at=min(filter(None, (row.oldest_at for row in rows)), default=None),
        senders=sorted({sender for row in rows for sender in row.senders}),
        outcomes=dict(sum((Counter(row.outcomes) for row in rows), Counter[str]())),
    )


def _by(field: str, lists: Iterable[list[T]]) -> list[list[T]]:
    rows = sorted((row for each in lists for row in each), key=attrgetter(field))
    return [list(group) for _, group in groupby(rows, attrgetter(field))]


def _summed(rows: list[T], *fields: str) -> T:
    sums: dict[str, Any] = {field: sum(map(attrgetter(field), rows)) for field in fields}
    return replace(rows[0], **sums)

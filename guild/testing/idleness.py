"""Tells when nothing in a guild will happen until time passes or a message comes from outside.

Redis counts the unfinished messages. Only the worker knows which of them are held up, behind a handler
that waits or in the pause before a retry.
"""

import math
from typing import NamedTuple

from guild.client.connection import Connection
from guild.client.idleness import work_left
from guild.handling.mailbox import Delivery
from guild.handling.run import Run
from guild.worker.partitions.instance import Instance
from guild.worker.partitions.scheduler import Scheduler
from guild.worker.tenure import Tenure


class _HeldUp(NamedTuple):
    first: tuple[str, bytes]
    messages: int
    retry_at: float


async def next_event(connection: Connection, tenures: list[Tenure]) -> tuple[int, float] | None:
    """The guild's time, and when a timer or a retry is next due. None while there is work to do now."""
    before, left = _held_up(tenures), await work_left(connection)
    if before is None or left.messages != sum(held.messages for held in before):
        return None
    timers = [await shard.broker.due_timers(1) for shard in connection.shards]
    # A timer that fired after the count would be in neither answer, so count once more.
    if left != await work_left(connection) or before != _held_up(tenures):
        return None
    due = [*(first_ms for _, first_ms, _ in timers), *(held.retry_at for held in before)]
    return max(now_ms for now_ms, _, _ in timers), min(due)


def _held_up(tenures: list[Tenure]) -> set[_HeldUp] | None:
    """None if the worker is about to do something."""
    if any(tenure.committer.queue or not tenure.limiter.at_rest for tenure in tenures):
        return None
    found = set()
    for scheduler in schedulers(tenures):
        for instance in scheduler.blocked:
            first = instance.mailbox[0] if instance.mailbox else None
            if not isinstance(first, Delivery) or (instance.run and not _is_at_rest(instance.run)):
                return None
            name, count = (instance.address, first.entry_id), len(instance.mailbox)
            if instance.retrying and first.progress:
                found.add(_HeldUp(name, count, first.progress.retry_at))
            else:
                found.add(_HeldUp(name, count - 1, math.inf))  # Redis leaves out the one that waits.
    return found


def schedulers(tenures: list[Tenure]) -> set[Scheduler[Instance]]:
    return {agent.scheduler for tenure in tenures for agent in tenure.agents.values()}


def _is_at_rest(run: Run) -> bool:
    return not run.life.interruption and bool(run.checkpoints and run.checkpoints.journal.turns.at_rest)

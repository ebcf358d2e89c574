"""Tells when nothing in a guild will happen until time passes or a message comes from outside.

Redis counts the unfinished messages. Only the worker knows which of them are held up, behind a handler
that waits or in the pause before a retry.
"""

import math
from typing import NamedTuple

from guild.client.connection import Connection
from guild.handling.mailbox import Delivery
from guild.handling.run import Run
from guild.worker.tenure import Tenure


class _HeldUp(NamedTuple):
    first: tuple[str, bytes]
    messages: int
    retry_at: float


async def next_event(connection: Connection, tenure: Tenure) -> tuple[int, float] | None:
    """The guild's time, and when a timer or a retry is next due. None while there is work to do now."""
    catalog, before = connection.catalog, _held_up(tenure)
    inboxes = [
        connection.keys.inbox(agent.id, number)
        for agent in catalog.directory
        for number in range(agent.partitions)
    ]
    left = await connection.broker.work_left(catalog.version, inboxes)
    if left is None:
        await catalog.refresh()
        return None
    if before is None or left[0] != sum(held.messages for held in before):
        return None
    now_ms, first_ms, _ = await connection.broker.due_timers(1)
    # A timer that fired after the count would be in neither answer, so count once more.
    if left != await connection.broker.work_left(catalog.version, inboxes) or before != _held_up(tenure):
        return None
    return now_ms, min([first_ms, *(held.retry_at for held in before)])


def _held_up(tenure: Tenure) -> set[_HeldUp] | None:
    """None if the worker is about to do something."""
    if tenure.committer.queue or not tenure.limiter.at_rest:
        return None
    found = set()
    for agent in tenure.agents.values():
        for instance in agent.scheduler.blocked:
            first = instance.mailbox[0] if instance.mailbox else None
            if not isinstance(first, Delivery) or (instance.run and not _is_at_rest(instance.run)):
                return None
            name, count = (instance.address, first.entry_id), len(instance.mailbox)
            if instance.retrying and first.progress:
                found.add(_HeldUp(name, count, first.progress.retry_at))
            else:
                found.add(_HeldUp(name, count - 1, math.inf))  # Redis leaves out the one that waits.
    return found


def _is_at_rest(run: Run) -> bool:
    return not run.life.interruption and bool(run.checkpoints and run.checkpoints.journal.turns.at_rest)

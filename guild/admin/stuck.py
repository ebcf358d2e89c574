"""Decides what is stuck, and says why. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, Self

from guild.admin.unfinished import Unfinished
from guild.core.directory import AgentInfo, WorkerInfo

Kind = Literal["shard", "unhosted", "outdated", "parked", "retrying", "slow", "waiting"]
"""From the most pressing to the least."""


@dataclass(frozen=True, slots=True)
class Stuck:
    kind: Kind
    agent: str
    """A shard, an agent if it is `unhosted`, or else an instance."""
    why: str
    since: datetime | None = None
    until: datetime | None = None
    """The next attempt, or the first deadline of the wait."""
    type: str | None = None
    conversation_id: str | None = None
    journal_id: str | None = None
    compensations: tuple[str, ...] = ()
    """What is sent if its handler ends without success."""

    @classmethod
    def of(cls, kind: Kind, message: Unfinished, why: str = "") -> Self:
        about = (message.since, message.until, message.type, message.conversation_id)
        return cls(kind, message.agent, why or message.why, *about, message.journal_id, message.compensations)


def unhosted(agent: AgentInfo, backlog: int, oldest_at: datetime | None) -> Stuck:
    held = {0: "", 1: ", so 1 message waits"}.get(backlog, f", so {backlog:,} messages wait")
    why = f"No live worker hosts it{held}. Start one, or remove the agent."
    return Stuck("unhosted", agent.id, why, oldest_at)


def oldest_ready(fronts: Iterable[Sequence[Unfinished]]) -> Unfinished | None:
    """Among the first messages of some inboxes, the oldest that no wait or retry holds up."""
    firsts: dict[str, Unfinished] = {}
    for front in fronts:
        for message in front:
            firsts.setdefault(message.agent, message)
    ready = [message for message in firsts.values() if message.state == "queued"]
    return min(ready, key=lambda message: message.since, default=None)


def held_up(
    message: Unfinished,
    agent: AgentInfo,
    hosts: Sequence[WorkerInfo],
    *,
    age: timedelta,
    lease: timedelta,
    slow_after: timedelta,
) -> Stuck | None:
    """Say why a message that is first in line is still unhandled, or return None if it is not overdue."""
    revision = max(worker.revision for worker in hosts)
    # Redis does not know which handlers an old worker has, only that it has had time to use one.
    if revision < agent.revision and age > min(lease, slow_after):
        why = (
            f"Its workers run revision {revision}, and this message may need revision {agent.revision}. "
            "Start a worker with the newer guild file."
        )
        return Stuck.of("outdated", message, why)
    if age > slow_after:
        why = "Still queued or running. Its handler is slow, or the agent needs more workers or concurrency."
        return Stuck.of("slow", message, why)
    return None

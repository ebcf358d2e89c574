"""Who should own which partition. Every worker computes the same answer from the same roster."""

from collections.abc import Sequence

from guild.core.directory import AgentInfo, WorkerInfo
from guild.core.ids import derive_id


def eligible(agent: AgentInfo, workers: Sequence[WorkerInfo]) -> list[str]:
    """Those with the newest revision among its live hosts, so that old code never rewrites new state."""
    hosts = [worker for worker in workers if agent.id in worker.agents]
    if any(worker.id == agent.host for worker in hosts):
        return [str(agent.host)]
    newest = max((worker.revision for worker in hosts), default=0)
    # Each agent has its own order, so that the odd partitions do not all fall to one worker.
    return sorted((w.id for w in hosts if w.revision == newest), key=lambda w: derive_id(f"{agent.id} {w}"))


def fair_shares(owners: Sequence[str | None], workers: Sequence[str]) -> list[str | None]:
    """The next owner of each partition: shares differ by at most one, and owners keep what they can."""
    if not workers:
        return [None] * len(owners)
    share, odd = divmod(len(owners), len(workers))
    room = {worker: share + (rank < odd) for rank, worker in enumerate(workers)}
    planned: list[str | None] = []
    for owner in owners:
        keeps = owner is not None and room.get(owner, 0) > 0
        planned.append(owner if keeps else None)
        if owner is not None and keeps:
            room[owner] -= 1
    takers = iter([worker for worker in workers for _ in range(room[worker])])
    return [owner or next(takers) for owner in planned]

"""Holds back the handlers that add new work to an agent whose backlog is full.

A detached or delayed send starts its conversation's limits afresh, so only `max_backlog` bounds such sends.
The worker keeps an estimate of each backlog, and asks Redis only now and then, or when it looks full.
"""

import asyncio
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from guild.core.directory import AgentInfo
from guild.streams.broker import Broker
from guild.streams.commands.backlogs import backlog
from guild.streams.shards import Shards

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_FRESH_FOR, _WHILE_FULL, _WARN_EVERY = 1.0, 0.1, 60.0


@dataclass(slots=True)
class _Estimate:
    messages: int = 0
    read_at: float = -_FRESH_FOR
    warned_at: float = -_WARN_EVERY
    reading: asyncio.Task[None] | None = None


class Backlogs:
    def __init__(self, shards: Shards, most: int, log: "FilteringBoundLogger") -> None:
        self._shards = shards
        self._most = most
        self._log = log
        self._estimates: dict[tuple[Broker, str], _Estimate] = {}

    async def make_room(self, agent: AgentInfo, key: str) -> None:
        """Count one more message for the agent in the key's shard, after waiting while it has too many."""
        broker = self._shards.at(key)
        estimate = self._estimates.setdefault((broker, agent.id), _Estimate())
        if monotonic() - estimate.read_at > _FRESH_FOR:
            self._read(broker, agent, estimate)
        while estimate.messages >= self._most:
            await asyncio.shield(self._read(broker, agent, estimate))
            if estimate.messages >= self._most and monotonic() - estimate.warned_at > _WARN_EVERY:
                estimate.warned_at = monotonic()
                self._log.warning(
                    "Detached and delayed sends wait, since max_backlog is reached", to=agent.id
                )
        estimate.messages += 1

    def _read(self, broker: Broker, agent: AgentInfo, estimate: _Estimate) -> asyncio.Task[None]:
        async def read() -> None:
            try:
                await asyncio.sleep(max(estimate.read_at + _WHILE_FULL - monotonic(), 0))
                estimate.messages = await backlog(broker, agent.id, agent.partitions)
            finally:
                estimate.read_at, estimate.reading = monotonic(), None

        if estimate.reading is None:
            # It serves every handler, so it must not count as a task of the one that happened to start it.
            estimate.reading = asyncio.create_task(read(), name="guild-backlog", context=Context())
            estimate.reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return estimate.reading

    def close(self) -> None:
        for estimate in self._estimates.values():
            if estimate.reading:
                estimate.reading.cancel()

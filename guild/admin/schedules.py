"""The `@every` and `@cron` methods of a guild, and when each runs next."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from guild.core.directory import Directory
from guild.outbound.clock import moment
from guild.streams.broker import Broker
from guild.streams.commands import timers


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    agent: str
    method: str
    every: float | None
    """The seconds between ticks of `@every`."""
    crons: tuple[str, ...]
    """The schedules of `@cron`, such as `UTC 0 9 * * *`."""
    next_at: datetime | None
    """None until a worker has hosted the agent."""
    unhandled: bool
    """Its last tick is still queued or running, and no other is sent until that ends."""


async def read_schedules(broker: Broker, directory: Directory) -> list[ScheduleStatus]:
    return await asyncio.gather(
        *(
            _read(broker, agent.id, method, agent.periods.get(method), (agent.crons or {}).get(method, ()))
            for agent in directory
            for method in sorted({*agent.periods, *(agent.crons or ())})
        )
    )


async def _read(
    broker: Broker, agent: str, method: str, every: float | None, crons: tuple[str, ...]
) -> ScheduleStatus:
    name = f"{agent}.{method}"
    (unhandled, cron_due), tick = await asyncio.gather(
        timers.schedule_fields(broker, f"tick:{name}", f"due:{name}"),
        timers.find(broker, f"tick:{name}".encode()),
    )
    times = [moment(float(due)) for due in (crons and cron_due, every and tick and tick[0]) if due]
    return ScheduleStatus(agent, method, every, crons, min(times, default=None), bool(unhandled))

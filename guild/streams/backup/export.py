"""Reads a guild as it is at one moment, by pausing its writes.

The pause lasts only a few seconds unless it is renewed, and it is renewed only as the reading goes on. So a
backup that is killed or stuck cannot hold the guild up.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from guild.core.directory import AgentInfo, WorkerInfo
from guild.core.envelope import BASE_FORMAT
from guild.core.errors import BrokerError, GuildError
from guild.streams.backup.records import Record, stored_keys
from guild.streams.broker import Broker, as_dict

PAUSE_MS = 3000


async def export(broker: Broker, write: Callable[[list[Record]], None]) -> int:
    """Pass all of a guild's records to `write`, and return Redis's time in ms at the end.

    If this raises, the records are not consistent. The broker must be pinned to one server.
    """
    await _refuse_old_workers(broker)
    pause = _Pause(broker)
    try:
        await pause.take()
        before = await _footprint(broker)
        async for keys in stored_keys(broker):
            await pause.keep()
            cursor = b""
            while keys:
                page = broker.script("export", [key.decode() for key in keys], [cursor])
                records, finished, cursor = await broker.call(*page)
                del keys[:finished]
                write(records)
                await pause.keep()
        after = await _footprint(broker)
        await _refuse_old_workers(broker)
        ended_ms = await pause.renew()
    finally:
        await pause.end()
    if before != after:
        raise BrokerError(
            "The guild changed during the backup: a deploy declared agents, or a client of the first "
            "release wrote to it. Upgrade or stop such clients, and try again."
        )
    return ended_ms


class _Pause:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._id = secrets.token_hex(8)
        self._renewed_at = monotonic()

    async def take(self) -> None:
        if await self._run("take") is None:
            raise BrokerError("Another backup of this guild is running. Try again when it has ended.")

    async def keep(self) -> None:
        if monotonic() - self._renewed_at > PAUSE_MS / 10_000:
            await self.renew()

    async def renew(self) -> int:
        """Return Redis's time, if the guild has been paused without a break."""
        if (now_ms := await self._run("renew")) is None:
            raise BrokerError(
                f"The backup stalled for over {PAUSE_MS / 1000:g} s, so the guild went on without it. "
                "Try again, with a faster disk or nearer to Redis."
            )
        return now_ms

    async def end(self) -> None:
        with suppress(GuildError):  # It runs out by itself.
            await self._run("end")

    async def _run(self, action: str) -> int | None:
        broker, self._renewed_at = self._broker, monotonic()
        now_ms: int | None = await broker.call(
            *broker.script("pause", (broker.keys.meta,), (self._id, action, PAUSE_MS))
        )
        return now_ms


async def _refuse_old_workers(broker: Broker) -> None:
    workers, _ = await broker.roster()
    if old := [
        each.id for each in map(WorkerInfo.model_validate_json, workers) if each.format == BASE_FORMAT
    ]:
        raise BrokerError(
            f"Workers of the first release cannot pause for a backup: {', '.join(old)}. "
            "Upgrade or stop them, and try again."
        )


async def _footprint(broker: Broker) -> list[object]:
    """Values of which one changes with any write by a process that does not know of the pause.

    Such a write adds a message or a timer, removes a dead letter, notifies somebody or changes the directory.
    """
    keys = broker.keys
    agents = map(AgentInfo.model_validate_json, sorted((await broker.read_directory()).agents))
    streams = [keys.dead, *(keys.inbox(agent.id, n) for agent in agents for n in range(agent.partitions))]
    meta = as_dict(await broker.call("HGETALL", keys.meta))
    sizes = await asyncio.gather(
        broker.call("ZCARD", keys.timers), *(broker.call("XLEN", stream) for stream in streams)
    )
    # Workers may come and go, and each such change is one signal.
    signals = int(meta.get(b"rings:signals", 0)) - int(meta.get(b"roster", 0))
    return [signals, *map(meta.get, (b"version", b"rings:news", b"logged")), *sizes]

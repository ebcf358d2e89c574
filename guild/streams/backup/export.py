"""Reads a guild as it is at one moment, by pausing the writes of all its shards.

The pause lasts only a few seconds unless it is renewed, and it is renewed only as the reading goes on. So a
backup that is killed or stuck cannot hold the guild up.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from guild.core.directory import AgentInfo, WorkerInfo
from guild.core.envelope import BASE_FORMAT
from guild.core.errors import BrokerError, GuildError
from guild.streams.backup.file import BackupWriter
from guild.streams.backup.records import stored_keys
from guild.streams.broker import Broker, as_dict

PAUSE_MS = 3000


async def export(
    shards: Sequence[Broker],
    backup: BackupWriter,
    pause_ids: Sequence[str],
    empty_outboxes: Callable[[], Awaitable[None]],
) -> int:
    """Write all of a guild's records, and return Redis's time in ms at the end.

    If this raises, the records are not consistent. Each broker must be pinned to one server. A writer whose
    id is in `pause_ids` may write to that shard during the pause, so that the outboxes can be emptied.
    """
    await _refuse_old_workers(shards[0])
    pause = _Pause(shards, pause_ids)
    try:
        await pause.take()
        emptying = asyncio.ensure_future(empty_outboxes())
        try:
            while not (await asyncio.wait([emptying], timeout=PAUSE_MS / 10_000))[0]:
                await pause.renew()
            await emptying
        finally:
            emptying.cancel()
        before = await asyncio.gather(*map(_footprint, shards))
        for broker in shards:
            backup.begin_shard(broker.keys.shard)
            await _export_shard(broker, backup, pause)
        after = await asyncio.gather(*map(_footprint, shards))
        await _refuse_old_workers(shards[0])
        ended_ms = await pause.renew()
    finally:
        await pause.end()
    if before != after:
        raise BrokerError(
            "The guild changed during the backup: a deploy declared agents, or a client of the first "
            "release wrote to it. Upgrade or stop such clients, and try again."
        )
    return ended_ms


async def _export_shard(broker: Broker, backup: BackupWriter, pause: "_Pause") -> None:
    async for keys in stored_keys(broker):
        await pause.keep()
        cursor = b""
        while keys:
            page = broker.script("export", [key.decode() for key in keys], [cursor])
            records, finished, cursor = await broker.call(*page)
            del keys[:finished]
            backup.write(records)
            await pause.keep()


class _Pause:
    def __init__(self, shards: Sequence[Broker], ids: Sequence[str]) -> None:
        self._pauses = list(zip(shards, ids, strict=True))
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
        """The latest of the shards' times, or None unless every shard's pause is this backup's."""
        self._renewed_at = monotonic()
        times = await asyncio.gather(
            *(
                broker.call(*broker.script("pause", (broker.keys.meta,), (pause_id, action, PAUSE_MS)))
                for broker, pause_id in self._pauses
            )
        )
        return None if None in times else int(max(times))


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

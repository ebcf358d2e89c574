"""Writes a backup's records into an empty guild.

Until the last step, `meta` has a format that every release refuses, so nothing can run on a part of a guild.
The first shard is closed first and opened last, since every process starts there.
"""

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from itertools import chain

from guild.core.envelope import BASE_FORMAT
from guild.core.errors import BrokerError
from guild.core.settings import MIB
from guild.streams.backup.records import COMMANDS, Placed, Record, stored_keys
from guild.streams.broker import RESTORING, Broker, as_dict

_MOST_VALUES = 4000
_MOST_LAG_MS = 5000
# A restored guild is a new generation, with no pause and with empty notification streams.
_NOT_RESTORED: tuple[bytes, ...] = (
    b"generation",
    b"version",
    b"restored",
    b"pause",
    b"rings:signals",
    b"rings:news",
)
_NOT_RESTORED += (b"rings:arrivals",)


async def restore(shards: Sequence[Broker], records: Iterable[Placed], taken_ms: int) -> None:
    """`taken_ms` is the source's time at the end of the backup. Each broker must be pinned to one server."""
    unfinished = await _is_restoring(shards[0])
    for broker in shards:
        await _await_clock(broker, taken_ms)
        if not unfinished:
            async for keys in stored_keys(broker):
                if keys:
                    raise _not_empty(broker)
    steps = list(map(_Steps, shards))
    for each in steps:
        await each.begin(unfinished)
    metas: list[dict[bytes, bytes]] = [{} for _ in shards]
    for shard, record in records:
        if record[1] == b"meta":
            metas[shard] |= as_dict(record[2:])
        else:
            await steps[shard].add(record)
    version = secrets.token_hex(8).encode()
    for each, meta in reversed(list(zip(steps, metas, strict=True))):
        stored_format = meta.pop(b"format", b"%d" % BASE_FORMAT)
        for field, value in meta.items():
            if field not in _NOT_RESTORED:
                await each.add([b"hash", b"meta", field, value])
        await each.add([b"hash", b"meta", b"format", stored_format, b"version", version])
        await each.flush()


async def _is_restoring(broker: Broker) -> bool:
    return bool(await broker.call("HGET", broker.keys.meta, "format") == b"%d" % RESTORING)


class _Steps:
    """Gathers records into the numbered steps of `lua/restore.lua`."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._id = secrets.token_hex(8)
        self._number = 0
        self._clear()

    async def begin(self, unfinished: bool) -> None:
        """Close the shard, and remove what an `unfinished` restore has left in it."""
        broker = self._broker
        if unfinished and broker.keys.shard:
            await broker.call("UNLINK", broker.keys.meta)
        await self.flush()
        async for keys in stored_keys(broker):
            for key in keys:
                if key.decode() != broker.keys.meta:
                    await self.add([b"clear", broker.keys.name_of(key.decode()).encode()])

    async def add(self, record: Record) -> None:
        kind, name, *values = record
        if kind == b"zset":
            if name.startswith(b"kept-for:"):  # Its members are keys, which may have been another shard's.
                values[::2] = [
                    self._broker.keys.prefix.encode() + key.partition(b"}:")[2] for key in values[::2]
                ]
            values.reverse()  # Each score goes before its member.
        elif kind == b"emptied":
            values += (b"", b"")  # Only an entry can make a stream.
        elif kind == b"hash" and name == b"leases":
            # Epochs go on rising, since records of waits and the `epochs:` fields of `meta` refer to them.
            values[1::2] = [lease.partition(b" ")[0] for lease in values[1::2]]
        command, *options = COMMANDS[kind]
        index = self._keys.setdefault(self._broker.keys.prefix + name.decode(), len(self._keys) + 1)
        self._args += chain((2 + len(options) + len(values), command, index), options, values)
        self._size += sum(map(len, values))
        if self._size > MIB or len(self._args) > _MOST_VALUES:
            await self.flush()

    async def flush(self) -> None:
        args = (self._id, self._number, RESTORING, *self._args)
        if not await self._broker.call(*self._broker.script("restore", [*self._keys], args)):
            if not self._number:
                raise _not_empty(self._broker)
            raise BrokerError("Another restore has taken this guild over, or it was deleted meanwhile.")
        self._number += 1
        self._clear()

    def _clear(self) -> None:
        self._keys = {self._broker.keys.meta: 1}
        self._args: list[object] = []
        self._size = 0


async def _await_clock(broker: Broker, taken_ms: int) -> None:
    """Entry ids are times of arrival and never fall, so behind them new messages would miss deadlines."""
    seconds, microseconds = await broker.call("TIME")
    lag_ms = taken_ms - int(seconds) * 1000 - int(microseconds) // 1000
    if lag_ms > _MOST_LAG_MS:
        raise BrokerError(
            f"By the clock of Redis at {broker.connector.location}, the backup was taken "
            f"{lag_ms // 1000} s in the future. Set that clock right, or wait that long. Nothing was written."
        )
    await asyncio.sleep(max(lag_ms, 0) / 1000)


def _not_empty(broker: Broker) -> BrokerError:
    others = f" or guild:{{{broker.keys.guild_id}#*" if broker.keys.shards > 1 else ""
    pattern = f"guild:{{{broker.keys.guild_id}}}:*{others}"
    return BrokerError(
        f"Redis at {broker.connector.location} already holds this guild, so nothing was written. Restore "
        f"to another server or database, or stop the guild's workers and clients and delete the keys that "
        f"match {pattern} first."
    )

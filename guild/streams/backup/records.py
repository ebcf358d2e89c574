"""The records that a backup consists of, and which of a guild's keys it covers.

A record is a kind, a key's name without the guild's prefix, and values. `lua/reads/export.lua` makes them.
"""

from collections.abc import AsyncIterator

from guild.streams.broker import Broker

Record = list[bytes]
Placed = tuple[int, Record]
"""A record with the number of its shard."""

COMMANDS: dict[bytes, tuple[str, ...]] = {
    b"clear": ("UNLINK",),
    b"string": ("SET",),
    b"hash": ("HSET",),
    b"set": ("SADD",),
    b"zset": ("ZADD",),
    b"list": ("RPUSH",),
    b"entry": ("XADD",),
    b"last-id": ("XSETID",),
    b"emptied": ("XADD", "MAXLEN", "0"),
    b"expiry": ("PEXPIREAT",),
}
"""For each kind of record, the command that restores it and the arguments that precede its values."""

_OF_LIVE_PROCESSES = {b"heartbeats", b"workers", b"signals", b"news", b"outcomes", b"nudge", b"line"}
_OF_LIVE_PROCESSES |= {b"arrivals"}
_OF_COURIERS = {b"outbox", b"outboxes", b"marks"}  # A backup has the outboxes emptied first.
_LEFT_OUT = _OF_LIVE_PROCESSES | _OF_COURIERS


async def stored_keys(broker: Broker) -> AsyncIterator[list[bytes]]:
    """A shard's keys in pages, without those that only serve live processes.

    A page may be empty, and a key may come twice.
    """
    prefix, cursor = broker.keys.prefix, b"0"
    while True:
        cursor, keys = await broker.call("SCAN", cursor, "MATCH", f"{prefix}*", "COUNT", 1000)
        yield [key for key in keys if key[len(prefix) :].partition(b":")[0] not in _LEFT_OUT]
        if not int(cursor):
            return

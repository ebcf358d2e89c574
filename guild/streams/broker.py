"""`Broker` gives access to one shard of a guild in Redis: its keys, its connections, and the scripts that
write no batch. Most guilds have only one shard.
"""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

from guild.core.envelope import BASE_FORMAT, FORMAT
from guild.core.errors import BrokerError
from guild.core.settings import MIB
from guild.streams.connect.connector import Connector
from guild.streams.keys import Keys
from guild.streams.link import Link, ServerChanged
from guild.streams.pipeline import Pipeline
from guild.streams.scripts import script_command, writes
from guild.streams.wire import Command

Entry = tuple[bytes, list[bytes]]
"""A stream entry's id and its flat fields."""

RESTORING = 9999
"""The storage format of a guild whose restore has not finished. Every release refuses it."""


class StoredDirectory(NamedTuple):
    generation: str
    version: str
    about: bytes | None
    agents: list[bytes]


class Beat(NamedTuple):
    """Redis's reply to a worker's heartbeat, which says what the worker may need to look at again."""

    now_ms: int
    skew_ms: int
    version: str
    roster: int
    start: str
    next_timer_ms: float


class Broker:
    """One shard's keys and connections.

    Reads share one pipelined connection. A caller that blocks or writes batches takes a `Link` of its own,
    so that it does not hold up the others.
    """

    def __init__(
        self,
        connector: Connector,
        keys: Keys,
        *,
        timeout: float,
        patience: float | None,
        pinned: bool = False,
        identity: str | None = None,
    ) -> None:
        self.connector = connector
        self.keys = keys
        self._links: list[Link] = []
        self._options: dict[str, Any] = {
            "timeout": timeout,
            "patience": patience,
            "pinned": pinned,
            "identity": identity,
        }
        self._pipeline = Pipeline(self.link())
        self.call = self._pipeline.call
        self._cancel_search: tuple[bytes, bytes] = (b"", b"0")
        """How far `work_left` has looked for waiting handlers that were cancelled, and for which cancels."""

    def link(self, **options: Any) -> Link:
        """Make a new link, which connects on first use and closes with the broker."""
        self._links.append(Link(self.connector, **self._options | options))
        return self._links[-1]

    def twin(self, **options: Any) -> "Broker":
        """Make a broker for the same guild with links of its own, for another thread or for a worker."""
        return Broker(self.connector, self.keys, **self._options | options)

    def for_shard(self, keys: Keys) -> "Broker":
        return Broker(self.connector.for_shard(keys.prefix), keys, **self._options)

    def set_timeouts(self, *, timeout: float, patience: float) -> None:
        self._options |= {"timeout": timeout, "patience": patience}
        for link in self._links:
            link.timeout, link.patience = timeout, link.patience and patience

    @property
    def identity(self) -> str | None:
        """The identity of the server that the last read reached, as `Connector.connect` gave it."""
        return self._pipeline.link.identity

    @property
    def failing(self) -> bool:
        return any(link.failing for link in self._links)

    @property
    def seems_down(self) -> bool:
        return any(link.retrying for link in self._links)

    async def close(self) -> None:
        await self._pipeline.close()
        for link in self._links:
            link.close()

    def script(self, name: str, keys: Sequence[str], args: Sequence[Any] = ()) -> Command:
        keys = (*keys, self.keys.absent) if writes(name) else keys
        return script_command(name, keys, args, flags=self.connector.location.kind != "memory")

    def _run(self, name: str, keys: Sequence[str], *args: Any) -> asyncio.Future[Any]:
        return self.call(*self.script(name, keys, args))

    # The directory

    async def directory_version(self) -> bytes | None:
        """None if Redis does not hold the guild."""
        version: bytes | None = await self.call("HGET", self.keys.meta, "version")
        return version

    async def read_directory(self) -> StoredDirectory:
        (stored_format, generation, version, about), agents = await self._run(
            "directory", (self.keys.meta, self.keys.directory)
        )
        if stored_format and int(stored_format) == RESTORING:
            raise BrokerError(
                "A restore of this guild has not finished. Wait for it, or run `guild restore` again."
            )
        if stored_format and int(stored_format) > FORMAT:
            raise BrokerError(
                f"Redis holds this guild in storage format {int(stored_format)}, and this release of Guild "
                f"reads format {FORMAT}. Upgrade Guild. Nothing was changed."
            )
        return StoredDirectory(_text(generation), _text(version), about, agents)

    async def declare(
        self,
        *,
        version: str,
        new_version: str,
        about: bytes,
        agents: Mapping[str, bytes],
        must_be_empty: Sequence[str],
    ) -> str:
        keys = (self.keys.meta, self.keys.directory, self.keys.signals, *must_be_empty)
        changes = [part for change in agents.items() for part in change]
        stamp = FORMAT if self.keys.shards > 1 else BASE_FORMAT  # Format 1 would see only the first shard.
        args = (version, new_version, stamp, about, secrets.token_hex(8), *changes)
        return _text(await self._run("declare", keys, *args))

    async def holds_anything(self, key: str) -> bool:
        """A stream without entries holds nothing."""
        if await self.call("TYPE", key) in ("stream", b"stream"):
            return bool(await self.call("XLEN", key))
        return bool(await self.call("EXISTS", key))

    async def delete_guild(self) -> None:
        """Remove every key of the guild. It scans the whole server, so it is meant for tests."""
        cursor = b"0"
        while True:
            cursor, keys = await self.call("SCAN", cursor, "MATCH", f"{self.keys.prefix}*", "COUNT", 1000)
            if keys:
                await self.call("UNLINK", *keys)
            if not int(cursor):
                return

    # Workers and leases

    async def heartbeat(
        self,
        *,
        worker: str,
        lease_ms: int,
        generation: str,
        writer: str,
        writer_ttl_ms: int,
        join: Sequence[Any] = (),
    ) -> Beat:
        """Record that a worker is alive. Raises `ServerChanged` if it has expired, or the guild is lost.

        To join, a worker passes its description and an id for this start as `join`.
        """
        k = self.keys
        keys = (k.meta, k.heartbeats, k.workers, k.signals, k.timers, writer)
        reply = await self._run("heartbeat", keys, worker, lease_ms, generation, writer_ttl_ms, *join)
        if isinstance(reply, bytes):
            raise ServerChanged("Redis has lost the guild." if reply == b"lost" else "The lease ran out.")
        now, skew, version, roster, start, timer = reply
        return Beat(int(now), int(skew), _text(version), int(roster), _text(start), float(timer))

    async def leave(self, worker: str) -> None:
        k = self.keys
        await self._run("leave", (k.meta, k.heartbeats, k.workers, k.signals), worker)

    async def roster(self) -> tuple[list[bytes], dict[str, str]]:
        """The live workers' descriptions, and the worker that each held lease names."""
        k = self.keys
        workers, leases = await self._run("roster", (k.heartbeats, k.workers, k.leases))
        words = {field.decode(): lease.decode().split() for field, lease in as_dict(leases).items()}
        return workers, {field: lease[1] for field, lease in words.items() if len(lease) > 1}

    async def claim(self, *, worker: str, tenure: str, fields: Sequence[str]) -> list[tuple[str, str, bool]]:
        """Take the leases that no other live worker holds.

        For each one taken, it returns the field, the new value, and whether the last holder left without
        releasing it.
        """
        taken = await self._run("claim", (self.keys.heartbeats, self.keys.leases), worker, tenure, *fields)
        return [(field.decode(), lease.decode(), bool(abandoned)) for field, lease, abandoned in taken]

    # Timers, inboxes and logs

    async def due_timers(self, most: int) -> tuple[int, float, list[tuple[str, int, bytes]]]:
        """Return the guild's time, the first timer's due time, and each due timer's id, time and data."""
        k = self.keys
        now, first, due = await self._run("due", (k.meta, k.timers, k.timer_data), most, 4 * MIB)
        return (
            int(now),
            float(first),
            [(name.decode(), math.floor(float(at)), data) for name, at, data in due],
        )

    async def fetch(self, inbox: str, entry_ids: Sequence[bytes], most_bytes: int) -> list[list[bytes]]:
        return list(await self._run("fetch", (inbox,), most_bytes, *entry_ids))

    async def work_left(self, version: str, inboxes: Sequence[str]) -> tuple[int, list[int]] | None:
        """The count of what is queued or running, and each inbox's length. None if `version` is stale."""
        k = self.keys
        keys = (k.meta, k.timers, k.waiting, k.cancelled, *inboxes)
        reply = await self._run("idle", keys, version, *self._cancel_search)
        # Only the first call restarts the search for new cancels, or a flow of them could keep it going.
        cancels = reply[2]
        while not isinstance(reply, bytes):
            work, lengths, _, cursor = reply
            self._cancel_search = (cancels, cursor)
            if work or cursor == b"done":
                return work, lengths
            reply = await self._run("idle", keys, version, b"", cursor)
        return None

    async def sweep(self, dead_letter_ttl_ms: int) -> tuple[int, int]:
        """Remove expired dead letters and cancels. Returns how many letters went, and cancels remain."""
        k = self.keys
        keys = (k.dead, k.counts, k.cancelled, k.meta)
        expired, cancels = await self._run("sweep", keys, dead_letter_ttl_ms)
        return expired, cancels

    def wake_reader(self, stream: str) -> asyncio.Future[Any]:
        """End the blocking read that includes this wakeup stream."""
        return self._run("wakeup", (stream,))

    async def last_entry(self, stream: str) -> Entry | None:
        entries: list[Entry] = await self.call("XREVRANGE", stream, "+", "-", "COUNT", 1)
        return entries[0] if entries else None

    async def scan(
        self, key: str, command: str = "HSCAN", count: int = 1000
    ) -> AsyncIterator[tuple[bytes, bytes]]:
        """A whole hash or sorted set, a page at a time. An item can come twice."""
        cursor = b"0"
        while True:
            cursor, page = await self.call(command, key, cursor, "COUNT", count)
            for item in as_dict(page).items():
                yield item
            if not int(cursor):
                return


def as_dict(flat: Sequence[bytes]) -> dict[bytes, bytes]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def entry_order(entry_id: bytes) -> tuple[int, int]:
    """The milliseconds and the sequence number of a stream entry's id."""
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence or 0)


def _text(value: bytes | None) -> str:
    return value.decode() if value else ""

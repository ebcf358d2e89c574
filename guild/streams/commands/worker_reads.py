"""What a worker reads besides its inboxes: states, progress, journals, sessions and cancels."""

import asyncio
from collections.abc import Sequence

from guild.streams.broker import Broker, as_dict


class WorkerReads:
    """A method that returns a future has queued its read already, so reads keep the order of the calls."""

    def __init__(self, broker: Broker, shards: Sequence[Broker] | None = None) -> None:
        """All is read from `broker` but sessions, which may be in another of the `shards`."""
        self.shard, self.shards = broker.keys.shard, broker.keys.shards
        self._broker = broker
        self._brokers = shards or {self.shard: broker}
        self._keys = broker.keys

    @property
    def seems_down(self) -> bool:
        return self._broker.seems_down

    def states(self, state_key: str, instance_keys: Sequence[str]) -> asyncio.Future[list[bytes | None]]:
        return self._broker.call("HMGET", state_key, *instance_keys)

    async def inheritance(
        self, inbox: str, progress_key: str, lease_field: str
    ) -> tuple[int, bytes, list[int]]:
        """What a partition's new owner finds.

        That is how many of its messages have progress, the id of its last entry, and the epochs that
        `Effects.note_epochs` last wrote.
        """
        begun, last, epochs = await asyncio.gather(
            self._broker.call("HLEN", progress_key),
            self._broker.call("XREVRANGE", inbox, "+", "-", "COUNT", 1),
            self._broker.call("HGET", self._keys.meta, f"epochs:{lease_field}"),
        )
        return begun, last[0][0] if last else b"0", list(map(int, (epochs or b"").split()))

    async def progress(self, progress_key: str, entry_ids: Sequence[bytes]) -> list[bytes | None]:
        return list(await self._broker.call("HMGET", progress_key, *entry_ids)) if entry_ids else []

    async def waits(self, journal_ids: Sequence[str]) -> list[bytes | None]:
        """What the handler of each journal waits for, or None for one that is not waiting."""
        return list(await self._broker.call("HMGET", self._keys.waiting, *journal_ids)) if journal_ids else []

    async def entries(self, inbox: str, entry_ids: Sequence[bytes], most_bytes: int) -> list[list[bytes]]:
        """The fields of the first of these entries, up to a size. One that is gone has none."""
        return await self._broker.fetch(inbox, entry_ids, most_bytes)

    async def last_entry_by(self, inbox: str, until_ms: int) -> bytes | None:
        """The id of the newest entry that had arrived by this time on Redis's clock."""
        found = await self._broker.call("XREVRANGE", inbox, until_ms, "-", "COUNT", 1)
        return bytes(found[0][0]) if found else None

    async def journal(self, journal_id: str) -> dict[str, bytes]:
        stored = as_dict(await self._broker.call("HGETALL", self._keys.journal(journal_id)))
        return {field.decode(): value for field, value in stored.items()}

    def journal_fields(self, journal_id: str, fields: Sequence[str]) -> asyncio.Future[list[bytes | None]]:
        return self._broker.call("HMGET", self._keys.journal(journal_id), *fields)

    def session_fields(self, shard: int, session_id: str, *fields: str) -> asyncio.Future[list[bytes | None]]:
        broker = self._brokers[shard]
        return broker.call("HMGET", broker.keys.session(session_id), *fields)

    def moves(self, shard: int, session_id: str) -> asyncio.Future[list[bytes]]:
        broker = self._brokers[shard]
        return broker.call("LRANGE", broker.keys.moves(session_id), 0, -1)

    async def cancelled_conversations(self) -> set[str]:
        return {each.decode() async for each, _ in self._broker.scan(self._keys.cancelled, "ZSCAN")}

    async def has_timer(self, timer_id: str) -> bool:
        return await self._broker.call("ZSCORE", self._broker.keys.timers, timer_id) is not None

    async def early(self, agent: str, key: str) -> dict[bytes, bytes]:
        return as_dict(await self._broker.call("HGETALL", self._keys.early(agent, key)))

    def count_early(self, agent: str, key: str) -> asyncio.Future[int]:
        return self._broker.call("HLEN", self._keys.early(agent, key))

    def map_value(self, agent: str, key: str, name: str, field: str) -> asyncio.Future[bytes | None]:
        return self._broker.call("HGET", self._keys.state_map(agent, key, name), field)

    async def map_size(self, agent: str, key: str, name: str, fields: Sequence[str]) -> tuple[int, int]:
        """How many fields a map has, and how many of these are among them."""
        stored = self._keys.state_map(agent, key, name)
        pages = [fields[start : start + 1000] for start in range(0, len(fields), 1000)]
        size, *found = await asyncio.gather(
            self._broker.call("HLEN", stored), *(self._broker.call("HMGET", stored, *page) for page in pages)
        )
        return size, sum(value is not None for page in found for value in page)

    async def map_page(self, agent: str, key: str, name: str, cursor: str) -> tuple[str, dict[str, str]]:
        stored = self._keys.state_map(agent, key, name)
        following, page = await self._broker.call("HSCAN", stored, cursor, "COUNT", 500)
        return following.decode(), {field.decode(): value.decode() for field, value in as_dict(page).items()}

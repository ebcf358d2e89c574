"""What a worker reads besides its inboxes: states, progress, journals, sessions and cancels."""

import asyncio
from collections.abc import Sequence

from guild.streams.broker import Broker, as_dict


class WorkerReads:
    """A method that returns a future has queued its read already, so reads keep the order of the calls."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._keys = broker.keys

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

    def session_fields(self, session_id: str, *fields: str) -> asyncio.Future[list[bytes | None]]:
        return self._broker.call("HMGET", self._keys.session(session_id), *fields)

    def moves(self, session_id: str) -> asyncio.Future[list[bytes]]:
        return self._broker.call("LRANGE", self._keys.moves(session_id), 0, -1)

    async def cancelled_conversations(self) -> set[str]:
        return {each.decode() async for each, _ in self._broker.scan(self._keys.cancelled, "ZSCAN")}

    async def has_timer(self, timer_id: str) -> bool:
        return await self._broker.call("ZSCORE", self._broker.keys.timers, timer_id) is not None

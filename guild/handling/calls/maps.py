"""What a run reads from its instance's `StateMap`s, and the changes that it has yet to commit.

A key that the run has written is served from memory for the rest of the run. Every other read goes through
the journal, since a later checkpoint may overwrite what it saw. So a replay reads what the first run did.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from guild.core.errors import LimitExceeded
from guild.core.settings import MIB
from guild.core.workflows.state_map import outside_handler
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.interfaces import InstanceAccess
from guild.handling.map_writes import MapWrites
from guild.handling.outbox import Outbox
from guild.journal import activity

MOST_BYTES = 256 * MIB
"""For all of a run's reads and writes. It keeps them in memory, and one commit may have to carry them."""

_remember = cancelled_in_turn(Checkpoints.remember)


class RunMaps:
    def __init__(
        self, instance: InstanceAccess, outbox: Outbox, checkpoints: Callable[[], Checkpoints]
    ) -> None:
        self.settings = outbox.settings
        self._instance = instance
        self._outbox = outbox
        self._writes = outbox.map_writes = MapWrites(instance.agent_id, instance.key)
        self._reads = outbox.services.reads
        self._checkpoints = checkpoints
        self._bytes = 0

    async def get(self, name: str, key: str) -> bytes | None:
        self._check_caller(name)
        known = self._writes.known(name)
        if key not in known:

            async def look() -> str | None:
                value = await self._reads.map_value(*self._place(name), key)
                return value.decode() if value else None

            found = await self._read(f"{name}[{key}]", look)
            stored = found.encode() if found else None
            self._charge(_size(key, stored))
            return known.get(key, stored)
        return known[key]

    def put(self, name: str, key: str, value: bytes | None) -> None:
        self._check_caller(name)
        self._outbox.is_root()
        known = self._writes.known(name)
        self._charge(_size(key, value) - (_size(key, known[key]) if key in known else 0))
        self._writes.put(name, key, value)

    async def count(self, name: str) -> int:
        self._check_caller(name)

        async def look() -> int:
            changed = dict(self._writes.known(name))
            total, present = await self._reads.map_size(*self._place(name), list(changed))
            return total - present + sum(value is not None for value in changed.values())

        return int(await self._read(f"{name} count", look))

    async def items(self, name: str) -> AsyncIterator[tuple[str, bytes]]:
        self._check_caller(name)
        known, seen, cursor, scanned = self._writes.known(name), set[str](), "0", "0"

        async def look() -> tuple[str, dict[str, str]]:
            """Each run scans from the start, since a recorded cursor may be that of another server."""
            nonlocal scanned
            while True:
                scanned, page = await self._reads.map_page(*self._place(name), scanned)
                if (unseen := {key: page[key] for key in page if key not in seen}) or scanned == "0":
                    return scanned, unseen

        while True:
            cursor, page = await self._read(f"{name} from {cursor}", look)
            self._charge(sum(_size(key, stored.encode()) for key, stored in page.items()))
            for key, stored in page.items():
                if key not in seen and (value := known.get(key, stored.encode())) is not None:
                    seen.add(key)
                    yield key, value
            if cursor == "0":
                break
        for key in [key for key in known if key not in seen]:
            if (value := known[key]) is not None:
                yield key, value

    async def _read(self, target: str, look: Callable[[], Awaitable[Any]]) -> Any:
        if self._outbox.read_only:
            return await look()

        async def look_after_commits() -> Any:
            await self._instance.changes.drain()
            return await look()

        return await _remember(self._checkpoints(), "map", target, look_after_commits)

    def _charge(self, size: int) -> None:
        if self._bytes + size > MOST_BYTES and not self._outbox.read_only:
            raise LimitExceeded(
                "max_sends",
                f"The handler read and wrote over {MOST_BYTES // MIB} MiB of its StateMaps. "
                "Split the work over several messages.",
            )
        self._bytes += size

    def _place(self, name: str) -> tuple[str, str, str]:
        return self._instance.agent_id, self._instance.key, name

    def _check_caller(self, name: str) -> None:
        life = self._outbox.life
        if life.over or activity.current.get() is not life.activity:
            raise outside_handler(name)
        life.check_alive()


def _size(key: str, value: bytes | None) -> int:
    return len(key) + len(value or b"")

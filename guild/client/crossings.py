"""What a client does about the writes that it leaves in an outbox, such as a publish to other shards.

It carries them itself, so that they have arrived when its call returns, even with no worker running. If the
target is down, the call returns all the same, and the client's later messages to that shard go after them.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from guild.core.errors import GuildError, Overloaded
from guild.core.settings import Settings
from guild.outbound.batch import Batch
from guild.outbound.courier import Courier
from guild.streams.commands import outboxes
from guild.streams.commands.backlogs import backlog
from guild.streams.shards import Shards, if_reachable

_PATIENCE = 1.0


class Crossings:
    def __init__(self, shards: Shards, settings: Settings) -> None:
        self._shards = shards
        self._settings = settings
        self._courier = Courier(shards, settings)
        self._owed: list[dict[int, object]] = [{} for _ in shards]
        """By target, the sources whose outbox may still hold a write of this client."""
        self._tasks: set[asyncio.Task[None]] = set()

    def flush(self, source: int, targets: Collection[int]) -> asyncio.Task[None]:
        """The task ends when the targets have what the source's outboxes hold now, or after a second."""

        async def carry_all() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await asyncio.gather(
                        *map(partial(self._carry, source), reachable), return_exceptions=True
                    )

        for target in targets:
            self._owed[target][source] = object()
        reachable = [target for target in targets if not self._shards[target].seems_down]
        self._tasks.add(task := asyncio.create_task(carry_all(), name="guild-flush"))
        task.add_done_callback(self._tasks.discard)
        return task

    async def flush_all(self, source: int) -> None:
        """Pass on what the shard's handlers have committed so far, too."""
        await self.flush(source, (await outboxes.sizes(self._shards[source])).by_target)

    async def bring_in(self, target: int) -> None:
        """Carry all that the other shards hold for this one. It raises if any of them is down."""
        for source in range(len(self._shards)):
            if source != target:
                await self._carry(source, target)

    async def clear_the_way(self, target: int) -> None:
        """Carry this client's earlier writes to a shard, so that its next one cannot overtake them."""
        for source in list(self._owed[target]):
            await self._carry(source, target)

    async def shortages(self, batch: Batch) -> dict[tuple[int, str], tuple[int, GuildError]]:
        """Those keys of `batch.forwarded` that lack room, each with the room that is left and the error."""
        settings, short = self._settings, {}
        sizes = (await outboxes.sizes(self._shards[batch.keys.shard])).by_target
        for (target, agent), count in batch.forwarded.items():
            if sizes.get(target, 0) >= settings.max_outbox_bytes:
                short[target, agent] = 0, Overloaded(
                    f"The outbox for shard {target} is full: settings.max_outbox_bytes is "
                    f"{settings.max_outbox_bytes}. Try later, and see `guild status` for why that shard lags."
                )  # fmt: skip
            elif agent:
                read = partial(backlog, agent=agent, partitions=batch.directory[agent].partitions)
                room = settings.max_backlog - (await if_reachable(self._shards[target], read, _PATIENCE) or 0)
                if count > room:
                    short[target, agent] = room, inbox_full(agent, settings)
        return dict(short)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._courier.aclose()

    async def _carry(self, source: int, target: int) -> None:
        owed = self._owed[target].get(source)
        await self._courier.flush(source, target)
        if owed and self._owed[target].get(source) is owed:
            del self._owed[target][source]


def inbox_full(agent: str, settings: Settings) -> Overloaded:
    return Overloaded(
        f"The inbox of {agent!r} is full: settings.max_backlog is {settings.max_backlog}. "
        "Try later, or add workers."
    )

"""A worker hosts agents in this process, in each of the shards that it serves."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from guild.core.blueprint import unique_names
from guild.handling.observer import Observer
from guild.outbound.catalog import Catalog
from guild.outbound.declarations import Hosting
from guild.spec.models import GuildSpec
from guild.streams.shards import Shards
from guild.worker.commons import Commons
from guild.worker.shard_worker import ShardWorker, declare, first_of
from guild.worker.tenure import Tenure


class Worker:
    def __init__(
        self,
        spec: GuildSpec,
        hostings: Iterable[Hosting],
        shards: Shards,
        observer: Observer | None,
        served: Collection[int] | None = None,
    ) -> None:
        """`shards` belong to the caller. `served` has the numbers of those to serve, if not all."""
        self._commons = commons = Commons(spec, shards, observer)
        self.id, self.spec, self.log = commons.worker_id, spec, commons.log
        self.hostings = {hosting.spec.id: hosting for hosting in hostings}
        served = range(len(shards)) if served is None else served
        # Permits at a limit last as long as a heartbeat in the first shard.
        present = sorted({*served, 0} if spec.limits else {*served})
        self._parts = [ShardWorker(commons, shards[n], self.hostings if n in served else {}) for n in present]
        if 0 not in present:
            commons.started.set()
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return all(part.healthy for part in self._parts) and not self._stopping.is_set()

    @property
    def tenures(self) -> list[Tenure]:
        """The latest in each shard that it has reached."""
        return [part.tenure for part in self._parts if part.tenure]

    async def start(self) -> None:
        """Returns once the worker has joined, and has claimed the partitions that were free.

        It waits only briefly for the other shards after its first, and joins them when they can be reached.
        """
        self._task = asyncio.create_task(self._run(), name="guild-worker")
        first, *others = self._parts
        await self._unless_ended(first.working)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.spec.settings.send_timeout):
                for part in others:
                    await self._unless_ended(part.working)

    async def wait(self) -> None:
        """Returns when the worker has stopped, or raises what stopped it."""
        assert self._task
        await asyncio.shield(self._task)

    async def stop(self) -> None:
        """Hand everything over. If this is cancelled, the worker stops at once instead."""
        if task := self._task:
            if not task.done():
                self.log.info("Draining", grace=self.spec.settings.grace)
            self._stopping.set()
            try:
                await asyncio.wait(
                    [task], timeout=self.spec.settings.grace + self.spec.settings.redis_timeout
                )
            finally:
                task.cancel()
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def host(self, hosting: Hosting, catalog: Catalog) -> None:
        """Add an agent, or replace the one of the same id, and return once this worker is hosting it."""
        hostings = self.hostings | {hosting.spec.id: hosting}
        unique_names(cls for each in hostings.values() for cls in each.blueprint.classes.values())
        await declare(self._commons, catalog, [hosting], overwrite=True)
        self.hostings[hosting.spec.id] = hosting
        taking_up = asyncio.gather(*(part.take_up_changes() for part in self._parts))
        try:
            await self._unless_ended(taking_up)
        finally:
            taking_up.cancel()

    async def _unless_ended(self, awaited: asyncio.Future[Any] | asyncio.Event) -> None:
        assert self._task
        await first_of(self._task, awaited)
        if self._task.done():
            self._task.result()

    async def _run(self) -> None:
        """What ends the worker's part in one shard ends the others too."""
        first, *others = self._parts
        parts = [asyncio.create_task(part.run(self._stopping), name="guild-shard") for part in others]
        # The steps of every shard hold their permits through the first.
        outlives = tuple(parts) if self.spec.limits else ()
        parts.insert(0, asyncio.create_task(first.run(self._stopping, outlives), name="guild-shard"))
        try:
            ended, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for part in parts:
                if not part.cancelling():
                    part.cancel()
            await asyncio.gather(*parts, return_exceptions=True)
            await self._commons.close()
        for part in ended:
            part.result()

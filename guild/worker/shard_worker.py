"""A worker's part in one shard. Whenever its tenure there fails, it starts a new one."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from guild.outbound.catalog import Catalog
from guild.outbound.declarations import Hosting, declaration, describe
from guild.streams.broker import Broker
from guild.streams.health import check_server
from guild.streams.link import ServerChanged
from guild.worker.commons import Commons
from guild.worker.tenure import Tenure

_LOOK_EVERY = 0.1


class ShardWorker:
    def __init__(self, commons: Commons, broker: Broker, hostings: Mapping[str, Hosting]) -> None:
        """`broker` belongs to the caller. This makes twins of it."""
        self.tenure: Tenure | None = None
        self.working = asyncio.Event()
        self._commons = commons
        self._broker = broker
        self._hostings = hostings
        self._is_first = not broker.keys.shard
        self._log = commons.log.bind(shard=broker.keys.shard) if broker.keys.shards > 1 else commons.log
        self._generation = ""

    @property
    def healthy(self) -> bool:
        return self.working.is_set() and bool(self.tenure and self.tenure.healthy)

    async def run(self, stopping: asyncio.Event, outlives: Collection[asyncio.Task[None]] = ()) -> None:
        """When it stops, it stays on the roster until the tasks that it `outlives` have ended."""
        while not stopping.is_set():
            connecting = asyncio.create_task(self._connect())
            try:
                await first_of(connecting, stopping)
            finally:
                connecting.cancel()
                await asyncio.wait([connecting])
            if connecting.cancelled():
                return
            tenure = Tenure(self._commons, self._hostings, self._log, *connecting.result())
            error = await self._serve(tenure, stopping, outlives)
            if error and not isinstance(error, ServerChanged):
                self._log.error("The worker cannot go on", exc_info=error)
                raise error
            if error:
                self._log.warning("Starting over from what Redis holds", why=str(error))
                await asyncio.sleep(0.05)

    async def take_up_changes(self) -> None:
        """Only the first shard is waited for while it is away. Any other catches up when it is back."""
        if self._is_first:
            await self.working.wait()
        if self.tenure and self.working.is_set():
            taking_up = self.tenure.tasks.spawn(self.tenure.take_up_changes())
            while not taking_up.done() and (self._is_first or self.healthy):
                await asyncio.wait([taking_up], timeout=_LOOK_EVERY)

    async def _connect(self) -> tuple[Broker, str]:
        """Make sure that the guild is declared, and return a broker that is pinned to that server."""
        first = not self._generation
        if not self._is_first:
            await self._commons.started.wait()
        broker = self._broker.twin() if first and self._is_first else self._broker.twin(patience=None)
        try:
            for warning in await check_server(broker):
                self._log.warning(warning)
            identity, catalog = broker.identity, Catalog(broker, None, self._commons.shards.using(broker))
            await catalog.refresh()
            lost = catalog.generation != self._generation
            if lost and not first:
                self._log.error("Redis has lost this guild's messages and state; declaring it again")
            if not catalog.version:
                await catalog.catch_up()
            # An agent that this worker has seen removed stays removed. Any other may have been lost.
            anew = lost and (first or self._is_first)
            missing = [
                each for name, each in self._hostings.items() if anew or name not in catalog.about.retired
            ]
            await declare(self._commons, catalog, missing, overwrite=anew)
            self._generation = catalog.generation
            self._commons.started.set()
            return broker.twin(patience=None, pinned=True, identity=identity), catalog.generation
        finally:
            await broker.close()

    async def _serve(
        self, tenure: Tenure, stopping: asyncio.Event, outlives: Collection[asyncio.Task[None]]
    ) -> BaseException | None:
        """Returns what ended the tenure, or None if the worker was told to stop."""
        self.tenure, leaving, failed = tenure, True, tenure.tasks.failed
        try:
            await first_of(beginning := tenure.tasks.spawn(tenure.begin()), failed, stopping)
            if tenure.has_partitions:  # Handlers may be running already, and must get their grace.
                await first_of(beginning, failed)
            if beginning.done() and not failed.done():
                self.working.set()
                self._log.info("Worker ready", agents=list(tenure.agents))
                await first_of(failed, stopping)
                if not failed.done():
                    await first_of(tenure.tasks.spawn(tenure.leave()), failed)
                    for task in outlives:
                        await first_of(task, failed)
            error = failed.result() if failed.done() else None
            leaving = stopping.is_set() or not isinstance(error, ServerChanged)
            return error
        finally:
            self.working.clear()
            await tenure.end(leaving=leaving)


async def declare(
    commons: Commons, catalog: Catalog, hostings: Iterable[Hosting], *, overwrite: bool
) -> None:
    agents = [describe(hosting, commons.spec, commons.worker_id) for hosting in hostings]
    await catalog.update(declaration(commons.spec, agents, commons.shards[0].keys, overwrite=overwrite))


async def first_of(*awaited: asyncio.Future[Any] | asyncio.Event) -> None:
    waits = [asyncio.ensure_future(each.wait()) for each in awaited if isinstance(each, asyncio.Event)]
    try:
        futures = [each for each in awaited if not isinstance(each, asyncio.Event)]
        await asyncio.wait([*waits, *futures], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()

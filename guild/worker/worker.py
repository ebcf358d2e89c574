"""A worker hosts agents in this process. Whenever its tenure fails, it starts a new one."""

import asyncio
import secrets
from collections.abc import Iterable
from typing import Any

from guild.core.blueprint import unique_names
from guild.core.log import get_logger
from guild.handling.observer import Observer
from guild.outbound.catalog import Catalog
from guild.outbound.declarations import Hosting, declaration, describe
from guild.spec.models import GuildSpec
from guild.spec.routes import Router
from guild.streams.broker import Broker
from guild.streams.health import check_server
from guild.streams.link import ServerChanged
from guild.worker.tenure import Tenure


class Worker:
    def __init__(
        self, spec: GuildSpec, hostings: Iterable[Hosting], broker: Broker, observer: Observer | None
    ) -> None:
        """`broker` belongs to the caller. The worker makes twins of it."""
        self.id = secrets.token_hex(6)
        self.spec = spec
        self.hostings = {hosting.spec.id: hosting for hosting in hostings}
        self._router = Router(spec.routes, spec.settings) if spec.routes else None
        self._observer = observer
        self.log = get_logger(guild=spec.id, worker=self.id)
        self.tenure: Tenure | None = None
        self._broker = broker
        self._generation = ""
        self._stopping = asyncio.Event()
        self._working = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return (
            self._working.is_set()
            and bool(self.tenure and self.tenure.healthy)
            and not self._stopping.is_set()
        )

    async def start(self) -> None:
        """Returns once the worker has joined, and has claimed the partitions that were free."""
        self._task = asyncio.create_task(self._run(), name="guild-worker")
        await self._until(self._working)

    async def wait(self) -> None:
        """Returns when the worker has stopped, or raises what stopped it."""
        assert self._task
        await asyncio.shield(self._task)

    async def stop(self) -> None:
        """Hand everything over. If this is cancelled, the worker stops at once instead."""
        if task := self._task:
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
        await self._declare(catalog, [hosting], overwrite=True)
        self.hostings[hosting.spec.id] = hosting
        await self._until(self._working)
        tenure = self.tenure
        assert tenure
        await asyncio.wait([tenure.tasks.spawn(tenure.take_up_changes())])

    async def _until(self, event: asyncio.Event) -> None:
        assert self._task
        await _first(self._task, event)
        if self._task.done():
            self._task.result()

    async def _declare(self, catalog: Catalog, hostings: Iterable[Hosting], *, overwrite: bool) -> None:
        agents = [describe(hosting, self.spec, self.id) for hosting in hostings]
        await catalog.update(declaration(self.spec, agents, self._broker.keys, overwrite=overwrite))

    async def _run(self) -> None:
        while not self._stopping.is_set():
            connecting = asyncio.create_task(self._connect())
            try:
                await _first(connecting, self._stopping)
            finally:
                connecting.cancel()
                await asyncio.wait([connecting])
            if connecting.cancelled():
                return
            tenure = Tenure(
                self.id,
                self.spec,
                self.hostings,
                self._router,
                self._observer,
                self.log,
                *connecting.result(),
            )
            error = await self._serve(tenure)
            if error and not isinstance(error, ServerChanged):
                self.log.error("The worker cannot go on", exc_info=error)
                raise error
            if error:
                self.log.warning("Starting over from what Redis holds", why=str(error))
                await asyncio.sleep(0.05)

    async def _connect(self) -> tuple[Broker, str]:
        """Make sure that the guild is declared, and return a broker that is pinned to that server."""
        first = not self._generation
        broker = self._broker.twin() if first else self._broker.twin(patience=None)
        try:
            for warning in await check_server(broker):
                self.log.warning(warning)
            identity, catalog = broker.identity, Catalog(broker)
            await catalog.refresh()
            lost = catalog.generation != self._generation
            if lost and not first:
                self.log.error("Redis has lost this guild's messages and state; declaring it again")
            # An agent that this worker has seen removed stays removed. Any other may have been lost.
            missing = [
                each for agent, each in self.hostings.items() if lost or agent not in catalog.about.retired
            ]
            await self._declare(catalog, missing, overwrite=lost)
            self._generation = catalog.generation
            return broker.twin(patience=None, pinned=True, identity=identity), catalog.generation
        finally:
            await broker.close()

    async def _serve(self, tenure: Tenure) -> BaseException | None:
        """Returns what ended the tenure, or None if the worker was told to stop."""
        self.tenure, leaving, failed = tenure, True, tenure.tasks.failed
        try:
            await _first(tenure.tasks.spawn(tenure.begin()), failed, self._stopping)
            if not failed.done() and not self._stopping.is_set():
                self._working.set()
                self.log.info("Worker ready", agents=list(tenure.agents))
                await _first(failed, self._stopping)
                if not failed.done():
                    await _first(tenure.tasks.spawn(tenure.leave()), failed)
            error = failed.result() if failed.done() else None
            leaving = self._stopping.is_set() or not isinstance(error, ServerChanged)
            return error
        finally:
            self._working.clear()
            await tenure.end(leaving=leaving)


async def _first(*awaited: asyncio.Future[Any] | asyncio.Event) -> None:
    waits = [asyncio.ensure_future(each.wait()) for each in awaited if isinstance(each, asyncio.Event)]
    try:
        futures = [each for each in awaited if not isinstance(each, asyncio.Event)]
        await asyncio.wait([*waits, *futures], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()

"""A worker's open resources. They outlast its tenures, since they have nothing to do with Redis."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from guild.core.errors import GuildError, InvalidValue, describe, did_you_mean
from guild.core.log import get_logger
from guild.outbound.declarations import Hosting
from guild.spec.agents import program_of
from guild.spec.models import GuildSpec
from guild.spec.problems import refuse
from guild.spec.resources import find_factory, missing


class Resources:
    """Each resource has a task that enters it and leaves it, as task groups and cancel scopes demand."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        """The objects in `given` take the place of the spec's. They are neither entered nor closed."""
        self._given = dict(given or {})
        self._open: dict[str, object] = {}
        self._exits = AsyncExitStack()
        self._opening = asyncio.Lock()

    async def supply(self, hosting: Hosting, guild: GuildSpec) -> None:
        """Give an agent the resources that it uses, and open those that no other agent has needed yet."""
        refuse(missing(hosting.blueprint, {*guild.resources, *self._given}, (hosting.spec.id,)))
        async with self._opening:
            if hosting.spec.command and hasattr(hosting.blueprint.cls, "_declared"):  # It is not a fake.
                await self._start_child(hosting, guild)
            for attribute, name in hosting.blueprint.resources.items():
                if name not in self._open:
                    self._open[name] = (
                        self._given[name] if name in self._given else await self._start(name, guild)
                    )
                hosting.resources[attribute] = self._open[name]

    async def close(self) -> None:
        """Leave the resources, the last one first."""
        self._open.clear()
        await self._exits.aclose()

    async def _start_child(self, hosting: Hosting, guild: GuildSpec) -> None:
        from guild.children.supervisor import Supervisor

        if (name := f"{hosting.spec.id}'s child") not in self._open:
            supervisor = Supervisor(program_of(hosting.spec, guild), guild.id, guild.settings)
            self._open[name] = await self._exits.enter_async_context(supervisor)
        hosting.resources["_supervisor"] = self._open[name]

    async def _start(self, name: str, guild: GuildSpec) -> object:
        # A slip in the name of a fake must not open the real thing.
        for stray in self._given.keys() - guild.resources.keys():
            if hint := did_you_mean(stray, [name]):
                raise InvalidValue(f"The guild has no resource {stray!r}.{hint}")
        factory, properties = find_factory(name, guild), guild.resources[name].properties
        opened: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        leaving, log = asyncio.Event(), get_logger(guild=guild.id, resource=name)

        async def hold() -> None:
            try:
                async with AsyncExitStack() as exits:
                    opened.set_result(await _enter(factory, properties, exits))
                    await leaving.wait()
            except Exception:
                if not opened.done():
                    raise
                log.exception("A resource failed")

        async def leave() -> None:
            leaving.set()
            try:
                if opened.done():
                    await asyncio.wait([task], timeout=guild.settings.grace)
            finally:
                if task.cancel() and opened.done():
                    log.warning("A resource did not close in time")
                await asyncio.wait([task], timeout=guild.settings.grace)

        task = asyncio.create_task(hold(), name=f"guild-resource-{name}")
        self._exits.push_async_callback(leave)
        either: list[asyncio.Future[Any]] = [opened, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not opened.done() and (error := task.exception()):
            raise GuildError(f"The resource {name!r} could not be opened: {describe(error)}") from error
        return opened.result()


async def _enter(factory: Callable[..., Any], properties: Mapping[str, Any], exits: AsyncExitStack) -> object:
    if inspect.isasyncgenfunction(factory):
        factory = asynccontextmanager(factory)
    elif inspect.isgeneratorfunction(factory):
        factory = contextmanager(factory)
    made = factory(**properties)
    # Some pools can be awaited or entered, and only one that was entered is closed.
    if inspect.isawaitable(made) and not isinstance(made, AbstractAsyncContextManager):
        made = await made
    if isinstance(made, AbstractAsyncContextManager):
        return await exits.enter_async_context(made)
    return exits.enter_context(made) if isinstance(made, AbstractContextManager) else made

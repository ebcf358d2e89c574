"""Runs a worker inside the chat's own process when the guild has none, so that turns get an answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from guild.api.guild import Guild
from guild.cli import output
from guild.cli.servers import MEMORY, holding_server
from guild.client.locator import read_source
from guild.core.errors import AskTimeout, NotFound, Unavailable

_POLL_INTERVAL = 1.0
_IDLE_TIMEOUT = 2.0


@asynccontextmanager
async def guild_with_worker(source: str, url: str | None) -> AsyncIterator[Guild]:
    """Yield a client of the guild. Once the guild has no live worker, this process runs its file."""
    spec = read_source(source, hosting=False)
    has_file = not isinstance(spec, str)
    async with AsyncExitStack() as exits:
        url = await exits.enter_async_context(holding_server(spec, url, memory_will_do=has_file))
        if url == MEMORY and has_file:
            yield await exits.enter_async_context(Guild.run(source, url))
            return
        guild = await exits.enter_async_context(Guild.connect(spec, url))

        async def start_worker() -> None:
            if not has_file:
                raise NotFound(
                    f"The guild {source!r} has no live worker. Start one with `guild run`, "
                    "or give the guild's file in place of its id."
                )
            await exits.enter_async_context(Guild.run(source, url))
            exits.push_async_callback(settle, guild)

        async def start_worker_when_needed() -> None:
            await _until_no_workers(guild)
            await start_worker()
            output.complain("The guild's last worker has gone, so its file now runs in this process.")

        if not (await guild.directory()).workers:
            await start_worker()
            yield guild
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(start_worker_when_needed())
                yield guild
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def settle(guild: Guild) -> None:
    """Wait briefly for the work that the last turn started, before this process's worker stops."""
    with suppress(AskTimeout):
        await guild.wait_idle(_IDLE_TIMEOUT)


async def _until_no_workers(guild: Guild) -> None:
    while True:
        await asyncio.sleep(_POLL_INTERVAL)
        with suppress(Unavailable):
            if not (await guild.directory()).workers:
                return

"""Finds a guild's server for the commands that host agents."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from guild.cli import output

if TYPE_CHECKING:
    from guild.spec.models import GuildSpec

MEMORY = "memory://"


@asynccontextmanager
async def holding_server(
    guild: "GuildSpec | str", url: str | None, *, memory_will_do: bool
) -> AsyncIterator[str | None]:
    """Yield the URL to use, which is `url` or `MEMORY`. A private server stays up for the whole block."""
    from guild.client.locator import Locator
    from guild.streams.private import NoServer

    place = Locator(guild, url)
    try:
        try:
            if (await place.enter(memory_will_do=False)).kind == "memory":
                url = MEMORY
        except NoServer as error:
            if not memory_will_do:
                raise
            output.complain(f"Running in memory: nothing will be kept. {error}")
            url = MEMORY
        yield url
    finally:
        await place.leave()

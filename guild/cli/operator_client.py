"""Connects to a guild for the commands that inspect or repair it."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from guild.cli import loop

if TYPE_CHECKING:
    from guild.api.guild import Guild

T = TypeVar("T")


def as_operator(
    source: str,
    url: str | None,
    call: Callable[["Guild"], Awaitable[T]],
    *,
    declare_if_new: bool = True,
) -> T:
    """Run one call like `loop.as_client`, but without adding the file's agents to a live guild.

    The file may be newer than what is deployed. Its agents are declared only if Redis has none at all for
    this guild, and `declare_if_new` is on.
    """
    from guild.api.guild import Guild
    from guild.client.locator import read_source

    async def connected() -> T:
        named = read_source(source, hosting=False)
        bare = named if isinstance(named, str) else named.model_copy(update={"agents": (), "routes": ()})
        async with Guild.connect(bare, url) as live:
            if bare is named or not declare_if_new or await live.directory():
                return await call(live)
            async with Guild.connect(named, url) as never_run:
                return await call(never_run)

    return loop.run(connected())

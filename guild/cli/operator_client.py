"""Connects to a guild in order to look at it or mend it."""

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
    """Like `loop.as_client`, but a file that is ahead of the live guild adds no agents to it.

    Only a guild of which Redis has no agents at all gets the file's, unless `declare_if_new` is off.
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

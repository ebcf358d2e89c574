"""Runs a command's coroutine."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from guild.cli import logs

if TYPE_CHECKING:
    from guild.api.guild import Guild

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T], *, log_level: str = "warning") -> T:
    """Set up logging, and run `work` on uvloop where that exists. Ctrl-C cancels it."""
    import asyncio

    logs.configure(log_level)
    try:
        import uvloop
    except ImportError:
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(work)


def as_client(source: str, url: str | None, call: Callable[["Guild"], Awaitable[T]]) -> T:
    """Connect to the guild with this file or id for the length of one call."""
    from guild.api.guild import Guild

    async def connected() -> T:
        async with Guild.connect(source, url) as guild:
            return await call(guild)

    return run(connected())

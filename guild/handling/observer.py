"""The one place where tracing and tests look into a worker. Without an observer, it costs nothing."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from guild.core.envelope import Head
from guild.outbound.batch import Batch

if TYPE_CHECKING:
    from guild.handling.context import HandlerContext
    from guild.handling.run import Run


class Observer:
    batch_class: type[Batch] = Batch
    """What a worker builds its commits with."""

    def begin(self, run: "Run", ctx: "HandlerContext") -> None:
        """Comes just before `watch`."""

    def committed(self, batch: Batch, failed_guards: list[str]) -> None:
        """Sees each batch that Redis has applied."""

    async def watch(self, run: "Run", handler: Awaitable[Any]) -> Any:
        """Wraps each call of a handler."""
        return await handler

    def stamp(self, head: Head) -> None:
        """Sees, and may add to, the head of each message as it is made."""

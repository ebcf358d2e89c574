"""The one place where tracing and tests look into a worker. Without an observer, it costs nothing."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from guild.core.envelope import Head
from guild.handling.run import Run
from guild.outbound.batch import Batch


class Observer:
    batch_class: type[Batch] | None = None
    """What a worker builds its commits with, in place of the usual class."""

    def committed(self, batch: Batch, failed_guards: list[str]) -> None:
        """Sees each batch that Redis has applied."""

    async def watch(self, run: Run, handler: Awaitable[Any]) -> Any:
        """Wraps each call of a handler."""
        return await handler

    def around_step(
        self, fn: Callable[..., Any], attempt: int, limit: str | None
    ) -> AbstractContextManager[None]:
        """Wraps each call of a step's function."""
        return nullcontext()

    def parked(self, run: Run, mismatch: BaseException) -> None:
        """Sees each message that is parked."""

    def stamp(self, head: Head) -> None:
        """Sees, and may add to, the head of each message as it is made."""

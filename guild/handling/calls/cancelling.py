"""How a call ends when the handler cancels it: in a turn, like any other result."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from guild.handling.checkpoints import Checkpoints

P = ParamSpec("P")
T = TypeVar("T")


def cancelled_in_turn(
    call: Callable[Concatenate[Checkpoints, P], Awaitable[T]],
) -> Callable[Concatenate[Checkpoints, P], Coroutine[Any, Any, T]]:
    """Wherever in the call a cancel strikes, the handler sees it at the same moment as a replay would."""

    @wraps(call)
    async def calling(checkpoints: Checkpoints, /, *args: P.args, **named: P.kwargs) -> T:
        try:
            return await call(checkpoints, *args, **named)
        except asyncio.CancelledError:
            await wait_for_turn(checkpoints)
            raise

    return calling


async def wait_for_turn(checkpoints: Checkpoints, unwinding: asyncio.Future[Any] | None = None) -> None:
    """Further cancels meanwhile count as the same one. A run that is ending has no more turns."""
    life = checkpoints.life
    if not (life.over or life.failing or life.interruption):
        with suppress(asyncio.CancelledError):
            await checkpoints.journal.turns.after_cancel(unwinding)

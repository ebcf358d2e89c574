"""Carries one user's events to one client, over either server-sent events or a WebSocket.

Redis is the only buffer: the next page of events is read once the client has taken the last one.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from guild.client.log_reader import LogReader
from guild.client.users import events_for_screens
from guild.core.errors import GuildError
from guild.core.users import UserEvent
from guild.gateway.caller import Caller
from guild.gateway.identity import unauthorized
from guild.gateway.problems import Problem, problem_for
from guild.gateway.schemas import Frame, event_frame, ready_frame

Write = Callable[[Frame], Awaitable[None]]


class ClientGone(GuildError):
    """The client has left, or has stopped reading."""


@dataclass(frozen=True, slots=True)
class Feed:
    caller: Caller
    events: LogReader[UserEvent]
    ready: Frame
    thread: str | None
    """The one thread to follow, or None for all."""

    async def write_frames(self, write: Write) -> Problem:
        """Write frames until there can be no more, tell the client why, and return that reason."""
        expires_at = self.caller.identity.expires_at
        await write(self.ready)
        try:
            async with asyncio.timeout(None if expires_at is None else expires_at - time.time()):
                while True:
                    if self._wants(event := await anext(self.events)):
                        await write(event_frame(event))
                    # A page of events is written without one wait, while other users' sockets stand by.
                    await asyncio.sleep(0)
        except ClientGone:
            raise
        except GuildError as error:
            problem = problem_for(error)
        except TimeoutError:
            problem = unauthorized("Your sign-in has expired. Connect again with a new token.").problem
        await write(error_frame(problem))
        return problem

    def _wants(self, event: UserEvent) -> bool:
        # The change that says that the user was forgotten names no thread, and concerns them all.
        return self.thread in (None, event.thread_id) or (event.kind == "changed" and not event.thread_id)


@asynccontextmanager
async def open_feed(caller: Caller, after: str | None, thread: str | None) -> AsyncIterator[Feed]:
    """Open a user's feed. Errors are raised before the first byte, so they can still be an HTTP status."""
    user = caller.user
    with caller.gateway.sockets.hold(user.id):
        async with aclosing(events_for_screens(user, after or None)) as events:
            # The cursor first: a question that opens in between then comes twice, and not never.
            cursor = await events.start()
            yield Feed(caller, events, ready_frame(user.id, cursor, await caller.questions(thread)), thread)


def error_frame(problem: Problem) -> Frame:
    return {"kind": "error", **problem.model_dump(exclude_none=True)}


async def deliver(sending: Awaitable[None], caller: Caller) -> None:
    """Wait for a send, and raise `ClientGone` if the client has left or is too slow.

    The server holds a send back while the client's buffers are full.
    """
    try:
        async with asyncio.timeout(caller.gateway.limits.slow_client_timeout):
            await sending
    except OSError:
        raise ClientGone from None


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception) and not isinstance(outcome, ClientGone):
            raise outcome

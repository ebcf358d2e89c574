"""Lets any number of callers share one link."""

import asyncio
from contextvars import Context
from typing import Any

from guild.core.errors import BrokerError
from guild.streams.link import Link
from guild.streams.wire import Command

_MOST_AT_ONCE = 512


class Pipeline:
    """Runs commands in call order, as many per round trip as are waiting.

    Callers only hold futures, so one that is cancelled cannot leave its reply for the next.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._queue: list[tuple[Command, asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def call(self, *command: Any) -> asyncio.Future[Any]:
        if self._closed:
            raise BrokerError("The guild is closed. Use it inside its `async with` block.")
        future = asyncio.get_running_loop().create_future()
        self._queue.append((command, future))
        if self._task is None:
            # It serves every caller, so it must not count as a task of the handler that happened to start it.
            self._task = asyncio.create_task(self._run(), name="guild-pipeline", context=Context())
        return future

    async def close(self) -> None:
        self._closed = True
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        self._fail(BrokerError("The guild was closed while this call waited for Redis."))
        self.link.close()

    async def _run(self) -> None:
        try:
            while batch := self._queue[:_MOST_AT_ONCE]:
                replies = await self.link.exchange([command for command, _ in batch])
                del self._queue[: len(batch)]
                for (_, future), reply in zip(batch, replies, strict=True):
                    settle(future, reply)
        except Exception as error:
            self._fail(error)
        finally:
            self._task = None

    def _fail(self, error: Exception) -> None:
        queue, self._queue = self._queue, []
        for _, future in queue:
            settle(future, error)


def settle(future: asyncio.Future[Any], outcome: Any) -> None:
    """Give a future its result or its exception, unless its caller has stopped waiting."""
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
        future.exception()  # One of several calls made together may never be awaited.
    else:
        future.set_result(outcome)

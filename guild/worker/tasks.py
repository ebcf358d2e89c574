"""The background tasks of a tenure, which stand and fall together."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from guild.streams.link import ServerChanged


class TaskScope:
    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.failed: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Gets the first error."""
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """If the task raises, the scope fails."""
        self._tasks.add(task := asyncio.create_task(work, name=f"guild-{work.__qualname__}"))  # type: ignore[attr-defined]
        task.add_done_callback(self._ended)
        if self.failed.done():
            task.cancel()
        return task

    def fail(self, error: BaseException) -> None:
        if not self.failed.done():
            self.failed.set_result(error)
            self._on_failure()

    def explains(self, error: BaseException) -> bool:
        """Whether an error in a handler is really the scope's failure, and so no fault of the message."""
        if (isinstance(error, asyncio.CancelledError) and self._loop_is_closing()) or isinstance(
            error, ServerChanged
        ):
            self.fail(error)
        return self.failed.done()

    def cancel(self) -> asyncio.Future[Any]:
        """Cancel every task. The future is done when they have all ended."""
        self.fail(asyncio.CancelledError())
        for task in self._tasks:
            task.cancel()
        return asyncio.gather(*self._tasks, return_exceptions=True)

    def _loop_is_closing(self) -> bool:
        """A closing loop cancels every task. One task alone proves nothing: `asyncio.timeout` cancels too."""
        cancelling = [task.cancelling() for task in self._tasks if task.cancelled() or not task.done()]
        return bool(cancelling) and all(cancelling)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            self.fail(error)

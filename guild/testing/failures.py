"""Carries the first failure inside a guild to the test that runs it."""

import asyncio
from types import TracebackType

from guild.core.errors import GuildError


class CheckFailed(GuildError, AssertionError):
    """A replayed handler did something else, or a message became a dead letter unnoticed."""


class FirstFailure:
    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._raised = self._interrupted = False
        self._test: asyncio.Task[object] | None = None

    def fail(self, error: BaseException) -> None:
        """Only the first failure counts: those after it are usually its consequences."""
        if self.error is None:
            self.error, self._traceback = error, error.__traceback__
            self._interrupted = bool(self._test and self._test.cancel())

    def attach(self) -> None:
        """From now on a failure cancels the calling task, which may be waiting for what will never come."""
        self._test = asyncio.current_task()

    def detach(self) -> None:
        if self._interrupted and self._test:
            self._test.uncancel()
        self._test = None

    def raise_once(self) -> None:
        """Raise the failure, once, with the traceback that it had in the handler."""
        __tracebackhide__ = True
        if (error := self.error) and not self._raised:
            self._raised = True
            # Naming the cause keeps out of the report whatever the test itself met meanwhile.
            cause = error.__cause__ if error.__suppress_context__ else error.__context__
            raise error.with_traceback(self._traceback) from cause

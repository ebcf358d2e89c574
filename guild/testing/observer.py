"""The observer that a test puts in its worker."""

import asyncio
from collections.abc import Awaitable, Container
from typing import Any

from guild.core.errors import DialogueClosed, HandlerTimeout, Refused, StaleMove
from guild.handling.observer import Observer
from guild.handling.run import Run
from guild.outbound.batch import Batch
from guild.testing.failures import CheckFailed, FirstFailure
from guild.testing.recording import RecordingBatch, Sent
from guild.testing.replaying import Replayer

Errors = type[BaseException] | tuple[type[BaseException], ...]

_ORDINARY = (Refused, DialogueClosed, StaleMove)


class CheckingObserver(Observer):
    batch_class = RecordingBatch

    def __init__(self, failure: FirstFailure, may_raise: Errors, replayed: Container[str]) -> None:
        """`replayed` has the ids of the agents whose handlers run twice."""
        self.sent: list[Sent] = []
        self.excused: set[tuple[str, str]] = set()
        """The instance and the message id of each exception that the test allows."""
        self._failure = failure
        self._allowed = (_ORDINARY, may_raise)
        self._replayed = replayed
        self._replayer = Replayer()

    def committed(self, batch: Batch, failed_guards: list[str]) -> None:
        assert isinstance(batch, RecordingBatch)
        self.sent += batch.applied(failed_guards)

    def parked(self, run: Run, mismatch: BaseException) -> None:
        self._failure.fail(mismatch)

    async def watch(self, run: Run, handler: Awaitable[Any]) -> Any:
        __tracebackhide__ = True
        try:
            result = await handler
        except asyncio.CancelledError as error:
            if run.life.interruption == "timeout":
                late = HandlerTimeout("The handler ran out of time here.")
                self._judge(run, late.with_traceback(error.__traceback__))
            elif mismatch := run.life.mismatch:
                self._fail(run, mismatch.with_traceback(error.__traceback__))
            raise
        except BaseException as error:  # pytest.fail() in a fake is not an Exception.
            self._judge(run, error)
            if isinstance(error, Refused):
                await self._replay(run, error)
            raise
        await self._replay(run, result)
        return result

    async def _replay(self, run: Run, result: object) -> None:
        if run.instance.agent_id in self._replayed and not (run.life.interruption or run.outbox.read_only):
            try:
                await self._replayer.check(run, result)
            except CheckFailed as error:
                self._fail(run, error.with_traceback(None))

    def _judge(self, run: Run, error: BaseException) -> None:
        if isinstance(error, self._allowed):
            self.excused.add((run.instance.address, run.head["id"]))
        elif not run.services.is_worker_failure(error):
            self._fail(run, error)

    def _fail(self, run: Run, error: BaseException) -> None:
        assert run.handler
        again = ", replayed after a crash" if self._replayer.is_replay(run) else ""
        error.add_note(f"In {run.handler.name}, as {run.instance.address} handled {run.head['type']}{again}.")
        self._failure.fail(error)

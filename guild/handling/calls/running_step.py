"""One attempt at a step: its wait at a limit, its function, and the record of how that ended.

The function is no part of the handler: whatever it does in the event loop, the handler sees only one result,
in its turn, as it would in a replay. So it has a context and a task of its own, which ends with it. What it
leaves behind, such as an open cancel scope, can then cancel nothing else.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from types import FunctionType
from typing import Any, NamedTuple

from guild.core.errors import StepTimeout
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import in_step
from guild.handling.threads import start_in_thread
from guild.journal import activity, values
from guild.journal.entries import Entry, Outcome


class StepCall(NamedTuple):
    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: float | None
    limit: str | None
    """As `Limiter.resolve` names it."""
    attempt: int = 1


class RunningStep:
    def __init__(
        self,
        checkpoints: Checkpoints,
        entry: Entry,
        call: StepCall,
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self.raised: Exception | None = None
        self.stopped = False
        self._checkpoints = checkpoints
        self._entry = entry
        self._call = call
        self._release: Callable[[], None] | None = None
        self._context = contextvars.copy_context()
        self._context.run(_leave_the_handler, call.name)

    def start(self, confirmed: Awaitable[Any]) -> None:
        """Run it beside the handler."""
        self.task = asyncio.create_task(self.run(confirmed), context=self._context)
        self.task.add_done_callback(self._ended, context=self._context)
        self._checkpoints.steps[self.task] = self.stop
        self._checkpoints.journal.turns.start_work()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            if self.task:
                self.task.cancel()

    async def run(self, confirmed: Awaitable[Any]) -> None:
        """Await this to run it in the handler's task. A cancel of the handler then stops it at once."""
        checkpoints, life, journal = self._checkpoints, self._checkpoints.life, self._checkpoints.journal
        # Nothing reaches the outside world until Redis has confirmed that this run is still wanted.
        await confirmed
        if self._call.limit and not (life.interruption or life.failing):
            await self._get_permit(self._call.limit)
        if life.interruption or life.failing:
            return None
        life.running_steps += 1
        try:
            result = await self._call_in_own_task()
            written = values.write_result(self._call.fn, result, checkpoints.outbox.settings)
        except BaseException as error:
            return self._failed(error)
        finally:
            self._give_back_permit()
            life.running_steps -= 1
            if life.interruption == "superseded":
                life.interrupt("superseded")
        if not (life.over or life.interruption):
            # The outcome goes alone: the handler's other tasks may be anywhere, and it may have failed.
            outcome = Outcome(checkpoints.now_ms(), *written)
            save = checkpoints.write(outcome.to_fields(self._entry.slot))
            await checkpoints.instance.changes.commit(checkpoints.delivery, [save])
            journal.resolve(self._entry, outcome)
        return None

    async def _get_permit(self, limit: str) -> None:
        checkpoints, slot = self._checkpoints, self._entry.slot
        assert checkpoints.services.limiter

        def on_wait() -> None:
            if checkpoints.life.failing:
                self.stop()  # The run has stopped those that were in line by then, and waits for the rest.
            elif slot not in checkpoints.at_limit:
                checkpoints.at_limit[slot] = limit.partition(":")[0], self.stop
                checkpoints.journal.turns.end_work()

        try:
            self._release = await checkpoints.services.limiter.acquire(limit, on_wait)
        finally:
            if waited := checkpoints.at_limit.pop(slot, None):
                checkpoints.journal.turns.start_work()
        if waited:  # The confirmation is old by now.
            await checkpoints.instance.changes.commit(checkpoints.delivery, [])

    def _give_back_permit(self) -> None:
        release, self._release = self._release, None
        if release:
            release()

    async def _call_in_own_task(self) -> Any:
        """A cancel is passed on to the function, and raised here only if the function raises it."""
        ending: list[tuple[Any, BaseException | None]] = []

        async def call() -> None:
            try:
                ending.append((await (self._call_plainly() or self._call_in_time()), None))
            except BaseException as error:  # If a task raised SystemExit, the event loop would end.
                ending.append((None, error))

        await asyncio.create_task(call(), context=self._context)
        result, error = ending.pop()
        if error is not None:
            raise error
        return result

    def _call_plainly(self) -> Coroutine[Any, Any, Any] | None:
        """The function's own coroutine, if nothing needs to go around it."""
        call = self._call
        is_plain = call.timeout is None and not self._checkpoints.services.around_step
        is_async = type(call.fn) is FunctionType and call.fn.__code__.co_flags & inspect.CO_COROUTINE
        return call.fn(*call.args) if is_plain and is_async else None

    async def _call_in_time(self) -> Any:
        (name, fn, args, seconds, limit, attempt), around = self._call, self._checkpoints.services.around_step
        with around(fn, attempt, limit and limit.partition(":")[0]) if around else nullcontext():
            try:
                async with asyncio.timeout(seconds) as timeout:
                    result = fn(*args) if inspect.iscoroutinefunction(fn) else await self._call_in_thread()
                    return await result if inspect.isawaitable(result) else result
            except TimeoutError:
                if timeout.expired():
                    raise StepTimeout(f"The step {name!r} ran for over {seconds:g} s.") from None
                raise

    async def _call_in_thread(self) -> Any:
        """A thread cannot be stopped, so it keeps its permit until it ends."""
        thread = start_in_thread(self._call.fn, self._call.args)
        try:
            return await asyncio.wrap_future(thread)
        finally:
            if not (thread.done() or thread.cancel()):
                release, self._release = self._release, None
                ended = asyncio.gather(asyncio.wrap_future(thread), return_exceptions=True)
                ended.add_done_callback(lambda _: release and release())
                self._checkpoints.threads.append(ended)

    def _failed(self, error: BaseException) -> None:
        """An error is saved only if the handler goes on from it, and so a crash before that tries again."""
        journal, settings = self._checkpoints.journal, self._checkpoints.outbox.settings
        if self.task is None and self._is_the_handlers(error):
            raise error
        if isinstance(error, asyncio.CancelledError):
            # Unless it was stopped, it has cancelled itself or awaited something cancelled.
            cause, error = error, RuntimeError("The step was cancelled, and not by its handler.")
            error.__cause__ = cause
        if self.stopped:
            return
        if isinstance(error, Exception):
            self.raised = error
            journal.settle(self._entry, values.RAISED, *values.write_error(error, settings))
        else:
            journal.turns.fail(f"s{self._entry.slot}", error)

    def _is_the_handlers(self, error: BaseException) -> bool:
        """In the handler's task, whether an error is meant for the handler, and so is no outcome."""
        checkpoints = self._checkpoints
        if checkpoints.life.interruption or not isinstance(error, Exception | asyncio.CancelledError):
            return not isinstance(error, Exception)
        return isinstance(error, asyncio.CancelledError) and checkpoints.services.is_worker_failure(error)

    def _ended(self, task: asyncio.Task[None]) -> None:
        checkpoints = self._checkpoints
        del checkpoints.steps[task]
        self._give_back_permit()
        checkpoints.journal.turns.end_work()
        if not task.cancelled() and (error := task.exception()):
            checkpoints.journal.turns.fail(f"s{self._entry.slot}", error)


def _leave_the_handler(step_name: str) -> None:
    activity.current.set(None)
    in_step.set(step_name)

"""`ctx.step`: runs a function that reaches the outside world, and records how it ended.

The function runs in a task of its own, which is no part of the handler: whatever it does in the event loop,
the handler sees only one result, in its turn, as it would in a replay.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from guild.core.errors import DefinitionError, ReplayMismatch
from guild.core.ids import check_text
from guild.handling.calls.cancelling import wait_for_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import in_step
from guild.handling.threads import run_in_thread
from guild.journal import activity, values
from guild.journal.entries import Entry, Outcome


async def step(checkpoints: Checkpoints, name: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    journal = checkpoints.journal
    if not callable(fn):
        raise DefinitionError(
            f"The step {name!r} needs a function, not its result: ctx.step(name, fn, *args)."
        )
    if check_text(name, "step name") in checkpoints.step_names:
        raise DefinitionError(f"The step name {name!r} was used before in this handler. Number them.")
    checkpoints.step_names.add(name)
    running = None
    try:
        entry, new = await checkpoints.recall(
            "step", name, values.digest_of(*args), bound=values.bound_digest(fn)
        )
        if entry.slot not in journal.outcomes:
            await journal.until_replayed(entry)
            confirmed = checkpoints.commit(await checkpoints.snapshot(), entry if new else None)
            running = _RunningStep(checkpoints, entry, confirmed, fn, args)
        outcome = await journal.outcome(entry)
    except asyncio.CancelledError:
        await _cancel(checkpoints, running)
        raise
    with checkpoints.blaming(entry):
        if outcome.name == values.RAISED:
            raise values.read_error(outcome.body, outcome.details, running.raised if running else None)
        try:
            return values.read_result(fn, outcome.name, outcome.body, outcome.details)
        except ReplayMismatch as mismatch:  # This code lacks the class of the recorded result.
            checkpoints.diverged(mismatch)
            raise asyncio.CancelledError from None


async def _cancel(checkpoints: Checkpoints, running: "_RunningStep | None") -> None:
    """The handler goes on only once the function has unwound, since they may share what it cleans up."""
    life = checkpoints.life
    if life.failing and not life.over:
        return  # The run decides whether the steps of a failed handler may finish.
    task = running.task if running else None
    if running:
        running.stop()
    if not (life.over or life.interruption):
        await wait_for_turn(checkpoints, task)
    elif task:
        await asyncio.wait([task])


class _RunningStep:
    def __init__(
        self,
        checkpoints: Checkpoints,
        entry: Entry,
        confirmed: Awaitable[Any],
        fn: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> None:
        self.raised: Exception | None = None
        self.stopped = False
        self._checkpoints = checkpoints
        self._entry = entry
        context = contextvars.copy_context()
        context.run(activity.current.set, None)
        context.run(in_step.set, entry.target)
        self.task = asyncio.create_task(self._run(confirmed, fn, args), context=context)
        self.task.add_done_callback(self._ended, context=context)
        checkpoints.steps[self.task] = self.stop
        checkpoints.journal.turns.start_work()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self.task.cancel()

    async def _run(self, confirmed: Awaitable[Any], fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        checkpoints, life, journal = self._checkpoints, self._checkpoints.life, self._checkpoints.journal
        # Nothing reaches the outside world until Redis has confirmed that this run is still wanted.
        await confirmed
        if life.interruption or life.failing:
            return None
        life.running_steps += 1
        try:
            result = fn(*args) if inspect.iscoroutinefunction(fn) else await run_in_thread(fn, args)
            result = await result if inspect.isawaitable(result) else result
            written = values.write_result(fn, result, checkpoints.outbox.settings)
        except BaseException as error:
            return self._failed(error)
        finally:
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

    def _failed(self, error: BaseException) -> None:
        """An error is saved only if the handler goes on from it, and so a crash before that tries again."""
        journal, settings = self._checkpoints.journal, self._checkpoints.outbox.settings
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

    def _ended(self, task: asyncio.Task[None]) -> None:
        checkpoints = self._checkpoints
        del checkpoints.steps[task]
        checkpoints.journal.turns.end_work()
        if not task.cancelled() and (error := task.exception()):
            checkpoints.journal.turns.fail(f"s{self._entry.slot}", error)

"""`ctx.step`: runs a function that reaches the outside world, and gives the handler its recorded result.

Each attempt of a `Retry`, and each pause between two, is an entry of its own in the journal.
"""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from guild.core.durations import Duration
from guild.core.errors import DefinitionError, ReplayMismatch, describe
from guild.core.handlers import optional_seconds
from guild.core.ids import check_text
from guild.core.workflows.limits import LimitName
from guild.core.workflows.retry import Retry, pause_after
from guild.handling.calls import asking
from guild.handling.calls.cancelling import wait_for_turn
from guild.handling.calls.running_step import RunningStep, StepCall
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import Outbox
from guild.journal import values
from guild.journal.entries import Entry


def refuse_in_clean_up(outbox: Outbox, name: str) -> None:
    """A handler that is being ended can commit nothing, and so cannot record a step."""
    try:
        outbox.life.check_alive()
    except asyncio.CancelledError:
        if outbox.life.interruption not in ("overruled", "superseded", "timeout") or outbox.life.over:
            raise
        remedy = "No step runs after a cancel or a timeout. Register the clean-up with ctx.compensate()."
        outbox.services.log.error("Skipped a step", agent=outbox.address, step=name, remedy=remedy)
        raise asyncio.CancelledError(remedy) from None


async def step(
    checkpoints: Checkpoints,
    name: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    retry: Retry | None,
    timeout: Duration | None,
    limit: LimitName | None,
) -> Any:
    journal, limiter = checkpoints.journal, checkpoints.services.limiter
    if not callable(fn):
        raise DefinitionError(
            f"The step {name!r} needs a function, not its result: ctx.step(name, fn, *args)."
        )
    if retry is not None and not isinstance(retry, Retry):
        raise DefinitionError(f"retry= takes a policy, as in retry=Retry(attempts=5), not {retry!r}.")
    if check_text(name, "step name") in checkpoints.step_names:
        raise DefinitionError(f"The step name {name!r} was used before in this handler. Number them.")
    resolved = limiter.resolve(limit) if limiter and limit is not None else None
    call = StepCall(name, fn, args, optional_seconds(timeout), resolved)
    checkpoints.step_names.add(name)
    made: list[Entry] = []
    attempt = 0
    while True:
        attempt += 1
        target = name if attempt == 1 else f"{name}, attempt {attempt}"
        entry, running = await _attempt(
            checkpoints, target, call if attempt == 1 else call._replace(attempt=attempt)
        )
        made.append(entry)
        try:
            return _result(checkpoints, entry, call, running)
        except Exception as error:
            following = f"{name}, attempt {attempt + 1}"
            pause = pause_after(retry, attempt, error) if retry else None
            # In a replay the journal decides, so a deploy may change the policy.
            if not (
                journal.replay.expects("retry", following) or (pause is not None and journal.replay.done)
            ):
                for each in made:
                    journal.blame(error, each)
                raise
            checkpoints.step_errors[following] = describe(error)
            if running:
                log, address = checkpoints.services.log, checkpoints.instance.address
                log.warning(
                    "Step failed",
                    agent=address,
                    step=name,
                    attempt=attempt,
                    retry_in=pause,
                    error=describe(error),
                )
        made.append(await asking.pause(checkpoints, "retry", following, int((pause or 0) * 1000)))
        del checkpoints.step_errors[following]


async def _attempt(checkpoints: Checkpoints, target: str, call: StepCall) -> tuple[Entry, RunningStep | None]:
    journal, running = checkpoints.journal, None
    try:
        entry, new = await checkpoints.recall(
            "step", target, values.digest_of(*call.args), bound=values.bound_digest(call.fn)
        )
        if entry.slot not in journal.outcomes:
            if not journal.replay.done:
                await journal.until_replayed(entry)
            confirmed = checkpoints.commit(await checkpoints.snapshot(), entry if new else None)
            running = RunningStep(checkpoints, entry, call)
            if _may_run_in_line(checkpoints, call):
                await running.run(confirmed)
                if checkpoints.life.interruption:
                    await asyncio.sleep(0)  # This receives a cancel that was put off until the step ended.
                    checkpoints.life.check_alive()
                if journal.is_alone:
                    journal.take_turn(entry)
                    return entry, running
            else:
                running.start(confirmed)
        await journal.outcome(entry)
    except asyncio.CancelledError:
        await _cancel(checkpoints, running)
        raise
    return entry, running


def _may_run_in_line(checkpoints: Checkpoints, call: StepCall) -> bool:
    """A handler with nothing else going on can await its step directly, which costs much less.

    A step that must outlast a cancel cannot be, nor one whose error would chain to one of the handler's.
    """
    return checkpoints.journal.is_alone and not (
        call.limit or checkpoints.has_compensations or sys.exception()
    )


def _result(checkpoints: Checkpoints, entry: Entry, call: StepCall, running: RunningStep | None) -> Any:
    outcome = checkpoints.journal.outcomes[entry.slot]
    if outcome.name == values.RAISED:
        raise values.read_error(outcome.body, outcome.details, running.raised if running else None)
    try:
        return values.read_result(call.fn, outcome.name, outcome.body, outcome.details)
    except ReplayMismatch as mismatch:  # This code lacks the class of the recorded result.
        checkpoints.diverged(mismatch)
        raise asyncio.CancelledError from None


async def _cancel(checkpoints: Checkpoints, running: RunningStep | None) -> None:
    """The handler goes on only once the function has unwound, since they may share what it cleans up."""
    life = checkpoints.life
    if not life.over and (life.failing or (life.interruption and checkpoints.lets_steps_finish)):
        return  # The run decides whether the steps of such a handler may finish.
    task = running.task if running else None
    if running:
        running.stop()
    if not (life.over or life.interruption):
        await wait_for_turn(checkpoints, task)
    elif task:
        await asyncio.wait([task])

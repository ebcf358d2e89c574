"""`ctx.step`: runs a function that reaches the outside world, and records how it ended."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from guild.core.errors import DefinitionError
from guild.core.ids import check_text
from guild.handling.checkpoints import Checkpoints
from guild.handling.outbox import in_step
from guild.handling.threads import run_in_thread
from guild.journal import values
from guild.journal.entries import Entry


async def step(checkpoints: Checkpoints, name: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    journal = checkpoints.journal
    if not callable(fn):
        raise DefinitionError(
            f"The step {name!r} needs a function, not its result: ctx.step(name, fn, *args)."
        )
    if check_text(name, "step name") in checkpoints.step_names:
        raise DefinitionError(f"The step name {name!r} was used before in this handler. Number them.")
    checkpoints.step_names.add(name)
    entry, new = await checkpoints.recall("step", name, values.digest_of(*args))
    raised = None
    if entry.slot not in journal.outcomes:
        with journal.busy():
            if not new:
                await journal.replay.catch_up(entry.slot)
            # Nothing reaches the outside world until Redis has confirmed that this run is still wanted.
            await checkpoints.commit(await checkpoints.snapshot(), entry if new else None)
            raised = await _run(checkpoints, entry, fn, args)
    outcome = await journal.outcome(entry)
    details = journal.details.get(entry.slot, b"")
    with checkpoints.blaming(entry):
        if outcome.name == values.RAISED:
            raise values.read_error(outcome.body, details, raised)
        return values.read_result(fn, outcome.name, outcome.body, details)


async def _run(
    checkpoints: Checkpoints, entry: Entry, fn: Callable[..., Any], args: tuple[Any, ...]
) -> Exception | None:
    life, journal, raised = checkpoints.life, checkpoints.journal, None
    life.check_alive()
    if life.interruption:
        raise asyncio.CancelledError
    checkpoints.running_steps.add(ended := asyncio.get_running_loop().create_future())
    life.running_steps += 1
    token = in_step.set(entry.target)
    try:
        result = fn(*args) if inspect.iscoroutinefunction(fn) else await run_in_thread(fn, args)
        result = await result if inspect.isawaitable(result) else result
        journal.settle(entry, *values.write_result(fn, result, checkpoints.outbox.settings))
    except Exception as error:
        journal.settle(
            entry, values.RAISED, *values.write_error(raised := error, checkpoints.outbox.settings)
        )
    finally:
        in_step.reset(token)
        life.running_steps -= 1
        checkpoints.running_steps.remove(ended)
        ended.set_result(None)
        if life.interruption == "superseded":
            life.interrupt("superseded")
    if raised is None:
        if life.failing and not life.over:
            # The outcome goes alone, without the state and the sends of a handler that has failed.
            field = f"o{entry.slot}"
            outcome = checkpoints.write({field: journal.unsaved.pop(field)})
            checkpoints.instance.queue(checkpoints.delivery, [outcome])
        await checkpoints.commit(await checkpoints.snapshot(), None)
    return raised

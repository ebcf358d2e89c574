"""What becomes of a message whose handler did not return: a retry, a dead letter, or a word to its asker."""

import asyncio
from typing import TYPE_CHECKING

import orjson

from guild.core.errors import DialogueClosed, HandlerTimeout, Refused, StaleMove, StateError, describe
from guild.core.ids import derive_id
from guild.core.outcomes import FAILURE, Failure
from guild.handling.context import HandlerContext
from guild.handling.dispatch import Unhandled, newer_code_handles
from guild.handling.policies import retry_pause
from guild.outbound.batch import Effect, failure_body
from guild.worker.poison import KillsItsWorker

if TYPE_CHECKING:
    from guild.handling.run import Run


async def after_error(run: "Run", error: BaseException, ctx: HandlerContext) -> None:
    retries = run.handler.mark.retries if run.handler else None
    pause = retry_pause(error, run.attempt, retries, "reply" in run.head, run.tenure.settings)
    run.failing = True
    if isinstance(error, Exception) and not run.interruption:
        try:
            if isinstance(error, Unhandled) and await newer_code_handles(run):
                run.end()
                run.acquit()
                return run.instance.block(None)
            if run.journal and pause is not None:
                await run.journal.finish_steps()
        except asyncio.CancelledError as cancelled:
            error = cancelled
    run.end()
    if isinstance(error, KeyboardInterrupt | GeneratorExit) or _loop_is_closing(run, error):
        run.instance.partition.paused = True
        raise error
    if run.interruption == "abandoned" or run.tenure.broke(error):
        return run.acquit()
    if verdict := run.delivery.verdict:
        # If its journal is yet to be loaded, the next run does that, to clean up after it.
        unloaded = run.delivery.progress and (run.journal is None or run.journal.loading)
        return None if unloaded else dismiss(run, verdict, in_turn=True)
    if run.interruption == "timeout" and run.handler:
        error = HandlerTimeout(
            f"{run.handler.name} ran for over {run.time_limit:g} s. Raise its timeout=, or split it."
        )
    return _after_failure(run, error, pause, ctx)


def _loop_is_closing(run: "Run", error: BaseException) -> bool:
    """Whether somebody other than Guild or the handler cancelled the task, as `asyncio.run` does."""
    task = run.instance.task
    return (
        isinstance(error, asyncio.CancelledError)
        and not run.interruption
        and bool(task and task.cancelling())
    )


def _after_failure(run: "Run", error: BaseException, pause: float | None, ctx: HandlerContext) -> None:
    match error:
        case DialogueClosed() | StaleMove() if "reply" not in run.head:
            run.finish("ok", [])
        case Unhandled(harmless=True):
            run.finish("skipped", [])
        case Unhandled():
            give_up(run, error, error.reason)
        case KillsItsWorker():
            give_up(run, error, "crashed")
        case StateError():
            give_up(run, error, "bad_state")
        case Refused():
            give_up(run, error, "refused")
        case _:
            ctx.logger.error(
                "Handler failed", type=run.head["type"], attempt=run.attempt, retry_in=pause, exc_info=error
            )
            if pause is None:
                give_up(run, error, "failed")
            else:
                _retry(run, error, pause, ctx)


def _retry(run: "Run", error: BaseException, pause: float, ctx: HandlerContext) -> None:
    row, progress = run.log_row("retried", describe(error)), run.delivery.track()
    progress.failures, progress.crashes, progress.error = progress.failures + 1, 0, describe(error)
    progress.retry_at = run.tenure.clock.now_ms() + int(pause * 1000)
    effects = [run.save_progress(), *ctx.reset_pieces()]
    if run.journal:
        effects.append(run.journal.prepare_retry(error, progress.failures))
    change = run.change(effects)
    change.row = row
    run.tenure.committer.add(change)
    run.instance.block(pause)


def give_up(run: "Run", error: BaseException, reason: str) -> None:
    """An asker is told. A dead letter is made if nobody is, or if an operator has to act."""
    delivery, head, agent, attempts = run.delivery, run.head, run.instance.host.agent_id, run.attempt
    text = str(error) if isinstance(error, Unhandled | KillsItsWorker) else describe(error)
    effects, outcome = [], "refused" if reason == "refused" else "failed"
    if "reply" in head:
        effects.append(run.answer(FAILURE, Failure.of(error).model_dump_json().encode()))
    if "reply" not in head or reason in ("runaway", "crashed"):
        outcome, parts = "dead", (agent, delivery.key, orjson.dumps(head).decode(), delivery.body)
        effects.append(
            lambda batch: batch.add_dead_letter(*parts, reason=reason, error=text, attempts=attempts)
        )
    repeated = reason == "runaway" and run.tenure.budget.reported(head)
    if (outcome == "dead" and not repeated) or reason == "bad_state":
        log = HandlerContext(run).logger
        log.error("Gave up on a message", type=head["type"], reason=reason, dead_letter=outcome == "dead")
    run.finish(outcome, effects, error=text)


def dismiss(run: "Run", verdict: Failure, *, in_turn: bool) -> None:
    """End a message with a failure that was decided outside its handler, perhaps ahead of the queue."""
    head, address = run.head, run.instance.address
    body, cause = failure_body(verdict.kind, verdict.message), head
    effects: list[Effect] = []
    if verdict.kind == "cancelled":
        # Whoever waits at `reply_to` must hear of it, so the news travels outside the conversation.
        cause = {**head, "conv": derive_id(f"{head['conv']} cancelled")}
        if "re" in head and head["conv"] in run.tenure.cancelled:
            effects.append(
                lambda batch: batch.answer({"id": head["re"], "inbox": address}, FAILURE, body, cause)
            )
    if "reply" in head:
        effects.append(lambda batch: batch.answer(head["reply"], FAILURE, body, cause, address))
    change = run.last_change(verdict.kind, effects)
    change.conversation = None
    if not in_turn:
        change.instance = None
    run.tenure.committer.add(change)

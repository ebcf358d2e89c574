"""Decides what follows when a handler does not return: a retry, a dead letter, or a word to its asker.

These are plain functions. They return a `Result` and write nothing; `policies.retry_pause` is the rule
for whether and when there is another attempt. A run that could not get back to its last checkpoint does
not come here, because `Run._after_failure` parks its message.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import orjson

from guild.core.errors import DialogueClosed, GuildError, Refused, StaleMove, StateError, describe
from guild.core.ids import derive_id
from guild.core.outcomes import FAILURE, Failure
from guild.handling.dispatch import Unhandled
from guild.handling.mailbox import Delivery
from guild.handling.results import Finished, Retry
from guild.outbound.batch import Effect, failure_body

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class PoisonMessage(GuildError):
    """Handling the message has killed its worker's process too often."""


def after_error(
    error: BaseException,
    pause: float | None,
    delivery: Delivery,
    address: str,
    log: "FilteringBoundLogger",
    journal: Callable[[], bytes] | None = None,
) -> Finished | Retry:
    """`pause` is the time until the next attempt, or None if this was the last.

    `journal` gives what a dead letter needs in order to be resumed.
    """
    match error:
        case DialogueClosed() | StaleMove() if "reply" not in delivery.head:
            return Finished("ok", [])
        case Unhandled(harmless=True):
            return Finished("skipped", [])
        case Unhandled():
            reason = error.reason
        case PoisonMessage():
            reason = "crashed"
        case StateError():
            reason = "bad_state"
        case Refused():
            reason = "refused"
        case _:
            reason, name = "failed", delivery.head["type"]
            log.error("Handler failed", type=name, attempt=delivery.attempt, retry_in=pause, exc_info=error)
            if pause is not None:
                return Retry(pause, [], describe(error))
    return give_up(error, reason, delivery, address, log, journal)


def give_up(
    error: BaseException,
    reason: str,
    delivery: Delivery,
    address: str,
    log: "FilteringBoundLogger | None",
    journal: Callable[[], bytes] | None = None,
) -> Finished:
    """An asker is told. A dead letter is made if there is no asker, or if an operator has to act."""
    head, attempts = delivery.head, delivery.attempt
    text = str(error) if isinstance(error, Unhandled | PoisonMessage) else describe(error)
    result = Finished("refused" if reason == "refused" else "failed", [], error=text)
    if "reply" in head:
        body = Failure.of(error).model_dump_json().encode()
        result.effects.append(lambda batch: batch.answer(head["reply"], FAILURE, body, head, address))
    if "reply" not in head or reason in ("runaway", "crashed"):
        result.outcome, kept = "dead", journal() if journal else b"{}"
        parts = address.partition("/")[0], delivery.key, orjson.dumps(head).decode(), delivery.body
        result.effects.append(
            lambda batch: batch.add_dead_letter(
                *parts, reason=reason, error=text, attempts=attempts, journal=kept
            )
        )
    if log and (result.outcome == "dead" or reason == "bad_state"):
        log.error(
            "Gave up on a message", type=head["type"], reason=reason, dead_letter=result.outcome == "dead"
        )
    return result


def overruled(
    failure: Failure, delivery: Delivery, address: str, *, conversation_cancelled: bool
) -> Finished:
    """End a message with a failure that was decided outside its handler, such as a cancel."""
    head = cause = delivery.head
    body = failure_body(failure.kind, failure.message)
    effects: list[Effect] = []
    if failure.kind == "cancelled":
        # Whoever waits at `reply_to` must hear of it, so the news travels outside the conversation.
        cause = {**head, "conv": derive_id(f"{head['conv']} cancelled")}
        if "re" in head and conversation_cancelled:
            effects.append(
                lambda batch: batch.answer({"id": head["re"], "inbox": address}, FAILURE, body, cause)
            )
    if "reply" in head:
        effects.append(lambda batch: batch.answer(head["reply"], FAILURE, body, cause, address))
    return Finished(failure.kind, effects, overruled=True)

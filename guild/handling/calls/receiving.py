"""`ctx.wait_for`: takes a later message out of the instance's own mailbox, ahead of the queue."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from guild.core.context import Context
from guild.core.durations import Duration, milliseconds
from guild.core.errors import DefinitionError, InvalidMessage
from guild.core.messages import decode, is_message_class, wire_name
from guild.core.outcomes import FAILURE, unwrap
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.mailbox import Delivery
from guild.journal.entries import Entry, Outcome
from guild.streams.broker import entry_order

T = TypeVar("T")


@cancelled_in_turn
async def wait_for(
    checkpoints: Checkpoints, ctx: Context, cls: type[T], match: Callable[..., bool] | None, timeout: Duration
) -> T:
    if not is_message_class(cls):
        raise DefinitionError(f"wait_for takes a message class, not {cls!r}.")
    name, timeout_ms, journal = wire_name(cls), milliseconds(timeout), checkpoints.journal
    extra = (ctx,) if match and _required_parameters(match) > 1 else ()

    def wanted(delivery: Delivery) -> bool:
        head = delivery.head
        if head.keys() & {"reply", "move", "control"} or delivery.overruled_with:
            return False
        try:
            message = decode(cls, name, delivery.body)
        except InvalidMessage:
            return False
        return head["conv"] not in checkpoints.services.cancelled and (not match or match(message, *extra))

    entry, new = await checkpoints.recall("wait_for", name)
    if new:
        reply, cause = checkpoints.timed_reply(entry, timeout_ms), checkpoints.delivery.head
        awaited = f"a {name} at {checkpoints.instance.address}"
        checkpoints.commit(
            await checkpoints.snapshot(),
            entry,
            lambda batch: batch.time_out_later(reply, awaited, cause, timeout_ms),
        )
    if journal.has_had_turn(entry) or _has_message(journal.outcomes.get(entry.slot)):
        outcome = await journal.outcome(entry)
    else:
        await journal.until_replayed(entry)
        outcome = await _take_message(checkpoints, entry, wanted)
    with checkpoints.blaming(entry):
        message: T = unwrap(outcome.name, outcome.body, cls)
        return message


def _has_message(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.name != FAILURE


async def _take_message(
    checkpoints: Checkpoints, entry: Entry, wanted: Callable[[Delivery], bool]
) -> Outcome:
    """Wait for a message or the timeout.

    The message leaves the mailbox only in the turn that gives it to the handler. So a wait that is
    cancelled before then has taken nothing.
    """
    search, journal, searched = (
        checkpoints.instance.search,
        checkpoints.journal,
        checkpoints.delivery.entry_id,
    )
    arrived = False

    def on_arrival() -> None:
        nonlocal arrived
        arrived = True
        journal.turns.nudge(f"s{entry.slot}")

    search.listeners[on_arrival] = entry.target
    try:
        while True:
            arrived, timeout = False, journal.outcomes.get(entry.slot)
            with journal.turns.working():
                # The timer may have fired while nobody had read a message that came in time.
                behind = timeout and not await search.has_all_by(timeout.at_ms)
                found, searched = await search.find(entry.target, wanted, searched)
            rank = (timeout.at_ms, 0) if timeout and (found or not behind) else None
            if behind:
                checkpoints.catching_up[entry.slot] = None
            if found:
                arrived_ms, sequence = entry_order(found.entry_id)
                in_time = (arrived_ms + checkpoints.services.clock.skew_ms, sequence)
                found, rank = (None, rank) if timeout and arrived_ms > timeout.at_ms else (found, in_time)
            elif arrived or timeout is not journal.outcomes.get(entry.slot):
                continue
            if await journal.offer_and_wait(entry, rank):
                if found is None:
                    return journal.take_turn(entry)
                if outcome := await _take(checkpoints, entry, found, wanted):
                    return outcome
    finally:
        del search.listeners[on_arrival]
        checkpoints.catching_up.pop(entry.slot, None)


async def _take(
    checkpoints: Checkpoints, entry: Entry, found: Delivery, wanted: Callable[[Delivery], bool]
) -> Outcome | None:
    """None if another task of the handler has taken the message since it was found, or it is unwanted now."""
    with checkpoints.journal.turns.working():
        state = await checkpoints.snapshot()
    if found.finished or not wanted(found):
        return None
    checkpoints.check_alive()
    checkpoints.journal.settle(entry, found.head["type"], found.body)
    outcome = checkpoints.journal.take_turn(entry)
    checkpoints.commit(state, None, lambda batch: batch.remove_timer(str(entry.timer)), takes=found)
    return outcome


def _required_parameters(function: Callable[..., Any]) -> int:
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())

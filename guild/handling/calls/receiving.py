"""`ctx.wait_for`: takes a later message out of the instance's own mailbox, ahead of the queue."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from guild.core.blueprint import unique_names
from guild.core.context import Context
from guild.core.durations import Duration, milliseconds
from guild.core.errors import DefinitionError, InvalidMessage
from guild.core.messages import decode, is_message_class
from guild.core.outcomes import FAILURE, unwrap
from guild.handling import signals
from guild.handling.calls.cancelling import cancelled_in_turn
from guild.handling.checkpoints import Checkpoints
from guild.handling.mailbox import Delivery
from guild.journal.entries import Entry, Outcome
from guild.outbound.batch import Batch
from guild.streams.broker import entry_order


@cancelled_in_turn
async def wait_for(
    checkpoints: Checkpoints,
    ctx: Context,
    cls: type | tuple[type, ...],
    match: Callable[..., bool] | None,
    timeout: Duration,
) -> Any:
    listed = cls if isinstance(cls, tuple) else (cls,)
    if not (listed and all(map(is_message_class, listed))):
        raise DefinitionError(f"wait_for takes a message class or a tuple of them, not {cls!r}.")
    classes = unique_names(listed)
    timeout_ms, journal = milliseconds(timeout), checkpoints.journal
    extra = (ctx,) if match and _required_parameters(match) > 1 else ()

    def wanted(delivery: Delivery) -> bool:
        head = delivery.head
        if head.keys() & {"reply", "move", "control"} or delivery.overruled_with:
            return False
        try:
            message = decode(classes[head["type"]], head["type"], delivery.body)
        except InvalidMessage:
            return False
        return head["conv"] not in checkpoints.services.cancelled and (not match or match(message, *extra))

    entry, new = await checkpoints.recall("wait_for", "|".join(sorted(classes)))
    if new:
        reply, cause = checkpoints.timed_reply(entry, timeout_ms), checkpoints.delivery.head
        awaited = f"a {' or '.join(classes)} at {checkpoints.instance.address}"
        checkpoints.commit(
            await checkpoints.snapshot(),
            entry,
            lambda batch: batch.time_out_later(reply, awaited, cause, timeout_ms),
        )
    if journal.has_had_turn(entry) or _has_message(journal.outcomes.get(entry.slot)):
        outcome = await journal.outcome(entry)
    else:
        await journal.until_replayed(entry)
        outcome = await _take_message(checkpoints, entry, tuple(classes), wanted)
    with checkpoints.blaming(entry):
        return unwrap(outcome.name, outcome.body, cls)


def _has_message(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.name != FAILURE


async def _take_message(
    checkpoints: Checkpoints, entry: Entry, names: tuple[str, ...], wanted: Callable[[Delivery], bool]
) -> Outcome:
    """Wait for a message or the timeout.

    The message leaves the mailbox only in the turn that gives it to the handler. So a wait that is
    cancelled before then has taken nothing.
    """
    search, journal = checkpoints.instance.search, checkpoints.journal
    searched = dict.fromkeys(names, checkpoints.delivery.entry_id)
    arrived = False

    def on_arrival() -> None:
        nonlocal arrived
        arrived = True
        journal.turns.nudge(f"s{entry.slot}")

    search.listeners[on_arrival] = names
    try:
        while True:
            arrived, timeout = False, journal.outcomes.get(entry.slot)
            with journal.turns.working():
                # The timer may have fired while nobody had read a message that came in time.
                behind = timeout and not await search.has_all_by(timeout.at_ms)
                found = await _find(checkpoints, searched, wanted)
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


async def _find(
    checkpoints: Checkpoints, searched: dict[str, bytes], wanted: Callable[[Delivery], bool]
) -> Delivery | None:
    """The oldest wanted message. `searched` has, for each type, the last entry that was not wanted."""
    instance, oldest = checkpoints.instance, None
    if not searched.keys().isdisjoint(instance.actor.blueprint.signals):
        if checkpoints.early is None:
            kept = await signals.read_kept(instance, checkpoints.services)
            checkpoints.early = kept if checkpoints.early is None else checkpoints.early
        for signal in checkpoints.early:
            if not signal.finished and signal.head["type"] in searched and wanted(signal):
                return signal
    for name, after in searched.items():
        found, searched[name] = await instance.search.find(name, wanted, after)
        if found and not (oldest and entry_order(oldest.entry_id) < entry_order(found.entry_id)):
            oldest = found
    return oldest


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
    end_wait = partial(Batch.remove_timer, timer_id=str(entry.timer))
    if found in (checkpoints.early or ()):
        checkpoints.commit(state, None, end_wait, signals.take(found, checkpoints.instance))
    else:
        checkpoints.commit(state, None, end_wait, takes=found)
    return outcome


def _required_parameters(function: Callable[..., Any]) -> int:
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())

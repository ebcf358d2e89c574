"""`ctx.wait_for`: takes a later message out of the instance's own mailbox, ahead of the queue."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from guild.core.context import Context
from guild.core.durations import Duration, milliseconds
from guild.core.errors import DefinitionError, InvalidMessage
from guild.core.messages import decode, is_message_class, wire_name
from guild.core.outcomes import FAILURE, unwrap
from guild.handling.checkpoints import Checkpoints
from guild.handling.mailbox import Delivery
from guild.journal.entries import Entry

T = TypeVar("T")


async def wait_for(
    checkpoints: Checkpoints, ctx: Context, cls: type[T], match: Callable[..., bool] | None, timeout: Duration
) -> T:
    if not is_message_class(cls):
        raise DefinitionError(f"wait_for takes a message class, not {cls!r}.")
    name, timeout_ms, journal = wire_name(cls), milliseconds(timeout), checkpoints.journal
    extra = (ctx,) if match and _required_parameters(match) > 1 else ()

    def wanted(delivery: Delivery) -> bool:
        head = delivery.head
        if head["type"] != name or head.keys() & {"reply", "move", "control"} or delivery.overruled_with:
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
    elif entry.slot not in journal.handed_back:
        found = journal.outcomes.get(entry.slot)
        if found is None or found.name == FAILURE:  # The timer of a cancelled wait still fires.
            await journal.replay.catch_up(entry.slot)
    await _take_message(checkpoints, entry, wanted)
    outcome = await journal.outcome(entry)
    with checkpoints.blaming(entry):
        message: T = unwrap(outcome.name, outcome.body, cls)
        return message


async def _take_message(checkpoints: Checkpoints, entry: Entry, wanted: Callable[[Delivery], bool]) -> None:
    """Return once the entry has an outcome: a message from the mailbox, or its timeout."""
    instance, journal, searched = checkpoints.instance, checkpoints.journal, checkpoints.delivery.entry_id
    news = asyncio.Event()
    instance.arrivals.append(news)
    try:
        while entry.slot not in journal.handed_back:
            news.clear()
            outcome = journal.outcomes.get(entry.slot)
            if outcome and outcome.name != FAILURE:
                return
            if outcome:
                # The timer may have fired while nobody had read a message that came in time.
                await instance.catch_up(outcome.at_ms)
            found, searched = await instance.search(wanted, searched)
            if found and not (outcome and found.arrived_ms > outcome.at_ms):
                state = await checkpoints.snapshot()
                if not found.finished:
                    checkpoints.check_alive()
                    journal.settle(entry, found.head["type"], found.body)
                    checkpoints.commit(
                        state, None, lambda batch: batch.remove_timer(str(entry.timer)), takes=found
                    )
            elif outcome:
                return
            elif entry.slot not in journal.outcomes:
                await journal.wait(entry, news)
    finally:
        instance.arrivals.remove(news)


def _required_parameters(function: Callable[..., Any]) -> int:
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())

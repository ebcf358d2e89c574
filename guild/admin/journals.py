"""What a handler has done so far, as its journal records it."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import orjson

from guild.admin.paging import Page, numbers_in
from guild.core.errors import NotFound
from guild.core.outcomes import FAILURE
from guild.journal.entries import Entry, Outcome
from guild.journal.values import RAISED
from guild.outbound.clock import moment
from guild.streams.broker import Broker
from guild.streams.commands import instances

_PAGE_SLOTS = 200
_MOST_SLOTS = 10_000
"""How far into a journal its compensations are looked for."""
_RESULT_LENGTH = 1000


@dataclass(frozen=True, slots=True)
class Call:
    """One call of `ctx` that a handler made."""

    number: int
    kind: str
    """Such as `step`, `ask`, `wait_for` or `compensate`."""
    target: str
    state: Literal["open", "ok", "failed"]
    until: datetime | None
    """Its deadline, while it is open."""
    ended_at: datetime | None
    result: str
    """The start of its result as JSON, or of its error."""


async def read_calls(broker: Broker, journal_id: str, cursor: str | None) -> Page[Call]:
    """A journal's calls in the order in which they were made."""
    (start,) = numbers_in(cursor or "0", 1)
    if (slots := await _slot_count(broker, journal_id)) is None:
        raise NotFound("There is no such journal. Its handler may have ended.")
    end = min(start + _PAGE_SLOTS, slots)
    calls = []
    async for entry, outcome in _entries(broker, journal_id, range(start, end), "eo"):
        calls.append(_call(Entry.from_fields(entry), Outcome.from_fields(outcome) if outcome else None))
    return Page(calls, str(end) if end < slots else None)


async def read_compensations(broker: Broker, journal_id: str | None) -> tuple[str, ...]:
    """What is sent if this handler ends without success, in that order. Each reads `Refund to bank/7`."""
    if not journal_id:
        return ()
    slots = range(min(await _slot_count(broker, journal_id) or 0, _MOST_SLOTS))
    entries = [Entry.from_fields(entry) async for (entry,) in _entries(broker, journal_id, slots, "e")]
    return tuple(entry.target for entry in reversed(entries) if entry.kind == "compensate")


async def _slot_count(broker: Broker, journal_id: str) -> int | None:
    (stored,) = [value async for value in instances.journal_values(broker, journal_id, ["next"])]
    return int(stored) if stored else None


async def _entries(
    broker: Broker, journal_id: str, slots: Sequence[int], letters: str
) -> AsyncIterator[list[bytes]]:
    """The fields with these letters, for each slot that has an entry. A send takes a slot and has none."""
    names = [f"{letter}{slot}" for slot in slots for letter in letters]
    fields: list[bytes] = []
    async for value in instances.journal_values(broker, journal_id, names):
        fields.append(value)
        if len(fields) == len(letters):
            if fields[0]:
                yield fields
            fields = []


def _call(entry: Entry, outcome: Outcome | None) -> Call:
    named = entry.slot, entry.kind, entry.target
    if outcome is None:
        return Call(*named, "open", moment(entry.until) if entry.until else None, None, "")
    if outcome.name == RAISED:
        text = orjson.loads(outcome.body)[2]
    elif outcome.name == FAILURE:
        text = orjson.loads(outcome.body)["message"]
    else:
        text = outcome.body[: 4 * (_RESULT_LENGTH + 1)].decode(errors="ignore")
    result = text if len(text) <= _RESULT_LENGTH else f"{text[:_RESULT_LENGTH]}…"
    state: Literal["ok", "failed"] = "failed" if outcome.name in (RAISED, FAILURE) else "ok"
    return Call(*named, state, None, moment(outcome.at_ms), result)

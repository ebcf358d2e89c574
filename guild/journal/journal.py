"""The record of a handler that acts before it ends, kept under its message until that is finished.

A journal does no I/O. It is given the fields that Redis holds, and says which are to be written.
`entries.py` lists them, `replay.py` matches calls against them, and `turns.py` has the rule of replay.

Invariants:
- An entry reaches Redis in the same commit as the effect that it stands for, together with the
  state and the sends so far. So a run that finds an entry never repeats its effect.
- A turn reaches Redis no later than anything that the handler did after it.
- After a mismatch, nothing more is written.
"""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Protocol, TypeVar

import orjson

from guild.core.errors import ReplayMismatch
from guild.journal.activity import Activity
from guild.journal.entries import Entry, Fields, Outcome, ResumePoint, Turn
from guild.journal.error_trail import ErrorTrail, Failure, call_site
from guild.journal.replay import NOTHING_RECORDED, Replay
from guild.journal.turns import Runner, Turns

T = TypeVar("T")

_NUMBERED = re.compile(r"([exodasgprz])([0-9]+)")


class JournalOwner(Runner, Protocol):
    """What a journal needs from the run that keeps it."""

    def now_ms(self) -> int: ...

    def check_alive(self) -> None:
        """Raise if the handler may not go on."""


class Journal:
    def __init__(
        self,
        owner: JournalOwner,
        activity: Activity,
        origin: bytes | None,
        time_ms: int,
        next_slot: int = 0,
        errors: ErrorTrail | None = None,
    ) -> None:
        self.stored = False
        self.origin = origin
        """The state that the handler first saw."""
        self.time_ms = self._started_ms = time_ms
        """The handler's `now`."""
        self.next_slot = next_slot
        self.has_compensations = False
        self.told = 0
        """How many fields that others wrote it has heard of."""
        self.entries: dict[int, Entry] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.heard: set[str] = set()
        self.states: dict[int, bytes] = {}
        """States that a resumed handler takes on, by the slot at which it does."""
        self.resume_point: ResumePoint | None = None
        self.errors = errors or ErrorTrail()
        self._owner = owner
        self._activity = activity
        self._recorded: dict[str, Turn] = {}
        self._place = self._last_place = 0
        self._patches: dict[str, bool] = {}
        self._callers: set[str] = set()
        """The names of the tasks that have made a call, and of those that started them."""
        self._searching: set[int] = set()
        self._other_fields: Fields = {}
        """Fields that this run has no more use for, or does not know."""
        self._unsaved: Fields = {}
        self._unsaved_entries: dict[int, Entry] = {}
        self.replay = NOTHING_RECORDED
        self.turns = Turns(owner, activity, self.replay)

    def restore(self, stored: Mapping[str, bytes]) -> None:
        """Take on what earlier runs recorded, and replay it from here on."""
        if not stored:
            return
        fields = dict(stored)
        self.stored, self.origin = True, fields.pop("origin")
        self.time_ms, self.next_slot, self.told = (int(fields.pop(name)) for name in ("time", "next", "told"))
        self._started_ms = self.time_ms
        for field, value in fields.items():
            if not (match := _NUMBERED.fullmatch(field)):
                self._other_fields[field] = value
            elif (letter := match[1]) == "e":
                self.entries[int(match[2])] = Entry.from_fields(value, fields.get(f"x{match[2]}"))
            elif letter in "oa":
                self._take(field, value, fields.get(f"d{match[2]}", b""))
            elif letter in "sg":
                self._recorded[field] = Turn.from_field(value)
            elif letter == "p":
                self._patches = orjson.loads(value)
            elif letter == "r":
                self.states[int(match[2])] = value
            elif letter == "z" and value:
                self.resume_point = ResumePoint(*orjson.loads(value))
        self._recorded = {
            field: turn for field, turn in self._recorded.items() if int(field[1:]) in self.entries
        }
        self.has_compensations = any(entry.undo for entry in self.entries.values())
        self._last_place = max((turn.place for turn in self._recorded.values()), default=0)
        self._activity.ended = set()
        self.replay = self.turns.replay = Replay(dict(self.entries), dict(self._recorded))

    def close(self) -> None:
        """The tasks that have made a call here end with the run, and so do those that started them."""
        self.turns.close()
        for task, name in self._activity.branches.items():
            if name in self._callers:
                task.cancel()

    # Calls

    def claim(self, call: Entry) -> Entry | None:
        """The record of this call, if an earlier run made it. A call's slot is -1 until it has one."""
        if not call.root and (task := asyncio.current_task()):
            name = call.branch = self._activity.name_of(task)
            while name and not call.lenient and name not in self._callers:
                self._callers.add(name)
                name = name.rpartition(".")[0]
        try:
            found = self.replay.claim(call, self._activity)
        except ReplayMismatch as mismatch:
            self._owner.diverged(mismatch)
            raise asyncio.CancelledError from None  # An `except` must not take the handler elsewhere.
        if error := self._activity.error_in_hand():
            slot = found.slot if found and not found.optional else self.next_slot
            behind = self._activity.behind_a_cancel() if isinstance(error, asyncio.CancelledError) else []
            for each in (*behind, error):
                self.errors.handled_at(each, Turn(self._place + 1, slot))
        if not found and self.errors:
            call.site = call.site or call_site()
        return found

    async def until_replayed(self, entry: Entry) -> None:
        """A call may act on the world only once the handler is where it was."""
        if not self.replay.done:
            await self._waiting(entry, self.turns.hold(entry))

    def add(self, entry: Entry) -> None:
        """It is saved, as it then is, by the next checkpoint."""
        self.entries[entry.slot] = self._unsaved_entries[entry.slot] = entry
        self.has_compensations |= entry.undo is not None

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = not self.replay.is_behind
            self._unsaved["p0"] = orjson.dumps(self._patches)
        return self._patches[name]

    def take_on_state(self, slot: int, state: bytes | None) -> None:
        """Settle the resume point: from this slot on the handler has this state, or else its own."""
        self.resume_point, self._unsaved["z0"] = None, ""
        if state:
            self.states[slot] = self._unsaved[f"r{slot}"] = state

    def use_state(self, slot: int) -> bytes:
        self._other_fields[f"r{slot}"] = state = self.states.pop(slot)
        return state

    # Outcomes

    def settle(self, entry: Entry, name: str, body: bytes, details: bytes = b"") -> None:
        """Give an entry an outcome that came about in this worker. The next checkpoint saves it."""
        outcome = Outcome(self._owner.now_ms(), name, body, details)
        self._unsaved |= outcome.to_fields(entry.slot)
        self.resolve(entry, outcome)

    def resolve(self, entry: Entry, outcome: Outcome) -> None:
        """Give an entry an outcome that Redis has already."""
        self.outcomes[entry.slot] = outcome
        # A read that new code makes in mid-replay must not wait for the replay, which waits for it.
        may_jump = entry.lenient and not self.replay.done
        self.turns.offer(f"s{entry.slot}", (outcome.at_ms, 0, entry.slot), any_time=may_jump)

    def hear(self, field: str, value: bytes) -> None:
        """Take note of a field that somebody else has written."""
        if field == "told":
            self.told = int(value)
        elif field not in self.heard:
            self.told += 1
            self._take(field, value)
            self.turns.look_again()

    def _take(self, field: str, value: bytes, details: bytes = b"") -> None:
        slot = int(field[1:])
        self.heard.add(field)
        if field[0] == "a":
            self.turns.offer(f"g{slot}", (int(value.partition(b" ")[0]), -1, slot))
        elif slot not in self.outcomes:
            self.outcomes[slot] = outcome = Outcome.from_fields(value, details)
            if slot in self._searching:
                self.turns.nudge(f"s{slot}")
            else:
                self.turns.offer(f"s{slot}", (outcome.at_ms, 0, slot))

    def reopen(self, entry: Entry) -> None:
        """Forget an entry's outcome, so that it can get another. The caller drops its field in Redis."""
        del self.outcomes[entry.slot]
        self.heard.discard(f"o{entry.slot}")
        self.turns.withdraw(f"s{entry.slot}")

    def has_had_turn(self, entry: Entry) -> bool:
        return f"s{entry.slot}" in self._recorded

    # Turns

    async def outcome(self, entry: Entry, on_agree: Callable[[], object] | None = None) -> Outcome:
        """Wait for an entry's outcome, and give it to the handler in its turn."""
        ended, agreed = f"s{entry.slot}", f"g{entry.slot}"
        if on_agree:
            await self._waiting(entry, self.turns.wait(entry, agreed, ended))
            if (given := self.turns.given) == agreed:
                self._record(agreed)
            # Format 1 has no turn for an agreement, which then comes just before the outcome.
            if f"a{entry.slot}" in self.heard and inspect.isawaitable(called := on_agree()):
                await called
            if given == ended:
                return self.take_turn(entry)
        await self._waiting(entry, self.turns.wait(entry, ended))
        return self.take_turn(entry)

    async def offer_and_wait(self, entry: Entry, rank: tuple[int, int] | None) -> bool:
        """For a call that looks for its own result. With a rank, it has found one, and waits for its turn.

        Returns False if the call should look again. After True, it may use the turn with `take_turn`.
        """
        field = f"s{entry.slot}"
        self._searching.add(entry.slot)
        self.turns.withdraw(field)
        if rank:
            self.turns.offer(field, (*rank, entry.slot))
        return await self._waiting(entry, self.turns.wait(entry, field))

    @property
    def is_alone(self) -> bool:
        """Whether the handler is new here, and has only its own task. Then no result need wait its turn."""
        return not self._activity.used and self.replay.done

    def take_turn(self, entry: Entry) -> Outcome:
        self._record(f"s{entry.slot}")
        outcome = self.outcomes[entry.slot]
        if not entry.lenient:
            self.time_ms = max(self.time_ms, outcome.at_ms)
        return outcome

    async def _waiting(self, entry: Entry, wait: Awaitable[T]) -> T:
        try:
            result = await wait
        except asyncio.CancelledError:
            self.replay.give_up(entry.slot)
            raise
        self._owner.check_alive()
        return result

    def _record(self, field: str) -> None:
        self.turns.withdraw(field)
        recorded = self._recorded.get(field)
        if recorded and recorded.place > self._place:
            self._place = recorded.place
        elif self.replay.done:
            self._place = self._last_place = self._last_place + 1
            self._recorded[field] = turn = Turn(self._place, self.next_slot)
            self._unsaved[field] = turn.to_field()

    def blame(self, error: BaseException, entry: Entry) -> None:
        """Remember which entry an error came from, in case it escapes the handler."""
        turn = self._recorded.get(f"s{entry.slot}") or Turn(self._place + 1, self.next_slot)
        self.errors.raised_by(error, entry.slot, turn)

    # Writing

    def take_unsaved_results(self) -> Fields:
        """What can be written with no state and no sends: the outcomes and turns of the saved entries."""
        if not self.stored:
            return {}
        ready = [f for f in self._unsaved if f[0] == "p" or (f[0] in "odsg" and self._is_saved(int(f[1:])))]
        return {field: self._unsaved.pop(field) for field in ready}

    def take_unsaved(self) -> Fields:
        """The fields that a checkpoint must write."""
        fields, self._unsaved = self._unsaved, {}
        for entry in self._unsaved_entries.values():
            fields |= entry.to_fields()
        self._unsaved_entries.clear()
        fields["next"] = str(self.next_slot)
        if not self.stored:
            self.stored = True
            fields |= {"origin": self.origin or b"", "time": str(self._started_ms), "told": "0"}
        return fields

    def prepare_retry(self, escaped: BaseException, attempt: int) -> tuple[list[str], Fields]:
        """The fields to drop and to write, so that the next attempt makes the failed calls afresh.

        What the handler did on the error's path stands, but the next attempt need not do it.
        """
        changed: Fields = {"p0": self._unsaved["p0"]} if self.stored and "p0" in self._unsaved else {}
        failure = self.errors.trace(escaped)
        if failure.turn is None or not self.replay.caught_up:
            return [], changed
        for entry in self._mark_optional(failure, attempt):
            changed |= entry.to_fields()
        late = [field for field, turn in self._recorded.items() if turn.place >= failure.turn.place]
        return [*late, *(f"{letter}{slot}" for slot in failure.slots for letter in "exodasg")], changed

    def _mark_optional(self, failure: Failure, attempt: int) -> list[Entry]:
        since = failure.turn.next_slot if failure.turn else self.next_slot
        later = [
            entry for entry in self.saved_entries() if entry.slot >= since and entry.slot not in failure.slots
        ]
        for entry in later:
            entry.optional, entry.failed_in = True, entry.failed_in or attempt
        return later

    def saved_entries(self) -> list[Entry]:
        return [entry for slot, entry in self.entries.items() if self._is_saved(slot)]

    def _is_saved(self, slot: int) -> bool:
        return slot in self.entries and slot not in self._unsaved_entries

    def for_dead_letter(self, escaped: BaseException, attempt: int, state_digest: str) -> Fields:
        """The whole journal, as a run that resumes the dead letter needs it.

        The failed calls are left out. Those that are still open are marked, since their timers end now.
        """
        failure = self.errors.trace(escaped)
        # An ask that is made again gets its agreement anew, so what followed the old one may not come.
        agreed = [t for f, t in self._recorded.items() if f[0] == "g" and int(f[1:]) not in self.outcomes]
        failure = failure._replace(turn=min(filter(None, (failure.turn, *agreed)), default=None))
        self._mark_optional(failure, attempt)
        failed_at = failure.turn.place if failure.turn else self._last_place + 1
        fields = self._other_fields | {f"r{slot}": state for slot, state in self.states.items()}
        kept: set[int] = set()
        for entry in self.saved_entries():
            outcome = self.outcomes.get(entry.slot)
            if entry.slot in failure.slots:
                continue
            if entry.timer and not outcome:
                fields |= replace(entry, closed=True, question=None).to_fields()
                continue
            kept.add(entry.slot)
            fields |= entry.to_fields() | (outcome.to_fields(entry.slot) if outcome else {})
            if f"a{entry.slot}" in self.heard:
                fields[f"a{entry.slot}"] = "0 "
        for field, turn in self._recorded.items():
            if turn.place < failed_at and int(field[1:]) in kept:
                fields[field] = turn.to_field()
        point = self.resume_point or ResumePoint(self._slot_of_last_state(failure), state_digest)
        return fields | {
            "origin": self.origin or b"",
            "time": str(self._started_ms),
            "next": str(self.next_slot),
            "told": "0",
            "p0": orjson.dumps(self._patches),
            "z0": orjson.dumps(tuple(point)),
        }

    def _slot_of_last_state(self, failure: Failure) -> int:
        """The call that last committed the state, or -1 if a resumed handler would pass it out of order."""
        calls = [entry for entry in self.saved_entries() if not entry.lenient]
        if not calls:
            return self.next_slot
        last = max(calls, key=lambda entry: entry.slot)
        # A `wait_for` commits the state again when it takes its message.
        takes = [self._recorded.get(f"s{e.slot}") for e in calls if e.kind == "wait_for" and e is not last]
        taken_later = any(turn and turn.next_slot > last.slot for turn in takes)
        return -1 if taken_later or (last.optional and failure.slots) else last.slot

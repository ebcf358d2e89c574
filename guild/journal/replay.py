"""What earlier runs of a handler did, and the matching of this run's calls against it. No I/O, no waiting.

A call is matched by its kind, its target and a digest of what it asks, never by its position alone. The
replay is *done* once this run has made every required call, and has had every recorded turn.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

from guild.core.errors import ReplayMismatch
from guild.journal.entries import Entry, Turn
from guild.journal.error_trail import call_site, same_site

ADVICE = (
    "A handler must make the same calls on every run: take times and ids from ctx.now() and ctx.uuid(), "
    "put anything else that can vary in a ctx.step(), and put a change of its code behind ctx.patched()."
)


class Branches(Protocol):
    """This run's tasks, by name."""

    def is_running(self, name: str) -> bool: ...

    def has_ended(self, name: str) -> bool: ...


class Replay:
    def __init__(self, entries: Mapping[int, Entry], turns: Mapping[str, Turn]) -> None:
        """`turns` is by the field that holds each, such as `s3`."""
        self._entries = entries
        self._unclaimed: dict[tuple[str, str], list[Entry]] = {}
        self._required = {slot for slot, entry in entries.items() if entry.required}
        # Each of these stacks has the earliest call on top, and sheds its claimed entries lazily.
        self._in_order = sorted(self._required, reverse=True)
        self._root_calls = [slot for slot in self._in_order if entries[slot].root]
        self._root_sends: list[Entry] = []
        self._claimed: dict[int, bool] = {}
        """By slot, whether this run still wants the call's result."""
        self._reached = -1
        for _, entry in sorted(entries.items()):
            self._unclaimed.setdefault((entry.kind, entry.target), []).append(entry)
            if entry.lenient and entry.root and not entry.optional:
                self._root_sends.append(entry)
        self._root_sends.reverse()
        self.order = sorted(turns, key=turns.__getitem__, reverse=True)
        """The recorded turns that this run has yet to have. The next is on top."""
        self._turns = turns

    @property
    def done(self) -> bool:
        return not (self._required or self.order)

    @property
    def caught_up(self) -> bool:
        """Whether this run has made every call that it must."""
        return not self._required

    @property
    def went_further(self) -> bool:
        """Whether a failed run made checkpoints beyond this point, after an error."""
        return any(each.optional and not each.lenient and each.slot > self._reached for each in self._left())

    @property
    def is_behind(self) -> bool:
        """Whether an earlier run got further than this one is now."""
        return not self.done or any(send.slot not in self._claimed for send in self._root_sends)

    def expects(self, kind: str, target: str) -> bool:
        """Whether an earlier run made such a call, which this one has yet to make."""
        return (kind, target) in self._unclaimed

    def is_awaited(self, slot: int) -> bool:
        """Whether this run has made the call, needs its result, and has not cancelled it."""
        return self._claimed.get(slot, False)

    def give_up(self, slot: int) -> None:
        """This run has cancelled the call."""
        if slot in self._claimed:
            self._claimed[slot] = False

    def calls_are_made(self, field: str) -> bool:
        """Whether this run has made all the calls that the first had made before this turn."""
        return self._first(self._in_order) >= self._turns[field].next_slot

    # Matching

    def claim(self, call: Entry, branches: Branches) -> Entry | None:
        """The record of this call, or None if there is none.

        Raises `ReplayMismatch` if the handler's own task departs from its recorded calls. Whether another
        task has is known only when the replay can go no further.
        """
        if not self._unclaimed:
            return None
        found = self._same_call(call, branches) or (
            self._same_but_for_content(call, branches) if call.lenient else None
        )
        if call.root and not call.lenient and not (found and found.optional):
            due = self._first(self._root_calls)
            if due < (found.slot if found else math.inf):
                raise self.mismatch(call, self._entries[int(due)])
        if found:
            self._take(found)
        return found

    def _same_call(self, call: Entry, branches: Branches) -> Entry | None:
        """Of several that are alike, the one that this very task made comes first.

        If a task has ended without making its call, the names have shifted, and then the order decides.
        """
        first = None
        for entry in self._alike(call):
            if entry.digest != call.digest or (entry.bound and entry.bound != call.bound):
                continue
            if entry.optional and entry.site and entry.kind != "step":
                call.site = call.site or call_site()
                if not same_site(entry.site, call.site):
                    continue
            if entry.root == call.root and entry.branch in (call.branch, ""):
                return entry
            if entry.required and not call.root and branches.has_ended(entry.branch):
                return entry
            first = first or entry
        return first

    def _same_but_for_content(self, call: Entry, branches: Branches) -> Entry | None:
        """A send counts as made if the same task made one like it between the same checkpoints."""
        bound = self._first(self._root_calls) if call.root else math.inf
        rivals = [e for e in self._alike(call) if not e.optional and e.root == call.root and e.slot < bound]
        own = (entry for entry in rivals if entry.branch == call.branch)
        ownerless = (entry for entry in rivals if not branches.is_running(entry.branch))
        return next(own, None) or next(ownerless, None)

    def _take(self, entry: Entry) -> None:
        self._forget(entry)
        self._required.discard(entry.slot)
        self._reached = max(self._reached, entry.slot)
        if entry.root and not entry.lenient:
            self._skip_sends_before(entry)

    def _skip_sends_before(self, entry: Entry) -> None:
        """A send that this run has passed without making must not be mistaken for a later one."""
        while self._root_sends and self._root_sends[-1].slot < entry.slot:
            self._forget(self._root_sends.pop())
        if entry.optional:
            # Only those of the same clean-up. Another failed run's has lower slots, and may yet come again.
            for each in [each for each in self._left() if each.slot < entry.slot]:
                if each.lenient and each.root and each.failed_in == entry.failed_in:
                    self._forget(each)

    def _forget(self, entry: Entry) -> None:
        if entry.slot not in self._claimed:
            self._claimed[entry.slot] = not entry.lenient
            (alike := self._alike(entry)).remove(entry)
            if not alike:
                del self._unclaimed[entry.kind, entry.target]

    def _alike(self, call: Entry) -> list[Entry]:
        return self._unclaimed.get((call.kind, call.target), [])

    def _left(self) -> Iterator[Entry]:
        return (entry for alike in self._unclaimed.values() for entry in alike)

    def _first(self, slots: list[int]) -> float:
        while slots and slots[-1] not in self._required:
            slots.pop()
        return slots[-1] if slots else math.inf

    # Mismatches

    def missed_by(self, call: Entry) -> Entry | None:
        """A recorded call that the task of this new call should have made first."""
        missed = (self._entries[slot] for slot in reversed(self._in_order) if slot in self._required)
        return next((entry for entry in missed if entry.branch and entry.branch == call.branch), None)

    def mismatch(self, call: Entry | str, recorded: Entry | None = None) -> ReplayMismatch:
        """The error for a run that made this call, or did what the text says, in place of a recorded call."""
        if recorded is None:
            slot = int(self._first(self._in_order)) if self._required else int(self.order[-1][1:])
            recorded = self._entries[slot]
        if isinstance(call, Entry) and (call.kind, call.target) == (recorded.kind, recorded.target):
            what = f"called {call} with other content than the first time"
        else:
            what = f"{f'called {call}' if isinstance(call, Entry) else call} where it had called {recorded}"
        return ReplayMismatch(f"The handler ran again, and {what}. {ADVICE}")


NOTHING_RECORDED = Replay({}, {})
"""For a first run. With no record, nothing in it ever changes."""

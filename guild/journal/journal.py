"""The record of a handler that acts before it ends, kept under its message until that is finished.

A journal does no I/O. It is given what Redis holds, and says what is to be written. Invariants:
- An entry reaches Redis in the same commit as the effect that it stands for, together with the
  state and the sends so far. So a run that finds an entry never repeats its effect.
- An outcome is written once.

The hash's fields: `origin` (the state that the handler first saw), `time`, `next` (the first unused
slot), `told`, and per slot `e` (entry), `o` (outcome), `d` (its details), `a` (agreed) and `s` (when it was
handed back: its place in that order, and the first slot unused by then).
"""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import orjson

from guild.journal.entries import Entry, Outcome
from guild.journal.replay import Replay

Fields = dict[str, str | bytes]


class JournalOwner(Protocol):
    """What a journal needs from the run that keeps it."""

    def now_ms(self) -> int: ...

    def check_alive(self) -> None:
        """Raise `CancelledError` if the handler may not go on."""

    def start_waiting(self, entries: list[Entry]) -> None:
        """The handler can do nothing until one of these calls has an outcome."""

    def stop_waiting(self) -> None: ...

    async def wait_for_slot(self) -> None:
        """Return when a handler that has waited may run again."""


class Journal:
    def __init__(self, owner: JournalOwner, origin: bytes | None, time_ms: int, next_slot: int = 0) -> None:
        self.stored = False
        self.origin = origin
        """The state that the handler first saw."""
        self.time_ms = self._started_ms = time_ms
        """The handler's `now`."""
        self.next_slot = next_slot
        self.told = 0
        """How many fields that others wrote it has heard of."""
        self.entries: dict[int, Entry] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.details: dict[int, bytes] = {}
        self.handed_back: dict[int, int] = {}
        """The slots whose outcome some run has been given, each with the first slot unused by then."""
        self.heard: set[str] = set()
        self.replay = Replay((), {})
        self.unsaved: dict[str, Any] = {}
        self._owner = owner
        self._branches: dict[asyncio.Task[Any], None] = {}
        self._place = self._busy = 0
        self._waits: dict[int, asyncio.Event] = {}
        self._raised: list[tuple[BaseException, Entry, int]] = []
        self._check: asyncio.Handle | None = None
        self._closed = False

    def restore(self, stored: Mapping[str, bytes]) -> None:
        fields = dict(stored)
        if fields:
            self.stored, self.origin = True, fields.pop("origin")
            self.time_ms, self.next_slot, self.told = (
                int(fields.pop(name)) for name in ("time", "next", "told")
            )
        turns: list[tuple[int, ...]] = []
        for field, value in sorted(fields.items(), key=lambda item: int(item[0][1:])):
            if field[0] == "e":
                self.entries[int(field[1:])] = Entry(**orjson.loads(value))
            elif field[0] == "d":
                self.details[int(field[1:])] = value
            elif field[0] == "s":
                turns.append((*map(int, value.split()), int(field[1:])))
            else:
                self._take(field, value)
        self.handed_back = {slot: before for _, before, slot in turns}
        self._place = max(turns, default=(0,))[0]
        order = {slot: before for _, before, slot in sorted(turns) if not self.entries[slot].optional}
        self.replay = Replay(self.entries.values(), order)

    def adopt(self, branch: asyncio.Task[Any]) -> None:
        """A task of the handler's that has made a call here ends with the run."""
        if branch not in self._branches:
            self._branches[branch] = None
            branch.add_done_callback(self._branches.pop)

    def close(self) -> None:
        self._closed = True
        self.replay.close()
        if self._check:
            self._check.cancel()
        for branch in self._branches:
            branch.cancel()

    # Writing

    def add(self, entry: Entry) -> None:
        """It is saved, as it then is, by the next checkpoint."""
        self.entries[entry.slot] = self.unsaved[f"e{entry.slot}"] = entry

    def settle(self, entry: Entry, name: str, body: bytes, details: bytes = b"") -> None:
        """Give an entry an outcome that came about in this worker. The next checkpoint saves it."""
        self.outcomes[entry.slot] = outcome = Outcome(self._owner.now_ms(), name, body)
        self.unsaved[f"o{entry.slot}"] = outcome.to_bytes()
        if details:
            self.details[entry.slot] = self.unsaved[f"d{entry.slot}"] = details

    def take_unsaved(self) -> Fields:
        """The fields that a checkpoint must write."""
        unsaved, self.unsaved = self.unsaved, {}
        unsaved["next"] = str(self.next_slot)
        if not self.stored:
            self.stored = True
            unsaved |= {"origin": self.origin or b"", "time": str(self._started_ms), "told": "0"}
        return {
            field: orjson.dumps(value).decode() if isinstance(value, Entry) else value
            for field, value in unsaved.items()
        }

    def blame(self, error: BaseException, entry: Entry) -> None:
        """Remember which entry an error came from, in case it escapes the handler."""
        self._raised.append((error, entry, self.handed_back.get(entry.slot, self.next_slot)))

    def prepare_retry(self, escaped: BaseException, attempt: int) -> tuple[list[str], Fields]:
        """The fields to drop and to write, so that the next attempt makes the failed calls afresh."""
        causes = [id(cause) for cause in _causes(escaped)]
        failed = [(entry, next_slot) for error, entry, next_slot in self._raised if id(error) in causes]
        since = min((next_slot for _, next_slot in failed), default=self.next_slot)
        dropped = {entry.slot for entry, _ in failed}
        later: Fields = {}
        for slot, entry in self.entries.items():
            if slot >= since and slot not in dropped and f"e{slot}" not in self.unsaved:
                entry.optional, entry.failed_in = True, entry.failed_in or attempt
                later[f"e{slot}"] = orjson.dumps(entry).decode()
        return [f"{letter}{slot}" for slot in dropped for letter in "eoasd"], later

    # Hearing

    def hear(self, field: str, value: bytes) -> None:
        """Take note of a field that somebody else has written."""
        if field not in self.heard:
            self.told += 1
            self._take(field, value)
            if wait := self._waits.get(int(field[1:])):
                wait.set()
            self._reconsider()

    def _take(self, field: str, value: bytes) -> None:
        self.heard.add(field)
        if field[0] == "o":
            self.outcomes.setdefault(int(field[1:]), Outcome.from_bytes(value))

    # Waiting

    async def outcome(self, entry: Entry, on_agree: Callable[[], object] | None = None) -> Outcome:
        """Wait for an entry's outcome, and hand it to the handler in its turn."""
        slot = entry.slot
        try:
            while True:
                if on_agree and f"a{slot}" in self.heard:
                    called, on_agree = on_agree(), None
                    if inspect.isawaitable(called):
                        await called
                elif slot in self.outcomes:
                    break
                else:
                    await self.wait(entry, asyncio.Event())
        except BaseException:
            self.replay.pass_turn(slot)
            raise
        await self.replay.take_turn(slot)
        self._owner.check_alive()
        if slot not in self.handed_back:
            self.handed_back[slot] = self.next_slot
            self._place += 1
            self.unsaved[f"s{slot}"] = f"{self._place} {self.next_slot}"
        outcome = self.outcomes[slot]
        if not entry.lenient:
            self.time_ms = max(self.time_ms, outcome.at_ms)
        return outcome

    async def wait(self, entry: Entry, news: asyncio.Event) -> None:
        """Hold no slot until `news` is set, which anything heard of the entry does."""
        self._waits[entry.slot] = news
        self._reconsider()
        try:
            await news.wait()
            await self._owner.wait_for_slot()
        finally:
            del self._waits[entry.slot]
            self._stop_waiting()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """While one branch is in here, the handler does not count as waiting, whatever the others do."""
        self._busy += 1
        self._stop_waiting()
        try:
            yield
        finally:
            self._busy -= 1
            self._reconsider()

    def _stop_waiting(self) -> None:
        if not self._closed:
            self._owner.stop_waiting()
            self._reconsider()

    def _reconsider(self) -> None:
        """Once the handler's branches have got as far as they can, see whether all they do is wait."""
        if self._check is None and self._waits and not self._closed:
            self._check = asyncio.get_running_loop().call_soon(self._start_waiting)

    def _start_waiting(self) -> None:
        self._check = None
        if self._waits and not self._busy and not any(news.is_set() for news in self._waits.values()):
            self._owner.start_waiting([self.entries[slot] for slot in list(self._waits)[:10]])


def _causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    yield error
    behind = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for cause in (*behind, error.__cause__ or error.__context__):
        if cause is not None and depth:
            yield from _causes(cause, depth - 1)

"""The record of a handler that acts before it ends, kept under its message until that is finished.

Invariants:
- An entry reaches Redis in the same commit as the effect that it stands for, together with the
  state and the sends so far. So a run that finds an entry never repeats its effect.
- An outcome is written once. Others write it with `tell_journal`; a signal only says to read it.
- A handler that makes no checkpoint never has a journal in Redis.

The hash's fields: `origin` (the state that the handler first saw), `time`, `next` (the first unused
slot), `told`, and per slot `e` (entry), `o` (outcome), `a` (agreed) and `s` (when it was handed back:
its place in that order, and the first slot unused by then).
"""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from guild.core.ids import derive_id
from guild.handling.mailbox import Delivery
from guild.journal.replay import Entry, Replay
from guild.outbound.batch import Batch, Effect
from guild.streams.broker import as_dict
from guild.streams.effects import Value

if TYPE_CHECKING:
    from guild.handling.run import Run


class Outcome(NamedTuple):
    at_ms: int
    name: str
    body: bytes


class Journal:
    def __init__(self, run: "Run", next_slot: int = 0) -> None:
        self.id = derive_id(f"{run.instance.address}\n{run.delivery.entry_id.decode()}")
        self.key = run.tenure.keys.journal(self.id)
        self.stored = False
        self.origin = run.instance.actor.good
        self.time_ms = run.delivery.arrived_ms + run.tenure.clock.skew_ms
        """The handler's `now`."""
        self.next_slot = next_slot
        self.running_steps: set[asyncio.Future[None]] = set()
        self.branches: dict[asyncio.Task[Any], None] = {}
        """The handler's own tasks that have made a call here. They end with the run."""
        self.made_checkpoint = self.wrote_state = False
        """Whether this run has made a checkpoint of its own, and whether one held its state."""
        self.step_names: set[str] = set()
        self.replay = Replay((), {})
        self.outcomes: dict[int, Outcome] = {}
        self.handed_back: dict[int, int] = {}
        """The slots whose outcome some run has been given, each with the first slot unused by then."""
        self._run = run
        self._entries: dict[int, Entry] = {}
        self._unsaved: dict[str, Any] = {}
        self._heard: set[str] = set()
        self._told = self._place = self._busy = 0
        self._waits: dict[int, asyncio.Event] = {}
        self._raised: list[tuple[BaseException, Entry, int]] = []
        self._check: asyncio.Handle | None = None
        self.loading = self._parked = False
        self._early: list[str] = []
        run.tenure.journals[self.id] = self

    async def load(self) -> None:
        self.loading = True
        stored = as_dict(await self._run.tenure.broker.call("HGETALL", self.key))
        fields = {field.decode(): value for field, value in stored.items()}
        if fields:
            self.stored, self.origin = True, fields.pop("origin")
            self.time_ms, self.next_slot, self._told = (
                int(fields.pop(name)) for name in ("time", "next", "told")
            )
        turns: list[tuple[int, ...]] = []
        for field, value in sorted(fields.items(), key=lambda item: int(item[0][1:])):
            if field[0] == "e":
                self._entries[int(field[1:])] = Entry(**orjson.loads(value))
            elif field[0] == "s":
                turns.append((*map(int, value.split()), int(field[1:])))
            else:
                self._take(field, value)
        self.handed_back = {slot: before for _, before, slot in turns}
        self._place = max(turns, default=(0,))[0]
        order = {slot: before for _, before, slot in sorted(turns) if not self._entries[slot].optional}
        self.replay = Replay(self._entries.values(), order)
        self.loading = False
        self.look_at(*self._early)

    def close(self) -> None:
        self.replay.close()
        if self._check:
            self._check.cancel()
        for branch in self.branches:
            branch.cancel()
        self._run.tenure.journals.pop(self.id, None)

    # Writing

    def add(self, entry: Entry) -> None:
        """It is saved, as it then is, by the next checkpoint."""
        self._entries[entry.slot] = self._unsaved[f"e{entry.slot}"] = entry

    def settle(self, entry: Entry, name: str, body: bytes) -> None:
        """Give an entry an outcome that came about in this worker. The next checkpoint saves it."""
        self.outcomes[entry.slot] = outcome = Outcome(self._run.tenure.clock.now_ms(), name, body)
        self._unsaved[f"o{entry.slot}"] = write_outcome(outcome)

    def save_outcome(self, entry: Entry) -> None:
        """Commit one outcome alone, without the state and the sends of a handler that has failed."""
        field = f"o{entry.slot}"
        value = self._unsaved.pop(field)
        self._run.tenure.committer.add(self._run.change([lambda batch: batch.put(self.key, field, value)]))

    def checkpoint(
        self, state: bytes | None, effects: list[Effect], takes: Delivery | None = None
    ) -> asyncio.Future[list[str]]:
        """Queue the commit of the state, the effects and all that is unsaved."""
        run, unsaved, self._unsaved = self._run, self._unsaved, {}
        unsaved["next"] = str(self.next_slot)
        first: list[Effect] = []
        if not self.stored:
            self.stored = True
            unsaved |= {
                "origin": self.origin or b"",
                "time": str(run.delivery.arrived_ms + run.tenure.clock.skew_ms),
                "told": "0",
            }
            run.delivery.track().journal = self.id
            first.append(run.save_progress())
        fields: list[Value] = []
        for field, value in unsaved.items():
            fields += field, orjson.dumps(value).decode() if isinstance(value, Entry) else value
        first.append(lambda batch: batch.put(self.key, *fields))
        return run.tenure.committer.commit(run.change([*first, *effects], state, takes))

    def blame(self, error: BaseException, entry: Entry) -> None:
        """Remember which entry an error came from, in case it escapes the handler."""
        self._raised.append((error, entry, self.handed_back.get(entry.slot, self.next_slot)))

    def prepare_retry(self, escaped: BaseException, attempt: int) -> Effect:
        """Drop the entries whose errors escaped, so that the next attempt makes those calls afresh."""
        causes = [id(cause) for cause in _causes(escaped)]
        failed = [(entry, next_slot) for error, entry, next_slot in self._raised if id(error) in causes]
        since = min((next_slot for _, next_slot in failed), default=None)
        dropped = {entry.slot for entry, _ in failed}
        later: list[Value] = []
        for slot, entry in self._entries.items():
            if (
                since is not None
                and slot >= since
                and slot not in dropped
                and f"e{slot}" not in self._unsaved
            ):
                entry.optional, entry.failed_in = True, entry.failed_in or attempt
                later += f"e{slot}", orjson.dumps(entry).decode()

        def drop(batch: Batch) -> None:
            batch.drop(self.key, *[f"{letter}{slot}" for slot in dropped for letter in "eoas"])
            batch.put(self.key, *later)
            batch.drop(batch.keys.waiting, self.id)

        return drop

    def clean_up(self, batch: Batch) -> None:
        discard_journal(self.id, self._entries.values(), batch)

    # Hearing

    def look_at(self, *fields: str) -> None:
        """Read fields that somebody else is said to have written."""
        if self.loading:
            self._early += fields
        elif fields := tuple(field for field in fields if field not in self._heard):
            values = self._run.tenure.broker.call("HMGET", self.key, *fields)
            values.add_done_callback(partial(self._hear, fields))

    def look_at_everything(self) -> None:
        if self.loading:
            self._run.interrupt("abandoned")  # What is being read may be too old, and nothing has run yet.
        else:
            self.look_at(
                *[
                    f"{letter}{slot}"
                    for slot, entry in self._entries.items()
                    if entry.timer
                    for letter in "ao"
                ]
            )

    def _hear(self, fields: tuple[str, ...], values: asyncio.Future[Any]) -> None:
        if error := values.exception():
            return self._run.tenure.fail(error)
        for field, value in zip(fields, values.result(), strict=True):
            if value is not None and field not in self._heard:
                self._told += 1
                self._take(field, value)
                if wait := self._waits.get(int(field[1:])):
                    wait.set()
                self._reconsider()
        return None

    def _take(self, field: str, value: bytes) -> None:
        self._heard.add(field)
        if field[0] == "o":
            at_ms, name, body = value.split(b" ", 2)
            self.outcomes.setdefault(int(field[1:]), Outcome(int(at_ms), name.decode(), body))

    # Waiting

    async def outcome(self, entry: Entry, on_agree: Callable[[], object] | None = None) -> Outcome:
        """Wait for an entry's outcome, and hand it to the handler in its turn."""
        slot = entry.slot
        try:
            while True:
                if on_agree and f"a{slot}" in self._heard:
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
        self._run.check_alive()
        if slot not in self.handed_back:
            self.handed_back[slot] = self.next_slot
            self._place += 1
            self._unsaved[f"s{slot}"] = f"{self._place} {self.next_slot}"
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
            await self._run.instance.wait_for_slot()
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

    async def finish_steps(self) -> None:
        """Let the steps of a failed handler's other branches end, so that its retry need not repeat them."""
        if self.running_steps:
            await asyncio.wait(self.running_steps)

    def _stop_waiting(self) -> None:
        run = self._run
        if not run.over:
            if self._parked and run.interruption != "abandoned":
                self._parked = False
                run.tenure.committer.add(run.change([lambda batch: batch.drop(batch.keys.waiting, self.id)]))
            run.stop_waiting()
            self._reconsider()

    def _reconsider(self) -> None:
        """Once the handler's branches have got as far as they can, see whether all they do is wait."""
        if self._check is None and self._waits and not self._run.over:
            self._check = self._run.tenure.loop.call_soon(self._park)

    def _park(self) -> None:
        run, self._check = self._run, None
        woken = any(news.is_set() for news in self._waits.values())
        if not self._waits or woken or self._busy or run.interruption:
            return
        run.start_waiting()
        waits = [self._entries[slot] for slot in list(self._waits)[:10]]
        told, record = (
            self._told,
            {
                "agent": run.instance.address,
                "type": run.head["type"],
                "message": run.head["id"],
                "conversation": run.head["conv"],
                "since": self.time_ms,
                "waits": [
                    {"kind": entry.kind, "target": entry.target, "until": entry.until} for entry in waits
                ],
            },
        )

        def park(batch: Batch) -> None:
            with batch.if_equal(self.key, "told", str(told)):
                batch.put(batch.keys.waiting, self.id, orjson.dumps(record))

        self._parked = True
        run.tenure.committer.add(run.change([park]))


def discard_journal(journal_id: str, entries: Iterable[Entry], batch: Batch) -> None:
    """Remove a journal, with the questions and deadlines that it still has open."""
    for entry in entries:
        if entry.question:
            batch.close_question(entry.question)
        elif entry.timer:
            batch.remove_timer(entry.timer)
    batch.delete(batch.keys.journal(journal_id))
    batch.drop(batch.keys.waiting, journal_id)


def write_outcome(outcome: Outcome) -> bytes:
    return b"%d %s %s" % (outcome.at_ms, outcome.name.encode(), outcome.body)


def _causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    yield error
    behind = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for cause in (*behind, error.__cause__ or error.__context__):
        if cause is not None and depth:
            yield from _causes(cause, depth - 1)

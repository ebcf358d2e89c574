"""Connects a run's journal to Redis: loads it, commits it, and hears what others write to it.

A handler that makes no checkpoint has no journal, in Redis or in memory.

While a handler waits, it has a record in the guild's `waiting` hash. Operators read that, and so does the
partition's next owner, which leaves the handler asleep if the record allows it. So the record must never
outlast the wait: whoever writes to the journal removes it in the same commit.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import orjson

from guild.core.codec import plain_json
from guild.core.envelope import Reply
from guild.core.errors import DefinitionError, HandlerTimeout, ReplayMismatch, StateError, describe
from guild.core.ids import derive_id
from guild.core.messages import DATA
from guild.handling.dispatch import Unhandled
from guild.handling.failures import PoisonMessage
from guild.handling.interfaces import InstanceAccess
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox
from guild.handling.undo import UNDONE, discard_journal
from guild.journal.entries import Entry, Fields
from guild.journal.journal import Journal
from guild.outbound.batch import Batch, Effect

_WAITS_LISTED = 10
_ERROR_LENGTH = 200


class Checkpoints:
    def __init__(self, delivery: Delivery, instance: InstanceAccess, outbox: Outbox) -> None:
        self.delivery = delivery
        self.instance = instance
        self.outbox = outbox
        self.life = outbox.life
        self.services = services = outbox.services
        begun = delivery.progress and delivery.progress.journal  # A restore may have changed the entry's id.
        self.id = (
            begun
            or delivery.head.get("journal")
            or derive_id(f"{instance.address}\n{delivery.entry_id.decode()}")
        )
        started_ms = delivery.arrived_ms + services.clock.skew_ms
        assert self.life.activity
        owner = weakref.proxy(self)  # With no cycle, a handler that leaves memory is freed at once.
        self.journal = outbox.journal = Journal(
            owner, self.life.activity, instance.actor.good, started_ms, outbox.next_slot, outbox.errors
        )
        self.loading = self.resumed = False
        self.one_commit = False
        """Whether the handler takes batches, and so may make no checkpoint."""
        self.step_names: set[str] = set()
        self.steps: dict[asyncio.Task[None], Callable[[], None]] = {}
        """The tasks of the steps that are running or unwinding, each with the function that stops it."""
        self.at_limit: dict[int, tuple[str, Callable[[], None]]] = {}
        """The steps that wait for a permit, by slot, each with its limit and the function that stops it."""
        self.step_errors: dict[str, str] = {}
        """What each pause of a `Retry` follows, by its target, for operators."""
        self.threads: list[asyncio.Future[Any]] = []
        """The threads of stopped steps, which run on."""
        self.early: list[Delivery] | None = None
        """The instance's kept signals, once a `wait_for` has read them."""
        self.record: dict[str, Any] | None = None
        """What was last put in the `waiting` hash. It is empty if an earlier run may have put something."""
        self.takes: list[str] | None = None
        """While the handler waits for nothing but its calls, the types of message that they would take."""
        self.catching_up: dict[int, None] = {}
        """The waits whose time is up, but whose message may be in the inbox and not yet read."""
        self._made_checkpoint = self._wrote_state = self._has_waited = False
        self._reads = 0
        self._heard_early: list[str] = []
        services.journals[self.id] = self

    async def load(self) -> None:
        self.loading = self.resumed = self._has_waited = True
        self.record = {}
        self.journal.restore(await self.services.reads.journal(self.id))
        self.loading = False
        self.look_at(*self._heard_early)

    def close(self) -> None:
        if self.life.start_clock():
            self.instance.occupy_slot()
        self.journal.close()
        for stop in self.steps.values():
            stop()
        if self.services.journals.get(self.id) is self:  # A run that was left behind may have a successor.
            del self.services.journals[self.id]

    # What each kind of call is made of

    async def recall(
        self, kind: str, target: str, digest: str = "", *, lenient: bool = False, bound: str = ""
    ) -> tuple[Entry, bool]:
        """This call's entry, and whether the call is yet to be made. If so, `commit` adds the entry."""
        call = Entry(-1, kind, target, digest, self.outbox.is_root(), lenient, bound=bound)
        self.life.check_alive()
        journal, replay = self.journal, self.journal.replay
        if (entry := journal.claim(call)) is None:
            if not (lenient or replay.done):
                await journal.until_replayed(call)
            entry, call.slot = call, self.outbox.take_slot()
        if journal.states and not lenient:
            await self._take_on_states(entry.slot)
        if entry.closed:
            await journal.until_replayed(entry)  # The handler may cancel it, as it did the first time.
            entry.closed = False
            return entry, True
        # A retry may have overwritten the state that its failed run had committed here.
        again = entry.optional and not lenient and replay.caught_up and not journal.states
        if again and (self._wrote_state or not replay.went_further):
            self.commit(await self.snapshot(), None)
        return entry, entry is call

    async def snapshot(self) -> bytes | None:
        actor = self.instance.actor
        assert actor.agent
        return await actor.snapshot(actor.agent) if actor.blueprint.custom_state else actor.dump(actor.agent)

    def commit(
        self, state: bytes | None, entry: Entry | None, *effects: Effect, takes: Delivery | None = None
    ) -> asyncio.Future[list[str]]:
        """Queue a checkpoint: the state, the sends so far, a new entry and its effects, all or none."""
        self.life.check_alive()
        if self.one_commit:
            raise DefinitionError(
                "A batch is one commit, so its handler cannot step or wait. Call the function itself, "
                "in a way that is safe to repeat, or send to a handler that has no batch=."
            )
        journal, changes = self.journal, self.instance.changes
        sends = self.outbox.take_all() if self.outbox.effects else []
        if entry:
            journal.add(entry)
        if not (sends or self._made_checkpoint) and journal.replay.went_further:
            # The failed call is being made afresh. The stored state goes with later sends, which stand.
            state = None
        self._made_checkpoint, self.takes = True, None
        self._wrote_state |= state is not None
        first = self._unmark() if self.record is not None else []
        if state is not None and self.outbox.map_writes:
            first += self.outbox.map_writes.take()
        if not journal.stored or "journal" in self.delivery.head:
            self.delivery.track().journal = self.id
            first.append(changes.save_progress(self.delivery))
        first.append(self.write(journal.take_unsaved()))
        return changes.commit(self.delivery, [*first, *sends, *effects], state, takes)

    def save(self, *effects: Effect) -> None:
        """Queue effects that follow from the results so far, together with those results."""
        results = self.write(self.journal.take_unsaved_results())
        self.instance.changes.queue(self.delivery, [results, *effects])

    def write(self, fields: Fields) -> Effect:
        return partial(write_journal, self.id, fields)

    def timed_reply(self, entry: Entry, timeout_ms: int) -> Reply:
        """The address at which this entry gets its outcome, from an answer or from its timer."""
        entry.timer = derive_id(f"{entry.timer} again") if entry.timer else self.outbox.id_of(entry.slot)
        entry.until = self.now_ms() + timeout_ms
        return {"id": entry.timer, "journal": self.id, "slot": entry.slot, "timed": True}

    @contextmanager
    def blaming(self, entry: Entry) -> Iterator[None]:
        """If an error raised in here escapes the handler, a retry makes this call afresh."""
        try:
            yield
        except Exception as error:
            self.journal.blame(error, entry)
            raise

    async def remember(self, kind: str, target: str, look: Callable[[], Awaitable[Any]]) -> Any:
        """Read something that can change, as JSON data, and get the same from it on every later run."""
        entry, new = await self.recall(kind, target, lenient=True)
        journal = self.journal
        if new:
            with journal.turns.working():
                body = plain_json(await look())
            journal.add(entry)
            journal.settle(entry, DATA, body)
        return orjson.loads((await journal.outcome(entry)).body)

    # Resuming a dead letter

    def compare_state(self) -> None:
        """If other messages have changed the state since the last checkpoint, the handler gets it there."""
        if point := self.journal.resume_point:
            actor = self.instance.actor
            unchanged = _digest(actor.good) == point.state_digest and not actor.blueprint.maps
            if point.slot < 0 and not unchanged:
                raise DefinitionError(
                    "The handler cannot be resumed. Other messages have changed the state since, and its "
                    "clean-up or another of its tasks committed last, so a change would count twice. "
                    "Retry it from the top."
                )
            self.journal.take_on_state(point.slot, None if unchanged else actor.good)

    async def _take_on_states(self, slot: int) -> None:
        for due in sorted(each for each in self.journal.states if each <= slot):
            await self.instance.actor.replace_state(self.journal.use_state(due))
            if self.outbox.map_writes:
                self.outbox.map_writes.forget()

    def for_dead_letter(self, escaped: BaseException) -> bytes:
        """The journal as JSON, or nothing if that would be larger than a message may be."""
        if self.has_compensations:
            return UNDONE
        fields = self.journal.for_dead_letter(
            escaped, self.delivery.attempt, _digest(self.instance.actor.good)
        )
        kept = orjson.dumps(fields, default=bytes.decode)
        return kept if len(kept) <= self.services.settings.max_message_bytes else b""

    # When the run ends

    def check_complete(self) -> None:
        """For a handler that has returned."""
        if not self.journal.replay.caught_up:
            self.diverged(self.journal.replay.mismatch("returned"))
            raise asyncio.CancelledError
        if self.journal.states:
            raise DefinitionError(
                "The resumed handler did not make its failed call again, and other messages have changed the "
                "state since. Its own changes would undo theirs. Keep the call, or retry from the top."
            )

    def stopped_short(self, error: BaseException, pause: float | None) -> ReplayMismatch | None:
        """The mismatch, if this error would end the message before its handler is back where it was."""
        replay = self.journal.replay
        refused = self.journal.resume_point and isinstance(error, DefinitionError)
        if replay.caught_up or refused or isinstance(error, PoisonMessage):
            return None
        if pause is not None and not isinstance(error, Unhandled | StateError | HandlerTimeout):
            return None
        mismatch = replay.mismatch(f"failed with {describe(error).rstrip('.')},")
        mismatch.__cause__ = error
        return mismatch

    async def end_steps(self, *, will_retry: bool) -> None:
        """For a handler that has failed. A later cancel or timeout does not let compensations overtake."""
        while True:
            try:
                await (self._finish_steps() if will_retry or self.lets_steps_finish else self.stop_steps())
                return await self._outwait_threads()
            except asyncio.CancelledError:
                if self.life.interruption in (None, "abandoned") or not self.has_compensations:
                    raise
                will_retry = False

    async def _finish_steps(self) -> None:
        """Let the steps of a failed handler's other branches end, so that its retry need not repeat them."""
        for _, stop in self.at_limit.values():
            stop()
        if self.steps:
            patience = self.services.settings.handler_timeout if self.life.timed_out else None
            await asyncio.wait(self.steps, timeout=patience)

    @property
    def has_compensations(self) -> bool:
        return self.journal.has_compensations

    @property
    def lets_steps_finish(self) -> bool:
        """A step that is cut off may reach its service after the compensation that should undo it."""
        life = self.life
        return life.interruption in (None, "overruled") and not life.timed_out and self.has_compensations

    async def _outwait_threads(self) -> None:
        if self.threads and self.life.interruption != "abandoned" and self.has_compensations:
            await asyncio.wait(self.threads, timeout=self.services.settings.handler_timeout)

    async def stop_steps(self) -> None:
        self.journal.turns.close()  # Otherwise a task that is left behind could take a message meanwhile.
        for stop in self.steps.values():
            stop()
        await self._finish_steps()

    def prepare_retry(self, escaped: BaseException) -> list[Effect]:
        dropped, changed = self.journal.prepare_retry(escaped, self.delivery.attempt)
        if acted := [
            each for each in self.journal.saved_entries() if _is_clean_up(each, self.delivery.attempt)
        ]:
            self.services.log.warning(
                "A retry goes past a clean-up that has acted",
                agent=self.instance.address,
                clean_up=list(map(str, acted[:_WAITS_LISTED])),
                remedy="Use ctx.compensate(), which acts only once the handler has failed for good.",
            )
        return [
            lambda batch: batch.drop(batch.keys.journal(self.id), *dropped),
            self.write(changed),
            *self._unmark(),
        ]

    def discard(self) -> list[Effect]:
        """What removes the journal. It does not refer to the run, which is then freed before its commit."""
        effects: list[Effect] = [partial(discard_journal, self.id, [*self.journal.entries.values()])]
        if self._has_waited:
            address = self.instance.address
            effects.append(lambda batch: batch.drop(batch.keys.waiting_at, address))
        return effects

    # What others write

    def look_at(self, *fields: str) -> None:
        """Read fields that somebody else is said to have written."""
        if self.loading:
            self._heard_early += fields
        elif fields := tuple(field for field in fields if field not in self.journal.heard):
            self._reads += 1
            self.services.reads.journal_fields(self.id, fields).add_done_callback(partial(self._hear, fields))

    def look_at_everything(self) -> None:
        if self.loading:
            self.life.interrupt("abandoned")  # What is being read may be too old, and nothing has run yet.
        else:
            timed = [slot for slot, entry in self.journal.entries.items() if entry.timer]
            self.look_at(*[f"{letter}{slot}" for slot in timed for letter in "ao"], "told")

    def _hear(self, fields: tuple[str, ...], values: asyncio.Future[list[bytes | None]]) -> None:
        self._reads -= 1
        if error := values.exception():
            self.services.fail(error)
            return
        for field, value in zip(fields, values.result(), strict=True):
            if value is not None:
                self.journal.hear(field, value)
        self.journal.turns.look_again()

    # Waiting

    @property
    def can_unload(self) -> bool:
        """Whether the handler can be dropped from memory now, and would lose nothing by it."""
        idle = self.journal.turns.at_rest and not (self._reads or self.life.interruption)
        return idle and self.takes is not None

    def start_waiting(self, entries: list[Entry], *, only_for_these: bool) -> None:
        if self.life.interruption or self.life.failing:
            return
        only_for_these &= not self.steps
        record, told = self._record(entries, sleeps=only_for_these), self.journal.told
        self._has_waited = True

        def mark(batch: Batch) -> None:
            with batch.if_equal(batch.keys.journal(self.id), "told", str(told)):
                batch.put(batch.keys.waiting, self.id, orjson.dumps(record))
                batch.put(batch.keys.waiting_at, record["agent"], self.id)

        self.takes = record["takes"] if only_for_these else None
        if self.catching_up:
            self.save(*self._unmark())  # Only this worker knows to wake it, so the next must replay it.
        elif record != self.record:
            self.record = record
            self.save(mark)
        self.life.stop_clock()
        self.instance.vacate_slot(may_unload=only_for_these)

    def parked_record(self, mismatch: BaseException) -> dict[str, Any]:
        still_open = [
            e for e in self.journal.entries.values() if e.timer and e.slot not in self.journal.outcomes
        ]
        return self._record(still_open, sleeps=True) | {"takes": [], "mismatch": str(mismatch)}

    def _record(self, entries: list[Entry], *, sleeps: bool) -> dict[str, Any]:
        head = self.delivery.head
        return {
            "agent": self.instance.address,
            "type": head["type"],
            "message": head["id"],
            "conversation": head["conv"],
            "since": self.journal.time_ms,
            "waits": list(map(self._described, entries[:_WAITS_LISTED])),
            "takes": sorted({name for e in entries if e.kind == "wait_for" for name in e.target.split("|")}),
            "sleeps": sleeps,
            "epoch": self.instance.epoch,
            "told": self.journal.told,
        }

    def _described(self, entry: Entry) -> dict[str, Any]:
        if entry.slot in self.at_limit:
            limit, _ = self.at_limit[entry.slot]
            return {"kind": "limit", "target": limit, "until": None, "step": entry.target}
        described = {"kind": entry.kind, "target": entry.target, "until": entry.until}
        if entry.kind == "retry" and (error := self.step_errors.get(entry.target)):
            described["error"] = error[:_ERROR_LENGTH]
        return described

    def acquire_slot(self) -> bool:
        if not self.instance.request_slot():
            return False
        self.stop_waiting()
        return True

    def stop_waiting(self) -> None:
        self.takes = None
        if self.life.interruption != "abandoned" and (unmark := self._unmark()):
            self.instance.changes.queue(self.delivery, unmark)
        if self.life.start_clock():
            self.instance.occupy_slot()

    def _unmark(self) -> list[Effect]:
        marked, self.record = self.record is not None, None
        return [lambda batch: batch.drop(batch.keys.waiting, self.id)] if marked else []

    # What else the journal needs

    def now_ms(self) -> int:
        return self.services.clock.now_ms()

    def check_alive(self) -> None:
        self.life.check_alive()

    def diverged(self, mismatch: ReplayMismatch) -> None:
        self.life.diverge(mismatch)


def write_journal(journal_id: str, fields: Fields, batch: Batch) -> None:
    batch.put_fields(batch.keys.journal(journal_id), fields)


def _is_clean_up(entry: Entry, attempt: int) -> bool:
    """Whether this attempt did it on its error's way out."""
    return (
        entry.failed_in == attempt and bool(entry.site) and entry.kind in ("step", "ask", "send", "publish")
    )


def _digest(state: bytes | None) -> str:
    return derive_id((state or b"").decode())

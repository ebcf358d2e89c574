"""Connects a run's journal to Redis: loads it, commits it, and hears what others write to it.

A handler that makes no checkpoint has no journal, in Redis or in memory.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import orjson

from guild.core.codec import plain_json
from guild.core.envelope import Reply
from guild.core.ids import derive_id
from guild.core.messages import DATA
from guild.handling.interfaces import InstanceAccess
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox
from guild.journal.entries import Entry
from guild.journal.journal import Fields, Journal
from guild.outbound.batch import Batch, Effect


class Checkpoints:
    def __init__(self, delivery: Delivery, instance: InstanceAccess, outbox: Outbox) -> None:
        self.delivery = delivery
        self.instance = instance
        self.outbox = outbox
        self.life = outbox.life
        self.services = services = outbox.services
        self.id = derive_id(f"{instance.address}\n{delivery.entry_id.decode()}")
        started_ms = delivery.arrived_ms + services.clock.skew_ms
        self.journal = outbox.journal = Journal(self, instance.actor.good, started_ms, outbox.next_slot)
        self.loading = False
        self.step_names: set[str] = set()
        self.running_steps: set[asyncio.Future[None]] = set()
        self._made_checkpoint = self._wrote_state = self._marked_waiting = False
        self._early: list[str] = []
        services.journals[self.id] = self

    async def load(self) -> None:
        self.loading = True
        self.journal.restore(await self.services.reads.journal(self.id))
        self.loading = False
        self.look_at(*self._early)

    def close(self) -> None:
        if self.life.start_clock():
            self.instance.occupy_slot()
        self.journal.close()
        self.services.journals.pop(self.id, None)

    # What each kind of call is made of

    async def recall(
        self, kind: str, target: str, digest: str = "", *, lenient: bool = False
    ) -> tuple[Entry, bool]:
        """This call's entry, and whether it is new. A new one is not in the journal until it is added."""
        call = Entry(0, kind, target, digest, self.outbox.is_root(), lenient)
        self.life.check_alive()
        replay = self.journal.replay
        if not call.root and (branch := asyncio.current_task()):
            self.journal.adopt(branch)
        if entry := await replay.claim(call):
            # A retry may have overwritten the state that its failed run had committed here.
            again = entry.optional and not lenient and replay.caught_up
            if again and (self._wrote_state or not replay.went_further):
                self.commit(await self.snapshot(), None)
            return entry, False
        call.slot = self.outbox.take_slot()
        return call, True

    async def snapshot(self) -> bytes | None:
        actor = self.instance.actor
        assert actor.agent
        return await actor.snapshot(actor.agent)

    def commit(
        self, state: bytes | None, entry: Entry | None, *effects: Effect, takes: Delivery | None = None
    ) -> asyncio.Future[list[str]]:
        """Queue a checkpoint: the state, the sends so far, a new entry and its effects, all or none."""
        self.life.check_alive()
        journal, sends = self.journal, self.outbox.take_all()
        if entry:
            journal.add(entry)
        if not (sends or self._made_checkpoint) and journal.replay.went_further:
            # The failed call is being made afresh. The stored state goes with later sends, which stand.
            state = None
        self._made_checkpoint = True
        self._wrote_state |= state is not None
        first: list[Effect] = []
        if not journal.stored:
            self.delivery.track().journal = self.id
            first.append(self.instance.save_progress(self.delivery))
        first.append(self.write(journal.take_unsaved()))
        return self.instance.commit(self.delivery, [*first, *sends, *effects], state, takes)

    def write(self, fields: Fields) -> Effect:
        return lambda batch: batch.put(batch.keys.journal(self.id), *chain.from_iterable(fields.items()))

    def timed_reply(self, entry: Entry, timeout_ms: int) -> Reply:
        """The address at which this entry gets its outcome, from an answer or from its timer."""
        entry.timer, entry.until = self.outbox.id_of(entry.slot), self.now_ms() + timeout_ms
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
            with journal.busy():
                body = plain_json(await look())
            journal.add(entry)
            journal.settle(entry, DATA, body)
        return orjson.loads((await journal.outcome(entry)).body)

    # When the run ends

    async def finish_steps(self) -> None:
        """Let the steps of a failed handler's other branches end, so that its retry need not repeat them."""
        if self.running_steps:
            await asyncio.wait(self.running_steps)

    def prepare_retry(self, escaped: BaseException, attempt: int) -> list[Effect]:
        dropped, changed = self.journal.prepare_retry(escaped, attempt)
        return [
            lambda batch: batch.drop(batch.keys.journal(self.id), *dropped),
            self.write(changed),
            self._unmark,
        ]

    def discard(self, batch: Batch) -> None:
        discard_journal(self.id, self.journal.entries.values(), batch)

    # What others write

    def look_at(self, *fields: str) -> None:
        """Read fields that somebody else is said to have written."""
        if self.loading:
            self._early += fields
        elif fields := tuple(field for field in fields if field not in self.journal.heard):
            self.services.reads.journal_fields(self.id, fields).add_done_callback(partial(self._hear, fields))

    def look_at_everything(self) -> None:
        if self.loading:
            self.life.interrupt("abandoned")  # What is being read may be too old, and nothing has run yet.
        else:
            timed = [slot for slot, entry in self.journal.entries.items() if entry.timer]
            self.look_at(*[f"{letter}{slot}" for slot in timed for letter in "ao"])

    def _hear(self, fields: tuple[str, ...], values: asyncio.Future[list[bytes | None]]) -> None:
        if error := values.exception():
            self.services.fail(error)
            return
        for field, value in zip(fields, values.result(), strict=True):
            if value is not None:
                self.journal.hear(field, value)

    # What the journal needs

    def now_ms(self) -> int:
        return self.services.clock.now_ms()

    def check_alive(self) -> None:
        self.life.check_alive()

    async def wait_for_slot(self) -> None:
        await self.instance.wait_for_slot()

    def start_waiting(self, entries: list[Entry]) -> None:
        """Give up the concurrency slot, and tell operators what the handler waits for."""
        if self.life.interruption:
            return
        if self.life.stop_clock():
            self.instance.vacate_slot()
        head, told = self.delivery.head, self.journal.told
        record = {
            "agent": self.instance.address,
            "type": head["type"],
            "message": head["id"],
            "conversation": head["conv"],
            "since": self.journal.time_ms,
            "waits": [
                {"kind": entry.kind, "target": entry.target, "until": entry.until} for entry in entries
            ],
        }

        def mark(batch: Batch) -> None:
            with batch.if_equal(batch.keys.journal(self.id), "told", str(told)):
                batch.put(batch.keys.waiting, self.id, orjson.dumps(record))

        self._marked_waiting = True
        self.instance.queue(self.delivery, [mark])

    def stop_waiting(self) -> None:
        if self._marked_waiting and self.life.interruption != "abandoned":
            self._marked_waiting = False
            self.instance.queue(self.delivery, [self._unmark])
        if self.life.start_clock():
            self.instance.occupy_slot()

    def _unmark(self, batch: Batch) -> None:
        batch.drop(batch.keys.waiting, self.id)


def discard_journal(journal_id: str, entries: Iterable[Entry], batch: Batch) -> None:
    """Remove a journal, with the questions and deadlines that it still has open."""
    for entry in entries:
        if entry.question:
            batch.close_question(entry.question)
        elif entry.timer:
            batch.remove_timer(entry.timer)
    batch.delete(batch.keys.journal(journal_id))
    batch.drop(batch.keys.waiting, journal_id)

"""Turns what one instance's runs do into changes for the committer, and keeps count of them.

The instance goes on at once as if a change were committed. If Redis refuses it, that is taken back.
"""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

import orjson

from guild.handling import expiry
from guild.handling.actor import Actor
from guild.handling.dispatch import bookkeeping
from guild.handling.mailbox import Bundle, Delivery, Mailbox
from guild.handling.results import FORGOTTEN, Finished, Parked, Retry
from guild.outbound.batch import Effect
from guild.outbound.clock import Clock
from guild.worker.partitions.commits import Change, save_progress
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.inbox import Inbox


class ChangeOwner(Protocol):
    def all_committed(self) -> None: ...

    def rewound(self) -> None:
        """Its mailbox and its state are back where they were before some refused changes."""


class Changes:
    __slots__ = ("_actor", "_clock", "_committer", "_inbox", "_key", "_mailbox", "owner", "uncommitted")

    def __init__(
        self, key: str, mailbox: Mailbox, actor: Actor, inbox: Inbox, committer: Committer, clock: Clock
    ) -> None:
        self.owner: ChangeOwner | None = None
        self.uncommitted = 0
        self._key = key
        self._mailbox = mailbox
        self._actor = actor
        self._inbox = inbox
        self._committer = committer
        self._clock = clock

    # During a run

    def queue(self, delivery: Delivery, effects: Sequence[Effect]) -> None:
        self._add(self._change(delivery, effects))

    def commit(
        self,
        delivery: Delivery,
        effects: Sequence[Effect],
        state: bytes | None = None,
        takes: Delivery | None = None,
    ) -> asyncio.Future[list[str]]:
        change = self._change(delivery, effects, state, takes)
        change.done = asyncio.get_running_loop().create_future()
        self._add(change)
        return change.done

    async def drain(self) -> None:
        if self._committer.queue:
            change = Change(listener=self, done=asyncio.get_running_loop().create_future())
            self._add(change)
            assert change.done
            await change.done

    def save_progress(self, delivery: Delivery) -> Effect:
        return save_progress(self._inbox, delivery)

    # After a run, which began at the `monotonic()` time `started`

    def finish(self, delivery: Delivery, result: Finished, started: float, *, in_turn: bool = True) -> None:
        head = delivery.head
        if "control" in head or "move" in head:
            result.effects.append(bookkeeping(head, self._inbox.agent_id, self._key))
        if ttl := self._actor.state_ttl:
            self._keep_for(ttl, delivery, result)
        change = self._change(delivery, result.effects, result.state, delivery)
        if result.overruled:
            change.conversation = None
        if head.get("control") != "forget":  # The log must not name a user who has just been forgotten.
            change.row = self._log_row(delivery, result.outcome, result.error, started)
        if in_turn:
            self.uncommitted += self._committer.add(change)
        else:
            change.listener = None  # Nothing builds on it.
            self._committer.add(change)

    def finish_batch(self, bundle: Bundle, result: Finished, started: float) -> None:
        for delivery in bundle.members:
            self._mailbox.remove(delivery)
            delivery.finished = True
        if ttl := self._actor.state_ttl:
            self._keep_for(ttl, bundle, result)
        change = self._change(bundle, result.effects, result.state)
        change.conversation, change.batched = None, bundle.members
        change.batched_rows = [self._log_row(each, "ok", "", started) for each in bundle.members]
        self._add(change)

    def _keep_for(self, ttl: float, delivery: Delivery, result: Finished) -> None:
        if expiry.is_notice(delivery.head):
            if len(self._mailbox) > 1:  # The message behind it will set the timer again.
                result.outcome, result.state = "skipped", None
        elif result.state != FORGOTTEN:
            state = result.state or self._actor.good
            result.effects.append(expiry.renew(self._inbox.agent_id, delivery, state, ttl))

    def retry(self, delivery: Delivery, result: Retry, started: float) -> None:
        row, progress = self._log_row(delivery, "retried", result.error, started), delivery.track()
        progress.failures += not result.setback
        progress.setbacks, progress.error = progress.setbacks + 1 if result.setback else 0, result.error
        progress.crashes, progress.marked_by = 0, []
        progress.retry_at = self._clock.now_ms() + int(result.pause * 1000)
        change = self._change(delivery, [self.save_progress(delivery), *result.effects])
        change.row = row
        self._add(change)

    def park(self, delivery: Delivery, result: Parked) -> None:
        journal_id, record = str(delivery.track().journal), orjson.dumps(result.record)
        delivery.track().setbacks = 0
        listed: Effect = lambda batch: batch.put(batch.keys.waiting, journal_id, record)  # noqa: E731
        self.queue(delivery, [self.save_progress(delivery), listed])

    def _change(
        self,
        delivery: Delivery,
        effects: Sequence[Effect],
        state: bytes | None = None,
        removes: Delivery | None = None,
    ) -> Change:
        if removes:
            self._mailbox.remove(removes)
            removes.finished = True
        before = self._actor.good
        written = self._actor.keep(state) if state else state
        if state == FORGOTTEN:
            self._actor.forget()
        return Change(effects, self._inbox, delivery.head["conv"], self, removes, self._key, written, before)

    def _log_row(self, delivery: Delivery, outcome: str, error: str, started: float) -> tuple[Any, ...]:
        head, started_ms = delivery.head, started * 1000
        return (
            self._inbox.agent_id, outcome, self._key, head["type"], head["id"], head.get("parent"),
            head["conv"], int(started_ms + self._clock.offset_ms), int(monotonic() * 1000 - started_ms),
            delivery.attempt if delivery.progress else 1, error[:500], head.get("sender"),
        )  # fmt: skip

    def _add(self, change: Change) -> None:
        self.uncommitted += self._committer.add(change)

    # What the committer says

    def committed(self) -> None:
        self.uncommitted -= 1
        if not self.uncommitted and self.owner:
            self.owner.all_committed()

    def refused(self, changes: list[Change]) -> None:
        """Undo changes that will never be committed. Their messages are handled again."""
        self.uncommitted -= len(changes)
        undone = [each for change in changes for each in (change.removes, *change.batched) if each]
        for delivery in undone:
            delivery.finished = False
            self._inbox.count(delivery, -1)
            self._inbox.hold(delivery)  # The index of conversations may have begun without it.
        self._mailbox.put_back(undone)
        # Those made before the agent was started have no state to go back to.
        self._actor.go_back_to(
            next((each.state_before for each in changes if each.state_before), self._actor.good)
        )
        if self.owner:
            self.owner.rewound()

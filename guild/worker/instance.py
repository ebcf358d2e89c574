"""One instance in a worker. It gives its messages to one `Run` at a time, and acts on each run's result.

It has a task only while it works, or waits in its journal. The task takes a few messages in a row.
`scheduler.py` says where an instance can be in between.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from guild.core.outcomes import CANCELLED, Failure
from guild.handling import failures
from guild.handling.actor import Actor
from guild.handling.dispatch import bookkeeping
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery, Mailbox
from guild.handling.results import FORGOTTEN, Finished, NeedsNewerCode, Result, Retry
from guild.handling.run import Run, Watch
from guild.outbound.batch import Effect
from guild.outbound.declarations import Hosting
from guild.worker.committer import Change, Committer, save_progress
from guild.worker.inbox import Inbox
from guild.worker.poison import CrashMark, is_suspect
from guild.worker.read_ahead import ReadAhead
from guild.worker.scheduler import Scheduler

_BURST_MESSAGES, _BURST_SECONDS = 32, 0.002


@dataclass(frozen=True, slots=True)
class Collaborators:
    """What the instances of one agent share."""

    hosting: Hosting
    services: Services
    scheduler: "Scheduler[Instance]"
    read_ahead: ReadAhead
    committer: Committer
    watch: Watch | None
    suspect_alone: asyncio.Lock
    context: contextvars.Context
    """The context variables that each handler starts with."""


class Instance:
    __slots__ = (
        "_committer", "_crash_mark", "_holders", "_loaded", "_pause", "_scheduler", "_services", "_shared",
        "_slot", "active", "actor", "address", "agent_id", "arrivals", "inbox", "key", "mailbox", "run",
        "task", "uncommitted",
    )  # fmt: skip

    def __init__(self, key: str, inbox: Inbox, shared: Collaborators, loaded: dict[str, "Instance"]) -> None:
        """`loaded` has the partition's instances by key. This one takes itself out when it is evicted."""
        self.key = key
        self.agent_id = shared.hosting.spec.id
        self.address = f"{self.agent_id}/{key}"
        self.inbox = inbox
        self.mailbox = Mailbox()
        self.actor = Actor(shared.hosting, key, shared.services.settings)
        self.active = True
        """Whether something is already due to move it on, so that a new message need not."""
        self.uncommitted = 0
        self.task: asyncio.Task[None] | None = None
        self.run: Run | None = None
        self.arrivals: list[asyncio.Event] = []
        self._shared = shared
        self._services = shared.services
        self._scheduler = shared.scheduler
        self._committer = shared.committer
        self._loaded = loaded
        self._crash_mark: CrashMark | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._slot: asyncio.Future[None] | None = None
        self._holders: dict[str, Delivery] = {}
        """The request that each handler with a `busy=` policy is working on."""

    # Messages in

    def begin(self, stored_state: bytes | None) -> None:
        self.actor.saved = self.actor.good = stored_state
        self.active = False
        self.wake()

    def accept(self, delivery: Delivery, *, spill: bool) -> bool:
        """Returns whether the message was kept in memory."""
        mailbox, head = self.mailbox, delivery.head
        contest = self._contest(delivery) if self.actor.blueprint.competes and "reply" in head else None
        cancelled = head["conv"] in self._services.cancelled
        if spill and mailbox and not (contest or cancelled or delivery.progress or "control" in head):
            mailbox.append(delivery.entry_id)
            self.inbox.spilled += 1
            kept = False
        else:
            if head.get("control") == "forget":
                self.overrule_all(None)
            mailbox.append(delivery)
            self.inbox.hold(delivery)
            kept = True
        if cancelled:
            self.overrule(delivery, CANCELLED)
        elif contest:
            self._compete(delivery, *contest)
        for arrival in self.arrivals:
            arrival.set()
        if not self.active:
            self.wake()
        return kept

    def _contest(self, delivery: Delivery) -> tuple[str, str] | None:
        handler = Run(delivery, self, self._services, None).handler_if_valid()
        return (handler.name, handler.mark.busy) if handler and handler.mark.busy != "queue" else None

    def _compete(self, delivery: Delivery, handler: str, policy: str) -> None:
        holder = self._holders.get(handler)
        if holder and not (holder.finished or holder.overruled_with):
            if policy == "reject":
                busy = Failure(kind="busy", message=f"{self.address} is busy with another request.")
                return self.overrule(delivery, busy)
            self.overrule(
                holder, Failure(kind="superseded", message=f"A newer request to {self.address} won.")
            )
        self._holders[handler] = delivery
        return None

    # Ending messages from outside their handlers

    def overrule(self, delivery: Delivery, failure: Failure) -> None:
        """End a message with this failure, stopping its handler if it has one."""
        delivery.overruled_with = failure
        if delivery is not self.mailbox[0]:
            if not delivery.progress:
                cancelled = delivery.head["conv"] in self._services.cancelled
                result = failures.overruled(failure, delivery, self.address, conversation_cancelled=cancelled)
                change = self._last_change(delivery, result, monotonic())
                change.listener = None  # It is out of turn, so nothing builds on it.
                self._committer.add(change)
        elif self.run:
            self.run.life.interrupt("superseded" if failure.kind == "superseded" else "overruled")
        else:
            self.unblock()

    def overrule_all(self, conversations: set[str] | None) -> None:
        """Cancel the messages of these conversations, or every message."""
        for delivery in list(self.mailbox.loaded()):
            if conversations is None:
                if "control" not in delivery.head:
                    self.overrule(delivery, CANCELLED)
            elif delivery.head["conv"] in conversations:
                self.overrule(delivery, CANCELLED)

    # Running

    async def _work(self) -> None:
        scheduler, mailbox, inbox = self._scheduler, self.mailbox, self.inbox
        try:
            started, user = monotonic(), None
            until = started + _BURST_SECONDS
            for count in range(_BURST_MESSAGES):
                if not mailbox or inbox.paused:
                    break
                first = mailbox[0]
                if isinstance(first, bytes):
                    await inbox.refill(mailbox, has_room=min(self._shared.read_ahead.room()) > 0)
                    started = monotonic()
                    continue
                last_user, user = user, first.head.get("user")
                if count and user != last_user:
                    break  # What one user's handler put in context variables must not reach another's.
                scheduler.last_to_run = self
                mark = self._new_crash_mark(first) if first.progress or inbox.suspects else None
                run = self.run = Run(first, self, self._services, self.task)
                try:
                    result = await run.execute(self._shared.watch, mark.set if mark else None)
                finally:
                    self.run = self._crash_mark = None
                    if mark:
                        mark.let_others_run()
                if isinstance(result, Finished):
                    self.uncommitted += self._committer.add(self._last_change(first, result, started))
                else:
                    self._keep_message(result, first, started, mark)
                # A failed TaskGroup leaves the task marked as cancelling, which no next handler may see.
                if run.life.failing or (self.task and self.task.cancelling()):
                    break
                if (started := monotonic()) > until:
                    if scheduler.ready or scheduler.last_to_run is self:
                        break
                    until = started + _BURST_SECONDS  # It has let others run, and nobody wants its slot.
        except Exception as error:
            self._services.fail(error)
        except BaseException:
            inbox.paused = True  # The event loop is closing, so nothing more may start.
            raise
        finally:
            self._end_task()

    def _new_crash_mark(self, delivery: Delivery) -> CrashMark | None:
        if is_suspect(delivery, self.inbox):
            alone, most = self._shared.suspect_alone, self._services.settings.max_crashes
            self._crash_mark = CrashMark(delivery, self.inbox, self._committer, alone, most)
        return self._crash_mark

    def _keep_message(
        self, result: Result, delivery: Delivery, started: float, mark: CrashMark | None
    ) -> None:
        """Act on a result that leaves the message first in line."""
        if isinstance(result, Retry):
            row, progress = self._log_row(delivery, "retried", result.error, started), delivery.track()
            progress.failures, progress.crashes, progress.error = progress.failures + 1, 0, result.error
            progress.retry_at = self._services.clock.now_ms() + int(result.pause * 1000)
            change = self._change(delivery, [self.save_progress(delivery), *result.effects])
            change.row = row
            self._add(change)
            self.block(result.pause)
        else:
            if mark:
                mark.clear()
            if isinstance(result, NeedsNewerCode):
                self.block(None)

    def _end_task(self) -> None:
        self.task = None
        self._scheduler.working.discard(self)
        if self not in self._scheduler.blocked:
            self.active = False
            self.wake()
        self._scheduler.fill_slots()

    # Committing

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
        await self._committer.drain()

    def save_progress(self, delivery: Delivery) -> Effect:
        return save_progress(self.inbox, delivery)

    def _change(
        self,
        delivery: Delivery,
        effects: Sequence[Effect],
        state: bytes | None = None,
        removes: Delivery | None = None,
    ) -> Change:
        """The instance goes on at once as if the change were committed. `refused` takes that back."""
        if removes:
            self.mailbox.remove(removes)
            removes.finished = True
        before = self.actor.good
        written = self.actor.keep(state) if state else state
        return Change(effects, self.inbox, delivery.head["conv"], self, removes, self.key, written, before)

    def _last_change(self, delivery: Delivery, result: Finished, started: float) -> Change:
        head = delivery.head
        if "control" in head or "move" in head:
            result.effects.append(bookkeeping(head, self.agent_id))
        change = self._change(delivery, result.effects, result.state, delivery)
        if result.overruled:
            change.conversation = None
        if result.state != FORGOTTEN:  # The log must not name a user who has just been forgotten.
            change.row = self._log_row(delivery, result.outcome, result.error, started)
        return change

    def _log_row(self, delivery: Delivery, outcome: str, error: str, started: float) -> tuple[Any, ...]:
        head, started_ms = delivery.head, started * 1000
        return (
            self.agent_id, outcome, self.key, head["type"], head["id"], head.get("parent"), head["conv"],
            int(started_ms + self._services.clock.offset_ms), int(monotonic() * 1000 - started_ms),
            delivery.attempt, error[:500], head.get("sender"),
        )  # fmt: skip

    def _add(self, change: Change) -> None:
        self.uncommitted += self._committer.add(change)

    def committed(self) -> None:
        self.uncommitted -= 1
        if not self.uncommitted:
            self._rest()

    def refused(self, changes: list[Change]) -> None:
        """Undo changes that will never be committed. Their messages are handled again."""
        self.uncommitted -= len(changes)
        undone = [change.removes for change in changes if change.removes]
        for delivery in undone:
            delivery.finished = False
        if self.run:
            self.run.life.interrupt("abandoned")
        else:
            self.unblock()
        self.mailbox.put_back(undone)
        # Those made before the agent was started have no state to go back to.
        self.actor.go_back_to(
            next((each.state_before for each in changes if each.state_before), self.actor.good)
        )
        self.wake()
        self._scheduler.fill_slots()

    # What else a run asks of it

    @property
    def partition_number(self) -> int:
        return self.inbox.number

    @property
    def last_read_at(self) -> float | None:
        return self.inbox.feed.heard_at if self.inbox.feed else None

    def was_inherited(self, delivery: Delivery) -> bool:
        return delivery.arrived_ms <= self.inbox.taken_at_ms

    async def search(self, wanted: Callable[[Delivery], bool], after: bytes) -> tuple[Delivery | None, bytes]:
        return await self.inbox.search(self.mailbox, wanted, after)

    async def catch_up(self, until_ms: int) -> None:
        await self.inbox.catch_up(until_ms)

    # Scheduling

    def wake(self) -> None:
        if self.active:
            return
        if self.mailbox:
            self.active = True
            self._scheduler.idle.pop(self, None)
            self._scheduler.ready.append(self)
        else:
            self._rest()

    def _rest(self) -> None:
        """Become a candidate for eviction. Its state may be loaded again only once all of it is committed."""
        if not (self.active or self.mailbox or self.uncommitted or self.inbox.paused):
            self._scheduler.add_idle(self)

    def take_turn(self) -> None:
        if self._slot is not None:
            self._slot.set_result(None)
            self._slot = None
            self.occupy_slot()
        elif self.task is None and self.inbox.paused:
            self.active = False
        elif self.task is None:
            self._scheduler.working.add(self)
            self.task = self._start(self._work())

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The caller is often another instance's task, whose context variables must not be inherited."""
        return self._scheduler.loop.create_task(work, context=self._shared.context.copy())

    def check_deadline(self, now: float) -> None:
        if self.run and self.run.life.deadline < now:
            self.run.life.interrupt("timeout")

    def block(self, seconds: float | None) -> None:
        """Leave the first message where it is for this long, or until `unblock`."""
        self._scheduler.blocked.add(self)
        if seconds is not None:
            self._pause = self._scheduler.loop.call_later(seconds, self.unblock)

    @property
    def retrying(self) -> bool:
        return self._pause is not None

    def reconsider(self) -> None:
        """The directory has changed or the clock has jumped, so what blocks it may be over, or shorter."""
        if self.task is None and self.retrying and isinstance(first := self.mailbox[0], Delivery):
            self._cancel_pause()
            self.block(max(first.track().retry_at - self._services.clock.now_ms(), 0) / 1000)
        else:
            self.unblock()

    def unblock(self) -> None:
        if self.task is None and self in self._scheduler.blocked:
            self._cancel_pause()
            self._scheduler.blocked.remove(self)
            self._scheduler.ready.append(self)
            self._scheduler.fill_slots()

    def vacate_slot(self) -> None:
        """For a handler that starts to wait. Its message stops counting against the read-ahead too."""
        assert self.run
        if self._crash_mark:
            self._crash_mark.clear()
        self._scheduler.working.remove(self)
        self._scheduler.blocked.add(self)
        self.inbox.let_go(self.run.delivery)
        self._scheduler.fill_slots()

    def occupy_slot(self) -> None:
        """Take a slot whether or not one is free."""
        if self.run and self in self._scheduler.blocked:
            self._scheduler.blocked.remove(self)
            self._scheduler.working.add(self)
            self.inbox.hold(self.run.delivery)
        if self._slot is not None:
            self._slot.set_result(None)
            self._slot = None
            self._scheduler.ready.remove(self)

    async def wait_for_slot(self) -> None:
        if self in self._scheduler.blocked:
            slot = self._slot
            if slot is None:
                slot = self._slot = self._scheduler.loop.create_future()
                self._scheduler.ready.append(self)
                self._scheduler.fill_slots()
            await asyncio.shield(slot)

    # Leaving

    def evict(self) -> None:
        if self.key in self._shared.hosting.ready_made:
            return
        if self.actor.needs_closing:
            # It keeps its place while it closes, so a new message waits and gets a new `on_start` after.
            self.active = True
            self.task = self._start(self._close_and_leave())
        else:
            del self._loaded[self.key]

    async def _close_and_leave(self) -> None:
        try:
            await self.actor.close(self._services.log)
        finally:
            if self.mailbox:
                self._end_task()
            else:
                self._loaded.pop(self.key, None)

    def stop(self) -> None:
        """Its partition is gone: stop its handler, and let nothing move it again."""
        self._cancel_pause()
        self._scheduler.idle.pop(self, None)
        if self.run:
            self.run.life.interrupt("abandoned")
        elif self.task is None:
            self._scheduler.blocked.discard(self)

    def _cancel_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None

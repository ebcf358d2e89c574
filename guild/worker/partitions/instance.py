"""One instance in a worker. It gives its messages to one `Run` at a time, and acts on each run's result.

It has a task only while it works, or while its handler waits in memory. `scheduler.py` says where an
instance can be in between, and `sleepers.py` what is left of a waiting handler that has left memory.
"""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from guild.core.context import Context
from guild.core.outcomes import CANCELLED, Failure
from guild.handling import failures
from guild.handling.actor import Actor
from guild.handling.interfaces import Services
from guild.handling.mailbox import Bundle, Delivery, Mailbox
from guild.handling.results import Finished, NeedsNewerCode, Parked, Result, Retry
from guild.handling.run import Run, Watch
from guild.handling.undo import is_undoing
from guild.journal import activity
from guild.outbound.declarations import Hosting
from guild.worker.partitions.batching import Batcher
from guild.worker.partitions.changes import Changes
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.contests import Contests
from guild.worker.partitions.inbox import Inbox
from guild.worker.partitions.poison import CrashMark, PoisonDetector
from guild.worker.partitions.read_ahead import ReadAhead
from guild.worker.partitions.scheduler import LoadedWaiters, Scheduler
from guild.worker.partitions.search import MailboxSearch

_BURST_MESSAGES, _BURST_SECONDS = 32, 0.002
_CHILD_BURST_SECONDS = 0.1  # A child's handler holds only its slot, and not the loop, while others queue.
_MOST_HEIRS = 3


@dataclass(frozen=True, slots=True)
class Collaborators:
    """What the instances of one agent share."""

    hosting: Hosting
    services: Services
    scheduler: "Scheduler[Instance]"
    read_ahead: ReadAhead
    committer: Committer
    poison: PoisonDetector
    waiters: LoadedWaiters
    watch: Watch | None
    on_parked: Callable[[Run, BaseException], None] | None
    context: contextvars.Context
    """The context variables that each handler starts with."""
    serves_everybody: bool
    """Whether the agent's scope is `shared`."""
    keeps_nothing: bool
    """Whether its handlers are known to keep nothing by task."""


class Instance:
    __slots__ = (
        "_batcher", "_contests", "_crash_mark", "_loaded", "_pause", "_scheduler", "_search", "_services",
        "_shared", "active", "actor", "address", "agent_id", "changes", "inbox", "key", "mailbox", "run",
        "takes", "task",
    )  # fmt: skip

    def __init__(self, key: str, inbox: Inbox, shared: Collaborators, loaded: dict[str, "Instance"]) -> None:
        """`loaded` has the partition's instances by key. This one takes itself out when it is evicted."""
        services = shared.services
        self.key = key
        self.agent_id = inbox.agent_id
        self.address = f"{inbox.agent_id}/{key}"
        self.inbox = inbox
        self.mailbox = Mailbox()
        self.actor = Actor(shared.hosting, key, services.settings)
        self.changes = Changes(key, self.mailbox, self.actor, inbox, shared.committer, services.clock)
        self.changes.owner = self
        self.active = True
        """Whether something is already due to move it on, so that a new message need not."""
        self.takes: Sequence[str] = ()
        """The types of message that its sleeping handler waits for."""
        self.task: asyncio.Task[None] | None = None
        self.run: Run | None = None
        self._shared = shared
        self._services = services
        self._scheduler = shared.scheduler
        self._loaded = loaded
        self._crash_mark: CrashMark | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._search: MailboxSearch | None = None
        self._contests: Contests | None = None
        self._batcher = Batcher() if self.actor.blueprint.largest_batch else None

    # Messages in

    def begin(self, stored_state: bytes | None) -> None:
        self.actor.saved = self.actor.good = stored_state
        self.active = False
        self.wake()

    def accept(self, delivery: Delivery, *, spill: bool) -> bool:
        """Returns whether the message was kept in memory."""
        mailbox, head = self.mailbox, delivery.head
        handler = None
        if self.actor.blueprint.competes and "reply" in head:
            handler = Run(delivery, self, self._services, None).handler_if_valid()
            handler = handler if handler and handler.mark.busy != "queue" else None
        cancelled = head["conv"] in self._services.cancelled
        if self._search:
            self._search.arrived(head["type"])
        if self.takes and mailbox and head["type"] in self.takes:
            self.rouse()
        if spill and mailbox and not (handler or cancelled or delivery.progress or "control" in head):
            mailbox.append(delivery.entry_id)
            self.inbox.spilled += 1
            return False
        if "control" in head and head["control"] == "forget":
            for earlier in list(mailbox.loaded()):
                if "control" not in earlier.head and not is_undoing(earlier.head):
                    self.overrule(earlier, CANCELLED)
        mailbox.append(delivery)
        self.inbox.hold(delivery)
        if cancelled:
            self.overrule(delivery, CANCELLED)
        elif handler:
            self._contests = self._contests or Contests()
            if loser := self._contests.loser(delivery, handler, self.address):
                self.overrule(*loser)
        if not self.active:
            self.wake()
        return True

    def overrule(self, delivery: Delivery, failure: Failure) -> None:
        """End a message with this failure, stopping its handler if it has one."""
        delivery.overruled_with = failure
        if delivery is self.mailbox[0]:
            if self.run:
                self.run.life.interrupt("superseded" if failure.kind == "superseded" else "overruled")
            self.rouse()
        elif not delivery.progress:
            cancelled = delivery.head["conv"] in self._services.cancelled
            result = failures.overruled(failure, delivery, self.address, conversation_cancelled=cancelled)
            self.changes.finish(delivery, result, monotonic(), in_turn=False)

    # Running

    async def _work(self, handlers: activity.Activity) -> None:
        """Handle a few messages of a few instances, since a task for each would cost more than most handlers.

        The task ends as soon as a handler has left anything in it that the next one could notice.
        """
        activity.current.set(handlers)
        instance, clean_context, heirs = self, contextvars.copy_context(), 0
        try:
            while await instance._handle_some(handlers, clean_context) and heirs < _MOST_HEIRS:
                if (heir := instance._pass_task_on()) is None:
                    break
                instance, heirs = heir, heirs + 1
        except asyncio.CancelledError as error:
            instance._services.is_worker_failure(error)
        except BaseException as error:
            instance._services.fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            handlers.unwatch()
            activity.current.set(None)  # The task and its activity are then freed without a collection.
            instance._end_task()

    async def _handle_some(self, handlers: activity.Activity, clean_context: contextvars.Context) -> bool:
        """Returns whether the task is fit to serve another instance."""
        scheduler, mailbox, started = self._scheduler, self.mailbox, monotonic()
        burst = _CHILD_BURST_SECONDS if self._shared.hosting.spec.command else _BURST_SECONDS
        until, user = started + burst, None
        for count in range(_BURST_MESSAGES):
            if self.inbox.paused:
                return False  # A handover may be waiting for this task to end.
            if not mailbox:
                break
            if isinstance(first := mailbox[0], bytes):
                await self.inbox.refill(mailbox, has_room=min(self._shared.read_ahead.room()) > 0)
                started = monotonic()
                continue
            last_user, user = user, first.head.get("user")
            if count and user != last_user:
                return False  # Libraries keep sessions by task, and one user's must not serve another.
            scheduler.last_to_run = self.key
            if first.progress or self.inbox.suspects:
                if first.progress and self._stays_blocked(first):
                    return False
                self._crash_mark = self._shared.poison.mark_for(first, self.inbox)
            if self._batcher and not self._crash_mark:
                first = (
                    self._batcher.gather(mailbox, self.actor.blueprint, self._services, self._context_of)
                    or first
                )
            run = self.run = Run(first, self, self._services, handlers)
            references = sys.getrefcount(handlers.root)
            result = await run.execute(self._shared.watch, self._crash_mark.set if self._crash_mark else None)
            self.run = None
            if type(first) is Bundle:
                self._end_batch(first, result, started)
            elif isinstance(result, Finished) and not self._crash_mark:
                self.changes.finish(first, result, started)
            else:
                self._act_on(result, run, started)
            if (
                run.life.failing
                or (handlers.used and not handlers.start_afresh())
                or sys.getrefcount(handlers.root) > references  # Whoever holds on to the task may cancel it.
                or handlers.root.cancelling()
                or not _is_unchanged(clean_context)
            ):
                return False
            if mailbox and (started := monotonic()) > until:
                if scheduler.ready or scheduler.last_to_run == self.key:
                    return False
                until = started + burst  # It has let others run, and nobody wants its slot.
        return self._may_share_a_task(user)

    def _may_share_a_task(self, user: str | None) -> bool:
        """Nobody's own instance may, except the built-in proxy, which uses no library."""
        shared = self._shared
        return shared.keeps_nothing or (user is None and shared.serves_everybody)

    def _pass_task_on(self) -> "Instance | None":
        """Give its task and its slot to the instance that is next in line, if that one may have them."""
        heir = self._scheduler.next_in_line()
        if heir is None or heir.task or heir.inbox.paused or not heir.mailbox:
            return None
        if isinstance(first := heir.mailbox[0], bytes) or not heir._may_share_a_task(first.head.get("user")):
            return None
        self._scheduler.let_in(heir)
        heir.task = self.task
        self._end_task()
        return heir

    def _stays_blocked(self, first: Delivery) -> bool:
        """Whether a message that has run before must not run yet. If so, the instance is blocked."""
        pause_ms = first.track().retry_at - self._services.clock.now_ms()
        if self.is_asleep or (pause_ms > 0 and not first.overruled_with):
            self._block(None if self.is_asleep else pause_ms / 1000)
        return self in self._scheduler.blocked

    def _context_of(self, delivery: Delivery) -> Context:
        return Run(delivery, self, self._services, None).context()

    def _end_batch(self, bundle: Bundle, result: Result, started: float) -> None:
        """If one of its messages was cancelled meanwhile, the others run again without it."""
        assert self._batcher
        if any(each.overruled_with for each in bundle.members):
            self.actor.clean = False
        elif isinstance(result, Finished) and result.outcome == "ok":
            self._batcher.note(bundle, succeeded=True)
            self.changes.finish_batch(bundle, result, started)
        else:
            self._batcher.note(bundle, succeeded=False)

    def _act_on(self, result: Result, run: Run, started: float) -> None:
        delivery, mark, self._crash_mark = run.delivery, self._crash_mark, None
        if mark:
            mark.let_others_run() if isinstance(result, Finished | Retry) else mark.clear()
        match result:
            case Finished():
                self.changes.finish(delivery, result, started)
            case Retry():
                self.changes.retry(delivery, result, started)
                self._block(result.pause)
            case Parked():
                self.changes.park(delivery, result)
                self._fall_asleep(delivery, ())
                self._block(None)
                log, name = self._services.log, delivery.head["type"]
                log.error("Parked a message", agent=self.address, type=name, exc_info=result.error)
                if self._shared.on_parked:
                    self._shared.on_parked(run, result.error)
            case NeedsNewerCode():
                self._block(None)
            case _ if self.is_asleep:
                self._block(None)

    def _end_task(self) -> None:
        self.task = self.run = None
        self._scheduler.working.discard(self)
        if self in self._scheduler.blocked:
            self.all_committed()
        else:
            self.active = False
            self.wake()
        self._scheduler.fill_slots()

    def all_committed(self) -> None:
        """Become a candidate for eviction. Its state may be loaded again only once all of it is committed."""
        if self.changes.uncommitted or self.inbox.paused:
            return
        if not (self.active or self.mailbox):
            self._search = None
            self._scheduler.add_idle(self)
        elif (
            self.task is None
            and len(self.mailbox) == 1
            and self.is_asleep
            and self in self._scheduler.blocked
        ):
            self.evict()

    def rewound(self) -> None:
        self._search = None
        if self.run:
            self.run.life.interrupt("abandoned")
        self.rouse()
        self.wake()
        self._scheduler.fill_slots()

    # What a run asks of it

    @property
    def search(self) -> MailboxSearch:
        self._search = self._search or MailboxSearch(self.key, self.mailbox, self.inbox)
        return self._search

    @property
    def partition_number(self) -> int:
        return self.inbox.number

    @property
    def epoch(self) -> int:
        return self.inbox.epoch

    @property
    def last_read_at(self) -> float | None:
        return self.inbox.feed.heard_at if self.inbox.feed else None

    def was_inherited(self, delivery: Delivery) -> bool:
        checkpoints = self.run.checkpoints if self.run else None
        return delivery.arrived_ms <= self.inbox.taken_at_ms or bool(checkpoints and checkpoints.resumed)

    def vacate_slot(self, *, may_unload: bool) -> None:
        """While a handler waits, its message does not count against the read-ahead either."""
        assert self.run
        if self._crash_mark:
            self._crash_mark.clear()
        if self._scheduler.vacate(self):
            self.inbox.count(self.run.delivery, -1)
        if may_unload:
            self._shared.waiters.add(self)
        self._scheduler.fill_slots()

    def request_slot(self) -> bool:
        return self._scheduler.request(self)

    def occupy_slot(self) -> None:
        self._shared.waiters.discard(self)
        if self._scheduler.occupy(self) and self.run:
            self.inbox.count(self.run.delivery, 1)

    # Scheduling

    def wake(self) -> None:
        if self.active:
            return
        if self.mailbox:
            self.active = True
            self._scheduler.idle.pop(self, None)
            self._scheduler.ready[self] = None
        else:
            self.all_committed()

    def take_turn(self) -> None:
        if self.run and self.run.checkpoints:
            self.run.checkpoints.stop_waiting()
            self.run.checkpoints.journal.turns.look_again()
        elif self.task is None and self.inbox.paused:
            self.active = False
        elif self.task is None:
            self._scheduler.working.add(self)
            handlers = activity.Activity(self._scheduler.loop)
            self.task = handlers.root = self._start(self._work(handlers))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The caller is often another instance's task, whose context variables must not be inherited."""
        return self._scheduler.loop.create_task(work, context=self._shared.context.copy())

    def check_deadline(self, now: float) -> None:
        if self.run and self.run.life.deadline < now:
            self.run.life.interrupt("timeout")

    def _block(self, seconds: float | None) -> None:
        """Leave the first message where it is for this long, or until `rouse`."""
        self._scheduler.blocked.add(self)
        if seconds is not None:
            self._pause = self._scheduler.loop.call_later(
                seconds, self.rouse, context=self._shared.context.copy()
            )

    @property
    def stranded(self) -> bool:
        return self._services.reads.shards > 1 and self._services.reads.seems_down

    @property
    def retrying(self) -> bool:
        return self._pause is not None

    def reconsider(self) -> None:
        """The directory has changed or the clock has jumped, so what blocks it may be over, or shorter."""
        if not self.is_asleep:
            self.rouse()

    def rouse(self) -> None:
        """Let the first message run again, if it was blocked or its handler was asleep."""
        self.inbox.sleepers.discard(self.key)
        self.takes = ()
        if self.task is None and self in self._scheduler.blocked:
            self._cancel_pause()
            self._scheduler.blocked.remove(self)
            self._scheduler.ready[self] = None
            self._scheduler.fill_slots()

    # Leaving memory

    @property
    def is_asleep(self) -> bool:
        return self.key in self.inbox.sleepers.records

    def unload(self) -> None:
        """Drop the waiting handler. A replay brings it back when it has something to do."""
        if (run := self.run) and run.checkpoints and run.checkpoints.can_unload:
            self._fall_asleep(run.delivery, run.checkpoints.takes or ())
            self._services.journals.pop(run.checkpoints.id, None)
            run.life.interrupt("abandoned")

    def _fall_asleep(self, delivery: Delivery, takes: Sequence[str]) -> None:
        journal_id = str(delivery.track().journal)
        self.inbox.sleepers.add(self.key, delivery.entry_id, journal_id, delivery.head["conv"])
        self.takes = takes

    def evict(self) -> None:
        if self.key in self._shared.hosting.ready_made:
            return
        self._scheduler.blocked.discard(self)
        if self.actor.needs_closing:
            # It keeps its place while it closes, so a new message waits and gets a new `on_start` after.
            self.active = True
            self.task = self._start(self._close_and_leave())
        else:
            self._leave()

    async def _close_and_leave(self) -> None:
        try:
            await self.actor.close(self._services.log)
        finally:
            self._end_task() if len(self.mailbox) > self.is_asleep else self._leave()

    def _leave(self) -> None:
        for delivery in self.mailbox.loaded():
            self.inbox.let_go(delivery)
        self._loaded.pop(self.key, None)
        self.changes.owner = None  # With no cycle left, it is freed at once.

    def stop(self) -> None:
        """Its partition is gone: stop its handler, and let nothing move it again."""
        self._cancel_pause()
        self._scheduler.idle.pop(self, None)
        if self.run:
            self.run.life.interrupt("abandoned")
        elif self.task is None:
            self._scheduler.blocked.discard(self)
        self.inbox.sleepers.discard(self.key)

    def _cancel_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None


def _is_unchanged(before: contextvars.Context) -> bool:
    """Whether no context variable has been set since. It costs next to nothing if none has."""
    try:
        return contextvars.copy_context() == before
    except Exception:  # A value's own `__eq__` may raise anything.
        return False

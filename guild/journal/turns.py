"""The rule of replay: a handler gets one result at a time, and only when none of its own tasks can run.

The rule holds on the first run too. Between two results the handler then does only what plain asyncio
makes it do, which is the same every time. So the order of the results is all that a replay needs to know.

Every task that is in a journalled call waits here for its *turn*, and `_look` gives the turns. It runs
behind all callbacks that the loop had queued. If none of the handler's was scheduled meanwhile, then none
is left, and the handler is *settled*. No count of loop turns and no clock decides that.

There is one exception. anyio cancels a task again in every loop turn, until that task has left its scope.
Such a handler would never settle, so it counts as settled once only cancels have woken its tasks for a while.
"""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple, Protocol

from guild.core.errors import ReplayMismatch
from guild.journal.activity import Activity
from guild.journal.entries import Entry
from guild.journal.replay import Replay

_LOOKS_UNDER_A_STANDING_CANCEL = 64

_Cancelled = tuple[str, asyncio.Future[bool], asyncio.Future[Any] | None]


class Runner(Protocol):
    """What the turns need from whoever runs the handler."""

    def acquire_slot(self) -> bool:
        """Whether the handler may run now. If not, `Turns.look_again` must be called once it may."""

    def start_waiting(self, entries: list[Entry], *, only_for_these: bool) -> None:
        """The handler waits for these calls. It may also wait for something that Guild does not know of."""

    def stop_waiting(self) -> None:
        """The handler is working again, whether or not a slot is free."""

    def diverged(self, mismatch: ReplayMismatch) -> None:
        """The replay can go no further."""


class _Wait(NamedTuple):
    entry: Entry
    task: asyncio.Task[Any] | None
    future: asyncio.Future[bool]


class _CancelsTurn(asyncio.Future[bool]):
    """A task that awaits it is not woken by a further cancel, so only the turn decides when it goes on."""

    def cancel(self, msg: Any = None) -> bool:
        return not self.done()


class Turns:
    def __init__(self, runner: Runner, activity: Activity, replay: Replay) -> None:
        self.replay = replay
        self._runner = runner
        self._activity = activity
        self._loop = activity.loop
        self._waits: dict[str, _Wait] = {}
        """The tasks that wait for a result, by the field that will record their turn."""
        self._offers: dict[str, Any] = {}
        """The results that are there, each with its rank."""
        self._ranked: list[tuple[Any, str]] = []
        self._any_time: set[str] = set()
        self._held: list[_Wait] = []
        self._nudged: list[str] = []
        self._cancelled: list[_Cancelled] = []
        """The cancelled calls, each with the name of its task, and the step that must unwind first."""
        self._working = 0
        self.given = ""
        """The field whose turn it is."""
        self._looking: asyncio.Handle | None = None
        self._outside = contextvars.Context()
        self._closed = self._interrupted = self._paused = False
        activity.on_stir, activity.on_interrupt = self.look_again, self._interrupt

    def close(self) -> None:
        self._closed = True
        self._activity.on_stir = self._activity.on_interrupt = None
        if self._looking:
            self._looking.cancel()
        if self._cancelled:
            self._end_cancelled()

    @property
    def at_rest(self) -> bool:
        """Whether nothing has happened that `_look` has yet to act on."""
        return not (self._looking or self._nudged or self._offers.keys() & self._waits.keys())

    # What a call does

    async def wait(self, entry: Entry, *fields: str) -> bool:
        """Wait for the turn of one of these fields. Returns False if it was only nudged."""
        wait = self._new_wait(entry)
        for field in fields:
            self._waits[field] = wait
            if field in self._offers:
                heappush(self._ranked, (self._offers[field], field))
        try:
            return await wait.future
        finally:
            for field in fields:
                del self._waits[field]
            if wait.future.cancelled():
                self._schedule_look()  # Whoever cancelled it, the handler runs again, and must be watched.

    async def hold(self, entry: Entry) -> None:
        """Wait until the replay is done. Before that, the handler may yet cancel the call."""
        self._held.append(wait := self._new_wait(entry))
        await wait.future

    def after_cancel(self, unwinding: asyncio.Future[Any] | None) -> asyncio.Future[bool]:
        """The turn in which a cancelled call ends.

        Calls that were cancelled together end together, as in plain asyncio, but in the order of their tasks'
        names: a `TaskGroup` cancels in the order of a set, which differs from run to run. Steps are first
        left to unwind, which takes no time in a replay.
        """
        task, future = asyncio.current_task(self._loop), _CancelsTurn(loop=self._loop)
        assert task
        self._cancelled.append((self._activity.name_of(task), future, unwinding))
        self._schedule_look()
        return future

    def offer(self, field: str, rank: Any, *, any_time: bool = False) -> None:
        """A result is there. Of those that have no recorded turn, the lowest rank goes first."""
        self._offers[field] = rank
        if any_time:
            self._any_time.add(field)
        if field in self._waits:
            heappush(self._ranked, (rank, field))
            self.look_again()

    def withdraw(self, field: str) -> None:
        self._offers.pop(field, None)
        self._any_time.discard(field)

    def nudge(self, field: str) -> None:
        """Let the call look for its result again. The handler's code does not run for this."""
        if field in self._waits:
            self._nudged.append(field)
            self.look_again()

    def fail(self, field: str, error: BaseException) -> None:
        """Raise an error in the call, out of turn. It is for errors that end the run."""
        if (wait := self._waits.get(field)) and not wait.future.done():
            wait.future.set_exception(error)

    def start_work(self) -> None:
        """Until `end_work`, the handler does not count as waiting, whatever its other tasks do."""
        self._working += 1
        if not self._closed:
            self._runner.stop_waiting()

    def end_work(self) -> None:
        self._working -= 1
        self.look_again()

    @contextmanager
    def working(self) -> Iterator[None]:
        self.start_work()
        try:
            yield
        finally:
            self.end_work()

    def pause(self) -> None:
        """Until `resume`, no turn is given. It is for a handler whose code runs in another process."""
        if not self._paused:
            self._paused = True
            self.start_work()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self.end_work()

    def _new_wait(self, entry: Entry) -> _Wait:
        self._schedule_look()
        return _Wait(entry, asyncio.current_task(self._loop), self._loop.create_future())

    # Giving turns

    def look_again(self) -> None:
        if self._waits or self._held or self._cancelled or self._interrupted:
            self._schedule_look()

    def _schedule_look(self) -> None:
        if self._looking is None and not self._closed:
            self._activity.watch()
            self._activity.stirred = False
            self._looking = self._loop.call_soon(self._look, context=self._outside)

    def _look(self) -> None:
        self._looking = None
        if self._activity.stirred and not self._cannot_settle():
            self.look_again()
            return
        self._activity.looks_without_work = 0
        if self._interrupted:
            self._unblock()
        elif self._paused:
            return
        elif give := self._next_turn():
            if self._runner.acquire_slot():
                give()
        elif self._working or self._cancelled:
            return
        elif not self.replay.done:
            self._check_for_deadlock()
        elif self._waits:
            self._start_waiting()

    def _cannot_settle(self) -> bool:
        activity = self._activity
        activity.looks_without_work += 1
        is_due = activity.looks_without_work % _LOOKS_UNDER_A_STANDING_CANCEL == 0
        return is_due and activity.has_a_standing_cancel()

    def _next_turn(self) -> Callable[[], None] | None:
        if self._cancelled:
            unwinding = any(step and not step.done() for _, _, step in self._cancelled)
            if unwinding:
                return None
            return self._end_first_siblings if self._activity.stirred else self._end_cancelled
        if field := self._next_recorded() or next(filter(self._is_due, sorted(self._any_time)), None):
            return partial(self._give, field)
        if not self.replay.done:
            return None
        if self._held or self._nudged:
            return self._release
        while self._ranked:
            rank, field = self._ranked[0]
            if field in self._waits and self._offers.get(field) == rank:
                return partial(self._give, field)
            heappop(self._ranked)
        return None

    def _next_recorded(self) -> str | None:
        replay = self.replay
        while replay.order:
            field = replay.order[-1]
            if not replay.calls_are_made(field):
                return None
            if self._is_due(field):
                return field
            unheeded_agreement = field[0] == "g" and f"s{field[1:]}" in self._waits
            if replay.is_awaited(int(field[1:])) and not unheeded_agreement:
                return None
            self._any_time.add(replay.order.pop())  # If the call comes after all, it need not wait.
        return None

    def _is_due(self, field: str) -> bool:
        return field in self._waits and field in self._offers

    def _give(self, field: str) -> None:
        self.given = field
        if self.replay.order and self.replay.order[-1] == field:
            self.replay.order.pop()
        self._wake(self._waits[field].future, True)

    def _release(self) -> None:
        held, nudged, self._held, self._nudged = self._held, self._nudged, [], []
        for wait in (*held, *(self._waits[field] for field in nudged if field in self._waits)):
            self._wake(wait.future, False)
        self.look_again()  # The nudged calls may all have been cancelled since.

    def _end_cancelled(self) -> None:
        cancelled, self._cancelled = self._cancelled, []
        self._wake_by_name(cancelled)

    def _end_first_siblings(self) -> None:
        """Tasks under a standing cancel wake in the order of a set, so only one gets its children back."""
        parents = [name.rpartition(".")[0] for name, _, _ in self._cancelled]
        first, calls = min(parents), list(zip(parents, self._cancelled, strict=True))
        self._cancelled = [call for parent, call in calls if parent != first]
        self._wake_by_name([call for parent, call in calls if parent == first])

    def _wake_by_name(self, calls: list[_Cancelled]) -> None:
        for _, future, _ in sorted(calls, key=lambda call: call[0]):
            self._wake(future, False)

    def _wake(self, future: asyncio.Future[bool], has_turn: bool) -> None:
        if not future.done():
            future.set_result(has_turn)
        self.look_again()

    def _interrupt(self) -> None:
        self._interrupted = True
        self._end_cancelled()
        self._schedule_look()

    def _unblock(self) -> None:
        """One cancel may not end a handler. A failing `TaskGroup` swallows it, and a `finally` may start
        tasks whose calls are all refused, and then wait to hear from them."""
        calls = [wait.future for wait in (*self._waits.values(), *self._held)]
        for blocked in [call for call in calls if not call.done()] or self._activity.deadlocked():
            blocked.cancel()

    def _check_for_deadlock(self) -> None:
        """A recorded call is missing. That is no mismatch while some task may still be on its way to it."""
        held = [wait for wait in self._held if not wait.future.done()]
        new = [wait.entry for wait in held if wait.entry.slot < 0]
        for call in new:
            if missed := self.replay.missed_by(call):
                return self._runner.diverged(self.replay.mismatch(call, missed))
        if self._activity.waits_only_in(wait.task for wait in (*held, *self._waits.values())):
            self._runner.diverged(self.replay.mismatch(new[0] if new else "made no call"))
        return None

    def _start_waiting(self) -> None:
        waits = self._waits.values()
        only_for_these = self._activity.waits_only_in(wait.task for wait in waits)
        self._runner.start_waiting(
            [*dict.fromkeys(wait.entry for wait in waits)], only_for_these=only_for_these
        )
        if only_for_these:
            self._activity.unwatch()

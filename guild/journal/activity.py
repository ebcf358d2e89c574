"""Tells whether any of a handler's tasks can run, and whether it waits for anything but its journal.

asyncio offers no way to ask either. So while some handler may run, the event loop's `call_soon`,
`call_later` and `call_at` are shadowed by functions that only watch: each passes its arguments on as they
are, and notes the call if it is made in a handler's context. When no handler may run, the loop is as it was.
"""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any
from zlib import crc32

from guild.core.context import Context

_Task = asyncio.Task[Any]

current: ContextVar["Activity | None"] = ContextVar("guild_activity", default=None)
"""Set in a handler's task, and so inherited by the tasks and callbacks that it starts."""

_watchers: dict[asyncio.AbstractEventLoop, "LoopWatcher"] = {}

_AS_COMPLETED = {"as_completed": "fs", "_AsCompletedIterator.__init__": "aws"}
_WATCHED = ("call_soon", "call_later", "call_at")
_MOST_PLAIN_CANCELS = 16

# Functions in which a task waits for tasks that it has started, and for nothing else.
_JOINS = {
    ("asyncio.taskgroups", "__aexit__"),
    ("guild.outbound.gathering", "gather"),
    ("guild.children.run", "_join_calls"),
}
# Functions in which a task waits for a word from another, which may have been cancelled.
_HANDOFFS = {("asyncio.locks", "wait"), *(("asyncio.queues", name) for name in ("get", "put"))}


class LoopWatcher:
    """Shadows a loop's methods for as long as it has users."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._loop = loop
        self._before = {name: vars(loop)[name] for name in _WATCHED if name in vars(loop)}
        self._shadows = {
            "call_soon": _watch_callbacks(loop.call_soon),
            "call_later": _watch_timers(loop.call_later),
            "call_at": _watch_timers(loop.call_at),
        }
        vars(loop).update(self._shadows)
        _watchers[loop] = self

    def remove(self) -> None:
        del _watchers[self._loop]
        attributes = vars(self._loop)
        for name, shadow in self._shadows.items():
            # If somebody has wrapped a shadow meanwhile, it stays beneath theirs, where it does no harm.
            if attributes.get(name) is shadow:
                del attributes[name]
                if name in self._before:
                    attributes[name] = self._before[name]


def _watch_callbacks(call_soon: Callable[..., Any]) -> Callable[..., Any]:
    def watched(callback: Any, *args: Any, context: Any = None) -> Any:
        handle = call_soon(callback, *args, context=context) if args else call_soon(callback, context=context)
        if activity := current.get() if context is None else context.get(current):
            activity.note_callback(callback)
        return handle

    return watched


def _watch_timers(set_timer: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*args: Any, context: Any = None, **named: Any) -> Any:
        handle = set_timer(*args, context=context, **named)
        if activity := current.get() if context is None else context.get(current):
            activity.note_timer(handle)
        return handle

    return watched


class Activity:
    """What one handler has going on in the event loop: its tasks, its timers and its callbacks."""

    __slots__ = (
        "_errors",
        "_failures",
        "_places",
        "_prune_at",
        "_started",
        "_timers",
        "_watcher",
        "branches",
        "context",
        "ended",
        "looks_without_work",
        "loop",
        "on_interrupt",
        "on_stir",
        "root",
        "stirred",
        "used",
    )

    root: _Task
    """The handler's own task, which its maker sets before that task starts."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        """It is watched from the start."""
        self.loop = loop
        self.context: Context | None = None
        """That of the handler that is running in it."""
        self.stirred = False
        """Set whenever one of its callbacks is scheduled."""
        self.looks_without_work = 0
        """Counted by `Turns`. It starts again whenever a task is woken by anything but a cancel."""
        self.on_stir: Callable[[], None] | None = None
        self.on_interrupt: Callable[[], None] | None = None
        self.used = False
        """Whether it has started a task or a timer, which might outlive the handler."""
        self._watcher: LoopWatcher | None = None
        self._prune_at = 16
        self.branches: dict[_Task, str] = {}
        """Its other unfinished tasks. `pay#2.ask#1` is the first `ask` task of the second `pay` task."""
        self.ended: set[str] | None = None
        """The names of the tasks that have ended. Only a replay keeps them."""
        self._started: dict[_Task | None, dict[str, int]] = {}
        self._errors: dict[_Task | None, BaseException] = {}
        self._failures: tuple[BaseException, ...] = ()
        self._places: tuple[object, dict[int, int]] | None = None
        self._timers: list[asyncio.Handle] = []
        self.watch()

    def watch(self) -> None:
        """Call it before the handler's code may run."""
        if self._watcher is None:
            self._watcher = _watchers.get(self.loop) or LoopWatcher(self.loop)
            self._watcher.users += 1

    def unwatch(self) -> None:
        if watcher := self._watcher:
            self._watcher = None
            watcher.users -= 1
            if not watcher.users:
                watcher.remove()

    def interrupt(self) -> None:
        """Stop the handler from outside."""
        if self.on_interrupt:
            self.on_interrupt()
        self.root.cancel()

    def note_callback(self, callback: Any) -> None:
        if self._watcher:
            owner = getattr(callback, "__self__", None)
            if owner is not self.root and isinstance(owner, asyncio.Task) and not owner.done():
                self.name_of(owner)
            if self.looks_without_work and isinstance(owner, asyncio.Task) and not _is_woken_by_cancel(owner):
                self.looks_without_work = 0
            self.stirred = True
            if self.on_stir:
                self.on_stir()

    def note_timer(self, handle: asyncio.Handle) -> None:
        if self._watcher:
            self.used = True
            if len(self._timers) > self._prune_at:
                self._timers = [timer for timer in self._timers if not timer.cancelled()]
                self._prune_at = 2 * len(self._timers) + 16
            self._timers.append(handle)

    def start_afresh(self) -> bool:
        """Make it fit for another handler, if the last has started no task and has cancelled its timers.

        `asyncio.sleep` and `asyncio.timeout` cancel theirs however they end.
        """
        if self._started or self._has_timers():
            return False
        self.used = False
        self._timers.clear()
        return True

    def _has_timers(self) -> bool:
        return not all(timer.cancelled() for timer in self._timers)

    def name_of(self, task: _Task) -> str:
        """A name that the same task has in every run. The handler's own is empty."""
        if task is self.root:
            return ""
        if (name := self.branches.get(task)) is None:
            parent = asyncio.current_task(self.loop)
            parent = parent if parent in self.branches else None
            counts, coroutine = self._started.setdefault(parent, {}), task.get_coro()
            function = getattr(coroutine, "__name__", "").replace(".", "_") + self._place_of(coroutine)
            counts[function] = counts.get(function, 0) + 1
            name = f"{function}#{counts[function]}"
            name = self.branches[task] = f"{self.branches[parent]}.{name}" if parent else name
            self.used = True
            if error := self.error_in_hand():
                self._errors[task] = error
            task.add_done_callback(self._forget)
        return name

    def _place_of(self, coroutine: Any) -> str:
        """`as_completed` starts its coroutines in the order of a set, so a count cannot tell them apart."""
        if (given := _given_to_as_completed()) is None:
            return ""
        if not isinstance(given, list | tuple | dict):  # A generator is used up, and a set has no order.
            frame = getattr(coroutine, "cr_frame", None)
            return f"@{crc32(repr(_plain(frame.f_locals.values() if frame else ())).encode()):x}"
        if self._places is None or self._places[0] is not given or id(coroutine) not in self._places[1]:
            self._places = given, {id(each): place for place, each in enumerate(given)}
        return f"@{self._places[1].pop(id(coroutine), '')}"

    def is_running(self, name: str) -> bool:
        return name in self.branches.values()

    def has_ended(self, name: str) -> bool:
        """Whether this task has ended, or can no longer start because the one that started it has."""
        if not self.ended:
            return False
        while name and name not in self.ended and not self.is_running(name):
            name = name.rpartition(".")[0]
        return name in self.ended

    def error_in_hand(self) -> BaseException | None:
        """The error that the present task handles, or that was being handled when it started.

        Failing that, it is the one that the handler's own task handles while it waits for this one.
        """
        if (error := sys.exception()) or not self.branches:
            return error
        task = asyncio.current_task(self.loop)
        return self._errors.get(task) or (None if task is self.root else _handled_by(self.root))

    def behind_a_cancel(self) -> list[BaseException]:
        """The errors for which a `TaskGroup` may have cancelled the present task."""
        return [*self._failures, *filter(None, [_handled_by(self.root)])]

    def _forget(self, task: _Task) -> None:
        if error := getattr(task, "_exception", None):  # `exception()` would count as having handled it.
            self._failures = (*self._failures[-7:], error)
        self._errors.pop(task, None)
        name = self.branches.pop(task)
        if self.ended is not None:
            self.ended.add(name)
        self._started.pop(task, None)

    def waits_only_in(self, calls: Iterable[_Task | None]) -> bool:
        """Whether nothing can move the handler on, except a result for one of these tasks.

        When in doubt it says no, as it does for a task that waits at a queue or a lock.
        """
        if self._has_timers():
            return False
        return all(map(self._joins, {self.root, *self.branches}.difference(calls)))

    def has_a_standing_cancel(self) -> bool:
        """Whether one of its tasks is being cancelled over and over."""
        return any(task.cancelling() > _MOST_PLAIN_CANCELS for task in (self.root, *self.branches))

    def deadlocked(self) -> list[_Task]:
        """The tasks that wait at a queue or an event, if all the others wait only for the handler's tasks."""
        tasks = [self.root, *self.branches]
        stuck = [task for task in tasks if not _HANDOFFS.isdisjoint(map(_function, _frames(task)))]
        return stuck if all(map(self._joins, set(tasks).difference(stuck))) else []

    def _joins(self, task: _Task) -> bool:
        for frame in _frames(task):
            function = _function(frame)
            if function == ("asyncio.tasks", "_wait"):
                return all(map(self._is_own, frame.f_locals.get("fs", [None])))
            if function in _JOINS:
                return True
        return self._is_own(getattr(task, "_fut_waiter", None))

    def _is_own(self, future: Any) -> bool:
        """Whether it is one of the handler's tasks, or an `asyncio.gather` of those."""
        if children := getattr(future, "_children", None):
            return all(map(self._is_own, children))
        return future in self.branches or (future is not None and future.done())


def _is_woken_by_cancel(task: _Task) -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    return awaited is not None and awaited.cancelled()


def _function(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _given_to_as_completed() -> object:
    """The argument of the `asyncio.as_completed` that is starting a task now, if one is."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _function(frame)[0].startswith(("asyncio.", __name__)):
        if frame.f_code.co_qualname in _AS_COMPLETED:
            return frame.f_locals.get(_AS_COMPLETED[frame.f_code.co_qualname])
        frame = frame.f_back
    return None


def _plain(values: Iterable[Any]) -> list[Any]:
    """The texts and numbers among these values, and among the defaults of those that are functions."""
    flat = [
        each for v in values for each in ((v.__defaults__ or ()) if isinstance(v, FunctionType) else (v,))
    ]
    return [each for each in flat if isinstance(each, str | int | float)]


def _handled_by(task: _Task) -> BaseException | None:
    """A suspended coroutine has no attribute for the error that it handles, but refers to it last."""
    error = None
    awaited: Any = task.get_coro()
    while getattr(awaited, "cr_frame", None):
        if isinstance(last := gc.get_referents(awaited)[-1], BaseException):
            error = last
        awaited = getattr(awaited, "cr_await", None)
    return error


def _frames(task: _Task) -> Iterator[FrameType]:
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await

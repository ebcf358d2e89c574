"""Shares one agent's `concurrency` slots among its instances, and decides which stay loaded.

An instance is in at most one of these collections, and only the arrows move it:

    idle <-> ready -> working <-> blocked
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Generic, Protocol, TypeVar

_TIMEOUT_CHECK = 0.05


class Scheduled(Protocol):
    def take_turn(self) -> None:
        """A slot is free for it."""

    def check_deadline(self, now: float) -> None: ...

    def evict(self) -> None: ...

    @property
    def stranded(self) -> bool:
        """Whether its shard is down, while the worker may have others that are not."""


T = TypeVar("T", bound=Scheduled)


class Scheduler(Generic[T]):
    def __init__(self, concurrency: int, max_idle: int) -> None:
        self.working: set[T] = set()
        """The instances that hold a slot."""
        self.ready: OrderedDict[T, None] = OrderedDict()
        """Those that want one."""
        self.blocked: set[T] = set()
        """Those whose message waits: in the journal, for a retry, or for a newer worker."""
        self.idle: OrderedDict[T, float] = OrderedDict()
        """Those with nothing to do or to commit, and since when, oldest first."""
        self.last_to_run = ""
        """The key of the instance that last started a handler."""
        self.on_none_ready: set[Callable[[], None]] = set()
        self._concurrency = self._usual_concurrency = concurrency
        self._max_idle = max_idle
        self.loop = asyncio.get_running_loop()
        self._timeout_check: asyncio.TimerHandle | None = None

    def fill_slots(self) -> None:
        """Give the free slots to those that have waited longest."""
        ready, working = self.ready, self.working
        while ready and len(working) < self._concurrency:
            ready.popitem(last=False)[0].take_turn()
        if working and self._timeout_check is None:
            self._watch_deadlines()
        if self.on_none_ready and not ready:
            for callback in list(self.on_none_ready):
                callback()

    def next_in_line(self) -> T | None:
        """The one that would get the slot of an instance that is done."""
        return next(iter(self.ready), None) if len(self.working) <= self._concurrency else None

    def let_in(self, instance: T) -> None:
        del self.ready[instance]
        self.working.add(instance)

    def forget(self, instance: T) -> None:
        """For one whose tenure is over. If its handler is stuck, that must not cost a slot."""
        self.working.discard(instance)
        self.blocked.discard(instance)
        self.ready.pop(instance, None)
        self.idle.pop(instance, None)

    def vacate(self, instance: T) -> bool:
        """Returns whether it had a slot."""
        had_slot = instance in self.working
        self.working.discard(instance)
        self.ready.pop(instance, None)
        self.blocked.add(instance)
        return had_slot

    def request(self, instance: T) -> bool:
        """Whether it has a slot, or may occupy one now. If not, it gets in line."""
        if instance in self.working or (len(self.working) < self._concurrency and not self.ready):
            return True
        self.ready[instance] = None
        return False

    def occupy(self, instance: T) -> bool:
        """Give a slot to a blocked instance, even if none is free. Returns whether it was blocked."""
        if instance not in self.blocked:
            return False
        self.blocked.remove(instance)
        self.ready.pop(instance, None)
        self.working.add(instance)
        if self._timeout_check is None:
            self._watch_deadlines()
        return True

    def add_idle(self, instance: T) -> None:
        self.idle[instance] = monotonic()
        if len(self.idle) > self._max_idle:
            self.evict()

    def evict(self, idle_before: float = 0) -> None:
        """Unload the instances that are over the limit, and those idle since before this time."""
        idle = self.idle
        while idle and (len(idle) > self._max_idle or next(iter(idle.values())) < idle_before):
            idle.popitem(last=False)[0].evict()

    def _watch_deadlines(self) -> None:
        # The caller may be a handler, which must not be taken for the timer's owner.
        self._timeout_check = self.loop.call_later(
            _TIMEOUT_CHECK, self._check_timeouts, context=contextvars.Context()
        )

    def _check_timeouts(self) -> None:
        """One timer serves all running handlers, where one each would cost more than most handlers do."""
        self._timeout_check, now = None, monotonic()
        for instance in list(self.working):
            instance.check_deadline(now)
        self._concurrency = self._usual_concurrency + sum([each.stranded for each in self.working])
        self.fill_slots()


class Unloadable(Protocol):
    def unload(self) -> None: ...


class LoadedWaiters:
    """The waiting handlers in a worker's memory, of all its agents. Those that have waited longest leave."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._waiters: OrderedDict[Unloadable, None] = OrderedDict()

    def add(self, waiter: Unloadable) -> None:
        self._waiters[waiter] = None
        while len(self._waiters) > self._most:
            self._waiters.popitem(last=False)[0].unload()

    def discard(self, waiter: Unloadable) -> None:
        self._waiters.pop(waiter, None)

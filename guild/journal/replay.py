"""What earlier runs of a handler did, and the matching of this run's calls against it.

A call is matched by its kind, its target and a digest of what it asks, never by position alone, so
branches of one handler may get there in any order. Results are handed back in the order in which
the first run got them, so that the branches interleave as they did then.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from guild.core.errors import ReplayMismatch
from guild.journal.entries import Entry

STALL = 2.0
"""Seconds to wait for another branch to reach its recorded call, before going on without it."""

# Turns of the event loop. A result needs about two for each task that it passes through.
_SETTLING_TURNS, _CANCELLING_TURNS = 6, 40


class Replay:
    def __init__(self, entries: Iterable[Entry], order: Mapping[int, int]) -> None:
        """`order` has the slots as they were handed back, each with the first slot unused by then."""
        self._unclaimed: dict[tuple[str, str], list[Entry]] = {}
        self._required: dict[int, Entry] = {}
        self._skippable: list[Entry] = []
        for entry in entries:
            self._unclaimed.setdefault((entry.kind, entry.target), []).append(entry)
            if not (entry.lenient or entry.optional):
                self._required[entry.slot] = entry
            elif entry.root and not entry.optional:
                self._skippable.append(entry)
        self._skippable.reverse()
        self._reached = -1
        self._order = dict(order)
        self._forked = any(not entry.root for entry in self._left())
        self._last_before = 0.0
        self._sleepers: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []
        self._stall: asyncio.TimerHandle | None = None

    async def claim(self, call: Entry) -> Entry | None:
        """The record of this call, or None if it is new. Raises `ReplayMismatch` if it replaces one."""
        if not self._unclaimed:
            return None
        found = next((entry for entry in self._alike(call) if entry.digest == call.digest), None)
        if found is None and call.lenient:
            if any(not entry.root for entry in self._rivals(call)):
                await self._until(lambda: not self._rivals(call))
            found = next(iter(self._rivals(call)), None)
        elif found is None:
            await self._check_new(call)
        if found:
            self._take(found)
        return found

    async def take_turn(self, slot: int) -> None:
        """Wait until this run has asked, and been given, all that the first had by this result."""
        before = self._order.get(slot, math.inf)

        def due() -> bool:
            return next(iter(self._order), slot) == slot and next(iter(self._required), math.inf) >= before

        try:
            if self._forked and not await self._until(due):
                self._forked = False
            if self._forked and self._order and before != self._last_before:
                # Whoever awaits the branch that went before gets to its next call first.
                self._last_before = before
                for _ in range(_SETTLING_TURNS):
                    await asyncio.sleep(0)
        finally:
            self.pass_turn(slot)

    async def catch_up(self, slot: int) -> None:
        """Before a call that had no result is taken up again, give the handler time to cancel it."""
        if self._forked:
            await self.take_turn(slot)
            for _ in range(_CANCELLING_TURNS):
                await asyncio.sleep(0)

    @property
    def caught_up(self) -> bool:
        """Whether this run has made every call that it must."""
        return not self._required

    @property
    def went_further(self) -> bool:
        """Whether a failed run made checkpoints beyond this point, after an error."""
        return any(each.optional and not each.lenient and each.slot > self._reached for each in self._left())

    def pass_turn(self, slot: int) -> None:
        self._order.pop(slot, None)
        self._progress()

    def close(self) -> None:
        if self._stall:
            self._stall.cancel()

    def _alike(self, call: Entry) -> list[Entry]:
        return self._unclaimed.get((call.kind, call.target), [])

    def _rivals(self, call: Entry) -> list[Entry]:
        return [entry for entry in self._alike(call) if not entry.optional and entry.root == call.root]

    async def _check_new(self, call: Entry) -> None:
        own = (entry for entry in self._required.values() if entry.root and call.root)
        if (replaced := next(own, None)) is None:
            await self._until(lambda: self.caught_up)
            replaced = next(iter(self._rivals(call)), None)
        if replaced:
            same = (replaced.kind, replaced.target) == (call.kind, call.target)
            raise ReplayMismatch(
                f"The handler ran again after a restart or a failure, and called {call} "
                + (
                    "with other content than the first time. "
                    if same
                    else f"where it had called {replaced}. "
                )
                + "A handler must make the same calls on every run: take times and ids from ctx.now() and "
                "ctx.uuid(), and put anything else that can vary in a ctx.step(). To change a handler that "
                "has waiting messages, add a new message type and keep the old handler until they finish."
            )

    def _take(self, entry: Entry) -> None:
        self._forget(entry)
        self._required.pop(entry.slot, None)
        self._reached = max(self._reached, entry.slot)
        if entry.root and not entry.lenient:
            self._skip_sends_before(entry)
        self._progress()

    def _skip_sends_before(self, entry: Entry) -> None:
        """A send that this run has passed without making must not be mistaken for a later one."""
        while self._skippable and self._skippable[-1].slot < entry.slot:
            self._forget(self._skippable.pop())
        if entry.optional:
            # Only those of the same clean-up. Another failed run's has lower slots, and may yet come again.
            for each in [each for each in self._left() if each.slot < entry.slot]:
                if each.lenient and each.root and each.failed_in == entry.failed_in:
                    self._forget(each)

    def _left(self) -> Iterator[Entry]:
        return (entry for alike in self._unclaimed.values() for entry in alike)

    def _forget(self, entry: Entry) -> None:
        if entry in (alike := self._alike(entry)):
            alike.remove(entry)
            if not alike:
                del self._unclaimed[entry.kind, entry.target]

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """Wait for the other branches to make it true, for as long as they keep getting somewhere."""
        if not condition():
            self._sleepers.append((condition, woken := asyncio.get_running_loop().create_future()))
            self._stall = self._stall or asyncio.get_running_loop().call_later(STALL, self._progress, True)
            await woken
        return condition()

    def _progress(self, stalled: bool = False) -> None:
        self.close()
        for condition, woken in self._sleepers:
            if not woken.done() and (stalled or condition()):
                woken.set_result(None)
        self._sleepers = [sleeper for sleeper in self._sleepers if not sleeper[1].done()]
        self._stall = (
            asyncio.get_running_loop().call_later(STALL, self._progress, True) if self._sleepers else None
        )

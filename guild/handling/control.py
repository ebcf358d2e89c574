"""Lets a handler's code run in another process. `guild/children/control.py` documents the methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from guild.handling.calls.screens import reset_pieces
from guild.handling.checkpoints import Checkpoints
from guild.handling.dispatch import Unhandled
from guild.handling.failures import PoisonMessage
from guild.handling.interfaces import InstanceAccess
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox


class Control:
    __slots__ = ("_checkpoints", "_delivery", "_instance", "_outbox", "head")

    def __init__(
        self,
        delivery: Delivery,
        instance: InstanceAccess,
        outbox: Outbox,
        checkpoints: Callable[[], Checkpoints],
    ) -> None:
        self.head = delivery.head
        self._delivery = delivery
        self._instance = instance
        self._outbox = outbox
        self._checkpoints = checkpoints

    @property
    def stopped_for(self) -> str | None:
        return self._outbox.life.interruption

    def now_ms(self) -> int:
        journal = self._outbox.journal
        return journal.time_ms if journal else self._delivery.arrived_ms + self._outbox.services.clock.skew_ms

    def hold_turns(self) -> None:
        self._checkpoints().journal.turns.pause()

    def release_turns(self) -> None:
        if journal := self._outbox.journal:
            journal.turns.resume()

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        stopped = self._outbox.life.stop_clock()
        try:
            yield
        finally:
            if stopped:
                self._outbox.life.start_clock()

    def start_over(self) -> None:
        outbox = self._outbox
        if not (outbox.life.over or outbox.life.interruption == "abandoned"):
            if resets := reset_pieces(outbox):
                self._instance.changes.queue(self._delivery, resets)
            outbox.life.interrupt("abandoned")

    def invalid(self, why: str) -> Exception:
        return Unhandled(why, "invalid")

    def poison(self, why: str) -> Exception:
        return PoisonMessage(why)

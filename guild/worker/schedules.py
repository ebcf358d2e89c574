"""Ticks, and the timers of `@cron` methods.

A method's schedules and its next time are kept in the `schedule` hash, and its timer only says when to look
there. A worker of format 1 drops such a timer when it is due, and that must delay the tick, not lose it.
"""

from dataclasses import dataclass
from functools import partial

from guild.core.envelope import Head
from guild.core.errors import DefinitionError
from guild.core.ids import DEFAULT_KEY, derive_id
from guild.core.workflows.cron import next_ms
from guild.outbound.batch import Batch, Effect, new_head
from guild.streams.broker import Broker
from guild.streams.commands import timers

_UNREADABLE_AGAIN_MS = 1000


def tick(batch: Batch, agent: str, method: str, due_ms: int) -> None:
    """Have a scheduled method run, unless its last tick is still unhandled."""
    field = f"tick:{agent}.{method}"
    with batch.if_equal(batch.keys.schedule, field, ""):
        batch.put(batch.keys.schedule, field, "unhandled")
        head: Head = {**new_head(derive_id(f"{field} {due_ms}"), method), "control": "tick"}
        batch.deliver(agent, DEFAULT_KEY, head, b"null")


@dataclass(frozen=True, slots=True)
class CronTimer:
    agent: str
    method: str

    @property
    def _id(self) -> str:
        """Of the timer, and of the field that holds the schedules, one to a line."""
        return f"cron:{self.agent}.{self.method}"

    @property
    def _due_field(self) -> str:
        return f"due:{self.agent}.{self.method}"

    def arm(self, known: tuple[str, ...], now_ms: int, batch: Batch) -> None:
        """Start from now, unless the schedules in force are those that were armed last."""
        self._update(known, None, now_ms, batch)

    async def look(self, broker: Broker, now_ms: int) -> Effect:
        """The effect that ticks if it is time, and sets the timer. Of several workers, one succeeds."""
        known, due = await timers.schedule_fields(broker, self._id, self._due_field)
        return partial(self._update, tuple(known.splitlines()), due, now_ms)

    def _update(self, known: tuple[str, ...], due: str | None, now_ms: int, batch: Batch) -> None:
        key, info = batch.keys.schedule, batch.directory.agents.get(self.agent)
        # Format 1 leaves `crons` out whenever it rewrites an agent's record, even for a mere `subscribe`.
        schedules = () if info is None else known if info.crons is None else info.crons.get(self.method)
        if not schedules:
            batch.remove_timer(self._id)
            batch.drop(key, self._id, self._due_field)
            return
        try:
            following_ms = next_ms(schedules, now_ms)
        except DefinitionError:  # This machine lacks the time zone. The agent's own workers have it.
            with batch.if_due(self._id):
                batch.repeat_timer(self._id, _UNREADABLE_AGAIN_MS)
            return
        with batch.if_different(key, self._id, written := "\n".join(schedules)):
            batch.put(key, self._id, written)
            self._set(batch, following_ms)
        if due is not None:
            with batch.if_equal(key, self._due_field, due):
                if (due_ms := int(due or following_ms)) <= now_ms:
                    tick(batch, self.agent, self.method, due_ms)
                    due_ms = following_ms
                self._set(batch, due_ms)

    def _set(self, batch: Batch, due_ms: int) -> None:
        batch.put(batch.keys.schedule, self._due_field, str(due_ms))
        batch.remove_timer(self._id)
        batch.schedule(self._id, 0, "cron", at_ms=due_ms, agent=self.agent, method=self.method)

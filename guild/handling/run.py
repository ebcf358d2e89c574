"""One attempt at one message, from its checks to its commit.

Every run ends in exactly one of three ways: the message is finished (`last_change`), it stays in hand
for later (`Instance.block`), or the run is abandoned, and whoever abandoned it decides what follows.
"""

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

import orjson

from guild.core.blueprint import Handler
from guild.core.envelope import Head
from guild.core.messages import DATA
from guild.core.outcomes import CANCELLED
from guild.handling import failures
from guild.handling.context import HandlerContext
from guild.handling.dispatch import choose, encode_answer, tidying
from guild.handling.mailbox import Delivery
from guild.journal.journal import Journal
from guild.outbound.batch import Batch, Effect
from guild.worker.committer import FORGOTTEN, Change
from guild.worker.poison import Suspicion

if TYPE_CHECKING:
    from guild.worker.instance import Instance
    from guild.worker.tenure import Tenure

Interruption = Literal["timeout", "superseded", "overruled", "abandoned"]


class Run:
    def __init__(self, instance: "Instance", delivery: Delivery) -> None:
        self.instance: Instance = instance
        self.tenure: Tenure = instance.host.tenure
        self.delivery: Delivery = delivery
        self.head: Head = delivery.head
        self.started = monotonic()
        self.handler: Handler | None = None
        self.journal: Journal | None = None
        self.interruption: Interruption | None = None
        self.deadline = math.inf
        self.failing = self.over = False
        self._suspicion: Suspicion | None = None
        self._time_left: float | None = None

    @property
    def attempt(self) -> int:
        return self.delivery.progress.failures + 1 if self.delivery.progress else 1

    @property
    def time_limit(self) -> float:
        return (self.handler and self.handler.mark.timeout) or self.tenure.settings.handler_timeout

    async def execute(self) -> bool:
        """Returns whether the instance's task may go straight on to the next message."""
        instance, delivery, head = self.instance, self.delivery, self.head
        actor, blueprint, observer = instance.actor, instance.host.blueprint, self.tenure.observer
        if delivery.progress is None and self._turned_away():
            return True
        ctx = HandlerContext(self)
        instance.run = self
        try:
            origin = await self._resume() if delivery.progress or instance.partition.suspects else None
            if delivery.verdict:
                failures.dismiss(self, delivery.verdict, in_turn=True)
                return True
            if "control" in head and head["control"] == "forget":
                return await self._forget()
            handler, arguments = choose(blueprint, head, delivery.body, ctx)
            self.handler = handler
            self.deadline = monotonic() + self.time_limit
            agent = actor.agent if actor.clean and actor.agent and not origin else await actor.prepare(origin)
            actor.clean = False
            if "move" in head:
                await ctx.enter_dialogue()
            call = handler.function(agent, *arguments, ctx)
            if observer:
                observer.begin(self, ctx)
            result = await (observer.watch(self, call) if observer else call)
            state = await actor.snapshot(agent) if blueprint.custom_state else actor.dump(agent)
            if self.interruption:
                raise asyncio.CancelledError
            if "reply" in head and not ctx.handed_on:
                ctx.outbox.append(self.answer(*encode_answer(self, handler, result)))
        except BaseException as error:
            await failures.after_error(self, error, ctx)
            return False
        finally:
            self.end()
        actor.clean = True
        self.tenure.committer.add(self.last_change("ok", ctx.outbox, state))
        return True

    # Before the handler

    def handler_if_valid(self) -> Handler | None:
        """The handler that would take this message now, if any would."""
        if self.head["conv"] in self.tenure.cancelled or (self._expired() and not self.delivery.progress):
            return None
        try:
            handler, _ = choose(
                self.instance.host.blueprint, self.head, self.delivery.body, HandlerContext(self)
            )
        except Exception:
            return None
        return handler

    def _expired(self) -> bool:
        return "ttl" in self.head and self.age_ms() > self.head["ttl"]

    def age_ms(self) -> int:
        clock = self.tenure.clock
        return clock.now_ms() - clock.skew_ms - self.delivery.arrived_ms

    def _turned_away(self) -> bool:
        head = self.head
        if self.delivery.verdict or head["conv"] in self.tenure.cancelled:
            failures.dismiss(self, self.delivery.verdict or CANCELLED, in_turn=True)
        elif "ttl" in head and self._expired():
            # Its asker has had a timeout. Nothing was done, so a repeat under the same key may try again.
            self.finish("expired", [partial(Batch.delete, key=self.tenure.keys.once(head["id"]))])
        elif head.get("hops") and (runaway := self.tenure.budget.spend(head)):
            failures.give_up(self, runaway, "runaway")
        else:
            return False
        return True

    async def _resume(self) -> bytes | None:
        """Pick up from earlier runs. Returns the state that the first of them saw, if it has a journal."""
        delivery, tenure = self.delivery, self.tenure
        if delivery.progress and delivery.progress.journal:
            await tenure.committer.drain()
            self.journal = Journal(self)
            await self.journal.load()
        if self.head["conv"] in tenure.cancelled:
            delivery.verdict = delivery.verdict or CANCELLED
        if not delivery.verdict and Suspicion.falls_on(self):
            self._suspicion = Suspicion(self)
            await self._suspicion.mark()
        return self.journal.origin if self.journal else None

    # While it runs

    def check_alive(self) -> None:
        """A handler that swallows its interruption, or outlives its run, can still commit nothing."""
        if self.over or self.failing or (self.interruption and not self._spared()):
            raise asyncio.CancelledError

    def interrupt(self, why: Interruption) -> None:
        if why == "timeout" and self.interruption == "superseded":
            self.interruption = "overruled"  # Its step has had all the time that it can get.
        elif self.interruption != "abandoned" and not (why == "timeout" and self.interruption):
            self.interruption = why
        if why == "timeout":
            self.deadline = math.inf
        if self.instance.task and not self._spared():
            self.instance.task.cancel()

    def _spared(self) -> bool:
        """A superseded handler goes on until its running steps have ended."""
        return self.interruption == "superseded" and bool(self.journal and self.journal.running_steps)

    def start_waiting(self) -> None:
        if self._time_left is None:
            self._time_left, self.deadline = self.deadline - monotonic(), math.inf
            self.acquit()
            self.instance.vacate_slot()

    def stop_waiting(self) -> None:
        if self._time_left is not None:
            self.deadline, self._time_left = monotonic() + self._time_left, None
            self.instance.occupy_slot()

    def acquit(self) -> None:
        if self._suspicion:
            self._suspicion.acquit()

    def save_progress(self) -> Effect:
        key, entry_id = self.instance.partition.progress_key, self.delivery.entry_id
        record = orjson.dumps(self.delivery.track()).decode()
        return lambda batch: batch.put(key, entry_id, record)

    def change(
        self, effects: Sequence[Effect], state: bytes | None = None, removes: Delivery | None = None
    ) -> Change:
        """Something that this run does. With a state, it is a checkpoint, or the end."""
        instance = self.instance
        before = instance.actor.good
        written = None if state is None else instance.actor.keep(state)
        return Change(effects, instance.partition, instance, self.head["conv"], removes, written, before)

    # After the handler

    def end(self) -> None:
        if not self.over:
            if self.journal:
                self.stop_waiting()
                self.journal.close()
            if self._suspicion:
                self._suspicion.let_others_run()
            self.over = True
            self.instance.run = None

    def answer(self, name: str, body: bytes) -> Effect:
        head, address = self.head, self.instance.address
        return lambda batch: batch.answer(head["reply"], name, body, head, address)

    def finish(self, outcome: str, effects: list[Effect], *, error: str = "") -> None:
        """End the message with no change of state."""
        self.tenure.committer.add(self.last_change(outcome, effects, None, error))

    def last_change(
        self, outcome: str, effects: list[Effect], state: bytes | None = None, error: str = ""
    ) -> Change:
        delivery, head = self.delivery, self.head
        self.instance.mailbox.remove(delivery)
        delivery.finished = True
        if self.journal and self.journal.stored:
            effects.append(self.journal.clean_up)
        if "control" in head or "move" in head:
            effects.append(tidying(head, self.instance))
        change = self.change(effects, state, delivery)
        change.row = self.log_row(outcome, error)
        return change

    def log_row(self, outcome: str, error: str) -> tuple[Any, ...]:
        head, instance, started = self.head, self.instance, self.started * 1000
        return (
            instance.host.agent_id, outcome, instance.key, head["type"], head["id"], head.get("parent"),
            head["conv"], int(started + self.tenure.clock.offset_ms), int(monotonic() * 1000 - started),
            self.attempt, error[:500], head.get("sender"),
        )  # fmt: skip

    async def _forget(self) -> bool:
        await self.instance.actor.forget(self.tenure.log)
        self.check_alive()
        change = self.last_change("ok", [self.answer(DATA, b"null")] if "reply" in self.head else [])
        change.state, change.row = FORGOTTEN, None
        self.tenure.committer.add(change)
        return True

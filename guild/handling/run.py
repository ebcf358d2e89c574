"""One attempt at one message: the checks before it, the call of its handler, and how it ended.

A run may touch only what `interfaces.py` lists. It commits checkpoints on the way, but never its own
end: it returns a `Result`, and the worker acts on that.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

from guild.core.agent import BaseAgent
from guild.core.blueprint import Handler
from guild.core.envelope import INTERRUPT
from guild.core.errors import HandlerTimeout, describe
from guild.core.messages import DATA
from guild.core.outcomes import CANCELLED, Failure
from guild.handling import expiry, failures, signals
from guild.handling.calls.maps import RunMaps
from guild.handling.calls.screens import reset_pieces
from guild.handling.checkpoints import Checkpoints
from guild.handling.context import HandlerContext
from guild.handling.dispatch import Unhandled, choose, encode_answer, newer_code_handles
from guild.handling.interfaces import InstanceAccess, Services
from guild.handling.lifecycle import Lifecycle
from guild.handling.mailbox import Bundle, Delivery
from guild.handling.outbox import Outbox, query_acts
from guild.handling.policies import retry_pause
from guild.handling.results import FORGOTTEN, Abandoned, Finished, NeedsNewerCode, Parked, Result, Retry
from guild.handling.undo import send_compensations
from guild.journal.activity import Activity
from guild.outbound.batch import Effect

Watch = Callable[["Run", Awaitable[Any]], Awaitable[Any]]


class Run:
    __slots__ = ("checkpoints", "delivery", "handler", "head", "instance", "life", "outbox", "services")

    def __init__(
        self, delivery: Delivery, instance: InstanceAccess, services: Services, activity: Activity | None
    ) -> None:
        """`activity` is that of the task that will await `execute`, which an interruption cancels."""
        self.delivery = delivery
        self.head = delivery.head
        self.instance = instance
        self.services = services
        self.handler: Handler | None = None
        self.checkpoints: Checkpoints | None = None
        self.life = Lifecycle(activity)
        self.outbox = Outbox(delivery.head, instance.address, services, self.life)

    async def execute(
        self, watch: Watch | None = None, before_handler: Callable[[], Awaitable[None]] | None = None
    ) -> Result:
        """`watch` wraps the call of the handler. An error from `before_handler` counts as the handler's."""
        delivery, head, life, outbox = self.delivery, self.head, self.life, self.outbox
        in_doubt = "hops" in head or "ttl" in head or self.services.cancelled or delivery.overruled_with
        if in_doubt and delivery.progress is None and (refusal := self._turn_away()):
            return refusal
        actor, activity = self.instance.actor, life.activity
        assert activity
        arguments: tuple[Any, ...]
        ctx = HandlerContext(delivery, self.instance, outbox, self._open_checkpoints)
        try:
            origin = await self._resume(before_handler) if delivery.progress or before_handler else None
            if delivery.overruled_with:
                return self._undone(self._overruled(delivery.overruled_with))
            if "control" in head and (controlled := await self._control()):
                return controlled
            if type(delivery) is Bundle:
                handler, arguments = delivery.call[0], delivery.call[1:]
            else:
                handler, arguments = choose(actor.blueprint, head, delivery.body, ctx)
                arguments = ([*arguments],) if handler.mark.batch else arguments
            self.handler = handler
            life.deadline = monotonic() + (handler.mark.timeout or outbox.settings.handler_timeout)
            agent = actor.agent if actor.clean and actor.agent and not origin else await actor.prepare(origin)
            actor.clean = False
            if actor.blueprint.maps:
                actor.maps = RunMaps(self.instance, outbox, self._open_checkpoints)
            if "move" in head:
                await ctx._enter_dialogue()
            if origin is not None and self.checkpoints:
                self.checkpoints.compare_state()
            activity.context = ctx
            call = handler.function(agent, *arguments, ctx)
            if origin is not None:
                call = self._replay(call)
            elif handler.mark.query:
                call = self._only_read(agent, call)
            answer = await (watch(self, call) if watch else call)
            if self.checkpoints and self.checkpoints.steps:
                await self.checkpoints.stop_steps()
            state = await actor.snapshot(agent) if actor.blueprint.custom_state else actor.dump(agent)
            if life.interruption:
                raise asyncio.CancelledError
            if "reply" in head and not outbox.handed_on:
                name, body = encode_answer(actor.blueprint, handler, head["type"], answer, outbox.settings)
                outbox.effects.append(self._answer(name, body))
            if outbox.deletes:
                await self._close_agent()
                state = FORGOTTEN
            elif outbox.map_writes:
                outbox.effects += outbox.map_writes.take()
        except BaseException as error:
            return await self._after_error(error, ctx)
        finally:
            life.over, actor.maps, activity.context = True, None, None
            if self.checkpoints:
                self.checkpoints.close()
        actor.clean = True
        result = Finished("ok", outbox.effects, state)
        if self.checkpoints and self.checkpoints.journal.stored:
            result.effects += self.checkpoints.discard()
        return result

    def handler_if_valid(self) -> Handler | None:
        """The handler that would take this message now, if any would."""
        delivery = self.delivery
        if self.head["conv"] in self.services.cancelled or (self._expired() and not delivery.progress):
            return None
        try:
            return choose(self.instance.actor.blueprint, self.head, delivery.body, self.context())[0]
        except Exception:
            return None

    # Before the handler

    def _turn_away(self) -> Finished | None:
        """The end of a message that must not start at all."""
        delivery, head, budget = self.delivery, self.head, self.services.budget
        if delivery.overruled_with or head["conv"] in self.services.cancelled:
            return self._overruled(delivery.overruled_with or CANCELLED)
        if "ttl" in head and self._expired():
            # Its asker has had a timeout. Nothing was done, so a repeat under the same key may try again.
            return Finished("expired", [lambda batch: batch.free_idempotency_key(head)])
        if head.get("hops") and not delivery.counted and (runaway := budget.spend(head)):
            log = None if budget.reported(head) else self.context().logger
            return failures.give_up(runaway, "runaway", delivery, self.instance.address, log)
        return None

    def _expired(self) -> bool:
        ttl = self.head.get("ttl")
        return ttl is not None and (not ttl or self.delivery.age_ms(self.services.clock) > ttl)

    async def _resume(self, before_handler: Callable[[], Awaitable[None]] | None) -> bytes | None:
        """Pick up from earlier runs. Returns the state that the first of them saw, if it has a journal."""
        delivery = self.delivery
        if delivery.progress and delivery.progress.journal:
            await self.instance.changes.drain()
            await self._open_checkpoints().load()
        if self.head["conv"] in self.services.cancelled:
            delivery.overruled_with = delivery.overruled_with or CANCELLED
        if before_handler and not delivery.overruled_with:
            await before_handler()
        return (
            self.checkpoints.journal.origin if self.checkpoints and self.checkpoints.journal.stored else None
        )

    async def _replay(self, call: Awaitable[Any]) -> Any:
        """Await a handler that has a journal, which must not end before it has got as far as that."""
        assert self.checkpoints
        answer = await call
        self.checkpoints.check_complete()
        return answer

    async def _only_read(self, agent: BaseAgent, call: Awaitable[Any]) -> Any:
        self.outbox.read_only, before = True, await self.instance.actor.snapshot(agent)
        answer = await call
        if await self.instance.actor.snapshot(agent) != before:
            raise query_acts("changes the state")
        return answer

    async def _control(self) -> Finished | None:
        """The end of a message that replaces or removes the state, for which no handler runs."""
        if self.head["control"] in ("forget", "delete"):
            result = Finished("ok", [], None if self.head["type"] == INTERRUPT else FORGOTTEN)
        elif self.head["control"] == "set_state":
            result = Finished("ok", [], await self.instance.actor.vet(self.delivery.body))
        elif expiry.is_notice(self.head):
            result = await expiry.judge(self.delivery, self.instance, self.services)
        else:
            return None
        if result.state is not None:
            await self._close_agent()
        if "reply" in self.head:
            result.effects.append(self._answer(DATA, b"null"))
        return result

    async def _close_agent(self) -> None:
        """What the object has cached belongs to a state that is about to go."""
        await self.instance.actor.close(self.services.log)
        self.life.check_alive()

    # While it runs

    def context(self) -> HandlerContext:
        return HandlerContext(self.delivery, self.instance, self.outbox, self._open_checkpoints)

    def _open_checkpoints(self) -> Checkpoints:
        self.life.check_alive()
        if self.checkpoints is None:
            if self.outbox.read_only:
                raise query_acts("waits")
            self.checkpoints = Checkpoints(self.delivery, self.instance, self.outbox)
            self.checkpoints.one_commit = bool(self.handler and self.handler.mark.batch)
        return self.checkpoints

    # After the handler

    async def _after_error(self, error: BaseException, ctx: HandlerContext) -> Result:
        delivery, life, handler, services = self.delivery, self.life, self.handler, self.services
        if isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise error
        retries = handler.mark.retries if handler else None
        attempt = delivery.attempt + (delivery.track().setbacks if self._is_behind() else 0)
        pause = retry_pause(error, attempt, retries, "reply" in self.head, services.settings)
        life.failing = True
        try:
            if isinstance(error, Unhandled) and not life.interruption:
                if signals.is_signal(error, delivery, self.instance) and not self.checkpoints:
                    return await signals.keep(delivery, self.instance, services)
                if await self._newer_code_handles():
                    return NeedsNewerCode()
            if checkpoints := self.checkpoints:
                will_retry = isinstance(error, Exception) and pause is not None and not life.interruption
                await checkpoints.end_steps(will_retry=will_retry)
        except asyncio.CancelledError as cancelled:
            error = cancelled
        if life.interruption == "abandoned" or services.is_worker_failure(error):
            return Abandoned()
        if type(delivery) is Bundle:
            ctx.logger.warning(
                "A batch failed; trying its halves", size=len(delivery.members), error=describe(error)
            )
            return Abandoned()
        if failure := delivery.overruled_with:
            # If its journal is yet to be loaded, the next run does that, to clean up after it.
            unloaded = delivery.progress and (self.checkpoints is None or self.checkpoints.loading)
            return Abandoned() if unloaded else self._undone(self._overruled(failure))
        if life.interruption == "timeout" and handler:
            limit = handler.mark.timeout or services.settings.handler_timeout
            error = HandlerTimeout(
                f"{handler.name} ran for over {limit:g} s. Raise its timeout=, or split it."
            )
        return self._after_failure(error, pause, ctx)

    def _after_failure(self, error: BaseException, pause: float | None, ctx: HandlerContext) -> Result:
        delivery, checkpoints = self.delivery, self.checkpoints
        if checkpoints and (mismatch := self.life.mismatch or checkpoints.stopped_short(error, pause)):
            return Parked(mismatch, checkpoints.parked_record(mismatch))
        kept = (
            partial(checkpoints.for_dead_letter, error)
            if checkpoints and checkpoints.journal.stored
            else None
        )
        result = failures.after_error(error, pause, delivery, self.instance.address, ctx.logger, kept)
        if not isinstance(result, Retry):
            return self._undone(result)
        result.effects += reset_pieces(self.outbox)
        if checkpoints:
            result.effects += checkpoints.prepare_retry(error)
            result.setback = self._is_behind()
        return result

    def _is_behind(self) -> bool:
        return self.checkpoints is not None and not self.checkpoints.journal.replay.caught_up

    async def _newer_code_handles(self) -> bool:
        instance, catalog = self.instance, self.services.catalog
        if "control" in self.head or instance.actor.blueprint.candidates(self.head["type"]):
            return False
        await catalog.refresh(since=instance.last_read_at)
        declared = catalog.directory.agents.get(instance.agent_id)
        return declared is not None and newer_code_handles(declared, instance.actor.blueprint, self.head)

    def _overruled(self, failure: Failure) -> Finished:
        cancelled = self.head["conv"] in self.services.cancelled
        return failures.overruled(
            failure, self.delivery, self.instance.address, conversation_cancelled=cancelled
        )

    def _answer(self, name: str, body: bytes) -> Effect:
        head, address = self.head, self.instance.address
        return lambda batch: batch.answer(head["reply"], name, body, head, address)

    def _undone(self, result: Finished) -> Finished:
        """The end of a message whose handler has not succeeded."""
        if (checkpoints := self.checkpoints) and checkpoints.journal.stored:
            result.effects += [
                partial(send_compensations, checkpoints.journal.saved_entries()),
                *checkpoints.discard(),
            ]
        return result

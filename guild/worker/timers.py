"""Fires the guild's timers. Every worker tries, and a guard in the commit lets exactly one succeed."""

import asyncio
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import orjson

from guild.core.dialogues import EXPIRY, ROLES, DialogueExpired
from guild.core.durations import milliseconds
from guild.core.envelope import Head
from guild.core.ids import DEFAULT_KEY, derive_id
from guild.core.messages import encode
from guild.core.outcomes import FAILURE
from guild.core.sessions import SessionRecord, other
from guild.core.threads import split_key
from guild.outbound.batch import Batch, Effect, failure_body, new_head
from guild.outbound.clock import Clock
from guild.outbound.declarations import Hosting
from guild.outbound.holdups import holdup
from guild.streams.broker import Broker
from guild.streams.commands.worker_reads import WorkerReads
from guild.streams.shards import Shards, if_reachable
from guild.worker.partitions.commits import Change
from guild.worker.partitions.committer import Committer
from guild.worker.schedules import CronTimer, tick

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_MOST_AT_ONCE = 500
_UNKNOWN_AGAIN_MS = 1000
_EXPLAIN_WITHIN = 0.5


class Timers:
    def __init__(
        self, broker: Broker, shards: Shards, clock: Clock, committer: Committer, log: "FilteringBoundLogger"
    ) -> None:
        self._shards = shards
        self._broker = broker
        self._clock = clock
        self._committer = committer
        self._log = log
        self._first_ms = 0.0
        self._crons: set[CronTimer] = set()
        self._sooner = asyncio.Event()

    def expect(self, due_ms: float) -> None:
        """Look again by this time."""
        if due_ms < self._first_ms or due_ms <= self._clock.now_ms():
            self._first_ms = due_ms
            self._sooner.set()

    def arm(self, hosting: Hosting, start_id: str) -> None:
        """Set an agent's schedules going, and tell it of this start, unless another worker has."""
        agent = hosting.spec.id

        def arm(batch: Batch) -> None:
            for method, handler in hosting.blueprint.scheduled.items():
                if period := handler.mark.period:
                    batch.schedule(
                        f"tick:{agent}.{method}", milliseconds(period), "tick", agent=agent, method=method
                    )
                if handler.mark.crons:
                    self._crons.add(timer := CronTimer(agent, method))
                    timer.arm(handler.mark.crons, self._clock.now_ms(), batch)
                if handler.mark.at_start:
                    field = f"start:{agent}.{method}"
                    with batch.if_different(batch.keys.schedule, field, start_id):
                        batch.put(batch.keys.schedule, field, start_id)
                        head: Head = {
                            **new_head(derive_id(f"{field} {start_id}"), method),
                            "control": "start",
                        }
                        batch.deliver(agent, DEFAULT_KEY, head, b"null")

        if hosting.blueprint.scheduled and self._shards.at(DEFAULT_KEY) is self._broker:
            self._committer.add(Change([arm]))

    async def restore_crons(self) -> None:
        """Make up for the cron timers that workers of format 1 have dropped."""
        if self._crons:
            effects = [await timer.look(self._broker, self._clock.now_ms()) for timer in list(self._crons)]
            await self._committer.commit(Change(effects))

    async def run(self) -> None:
        while True:
            wait = (self._first_ms - self._clock.now_ms()) / 1000
            if wait > 0:
                self._sooner.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(wait, 3600)):
                        await self._sooner.wait()
                continue
            self._first_ms = math.inf
            now_ms, first_ms, due = await self._broker.due_timers(_MOST_AT_ONCE)
            self._clock.set(now_ms, monotonic())
            self._first_ms = min(self._first_ms, first_ms)
            if due:
                effects = [
                    await self._firing(timer_id, due_ms, data, now_ms) for timer_id, due_ms, data in due
                ]
                await self._committer.commit(Change(effects))

    async def _firing(self, timer_id: str, due_ms: int, written: bytes, now_ms: int) -> Effect:
        data = orjson.loads(written or b"{}")
        fire: Callable[[Batch], None]
        match data.get("kind"):
            case "deliver":
                fire = partial(_deliver, timer_id, data)
            case "outcome":
                fire = partial(_give_outcome, await self._explained(data))
            case "limit":
                fire = partial(_wake_line, timer_id)
            case "question":
                fire = partial(_time_out_question, data)
            case "tick":
                fire = partial(_tick, timer_id, data, due_ms)
            case "cron":
                fire = await CronTimer(data["agent"], data["method"]).look(self._broker, now_ms)
            case "session":
                reads = WorkerReads(self._broker)
                record, active = await reads.session_fields(reads.shard, data["session"], "record", "active")
                fire = partial(_expire_session, timer_id, data["session"], record, now_ms - int(active or 0))
            case str():
                # A later release has set it, and one of its workers will fire it.
                fire = partial(Batch.repeat_timer, timer_id=timer_id, period_ms=_UNKNOWN_AGAIN_MS)
            case _:
                self._log.error("Dropped a timer that cannot be read", timer=timer_id)
                fire = partial(Batch.remove_timer, timer_id=timer_id)

        def fire_if_due(batch: Batch) -> None:
            with batch.if_due(timer_id):
                fire(batch)

        return fire_if_due

    async def _explained(self, data: dict[str, Any]) -> dict[str, Any]:
        if "responder" not in data:
            return data
        look = partial(holdup, address=data["responder"], request_id=data["reply"]["id"])
        broker = self._shards.at(data["responder"].partition("/")[2])
        if why := await (
            look(broker) if broker is self._broker else if_reachable(broker, look, _EXPLAIN_WITHIN)
        ):
            waited = orjson.loads(data["body"])["message"]
            data["body"] = failure_body("timeout", f"{waited} {why}").decode()
        return data


def _wake_line(timer_id: str, batch: Batch) -> None:
    batch.remove_timer(timer_id)
    batch.notify(batch.keys.signals, timer_id)


def _deliver(timer_id: str, data: dict[str, Any], batch: Batch) -> None:
    batch.remove_timer(timer_id)
    batch.drop_member(batch.keys.delayed(data["head"]["conv"]), timer_id)
    user, thread = split_key(data["key"])
    # A message for an instance of a deleted thread would bring it back, where `forget` could not find it.
    with batch.if_fits(batch.keys.threads(user), thread, 0) if thread else nullcontext():
        batch.deliver(data["agent"], data["key"], data["head"], data["body"].encode())


def _give_outcome(data: dict[str, Any], batch: Batch) -> None:
    data["reply"]["hops"], data["cause"]["spell"] = 0, data["reply"]["id"]
    batch.answer(data["reply"], data["type"], data["body"].encode(), data["cause"])


def _time_out_question(data: dict[str, Any], batch: Batch) -> None:
    waited = f"Waited {data['timeout'] / 1000:g} s for the user {data['question']['user']!r} to answer."
    batch.close_question(data["question"], FAILURE, failure_body("timeout", waited))


def _tick(timer_id: str, data: dict[str, Any], due_ms: int, batch: Batch) -> None:
    agent, method = data["agent"], data["method"]
    if agent not in batch.directory or not (period := batch.directory[agent].periods.get(method)):
        batch.remove_timer(timer_id)
        return
    batch.repeat_timer(timer_id, milliseconds(period))
    tick(batch, agent, method, due_ms)


def _expire_session(
    timer_id: str, session_id: str, written: bytes | None, idle_ms: int, batch: Batch
) -> None:
    """Moves leave the timer alone. When it finds that there were some, it sets itself again."""
    batch.remove_timer(timer_id)
    if written is None:
        return
    record, key = SessionRecord.model_validate_json(written), batch.keys.session(session_id)
    batch.schedule(timer_id, max(record.idle_ms - idle_ms, 1), "session", session=session_id)
    if idle_ms < record.idle_ms:
        return
    with batch.if_equal(key, "record", written):
        batch.remove_timer(timer_id)
        batch.delete(key)
        batch.delete(batch.keys.moves(session_id))
        name, body = encode(DialogueExpired(session_id=session_id, state=str(record.node)), batch.settings)
        for role in ROLES if record.open else ():
            head = new_head(derive_id(f"{timer_id} {role}"), name, record.user)
            head["sender"] = record.sides[other(role)]
            head["move"] = {
                "session": session_id,
                "dialogue": record.dialogue,
                "edge": EXPIRY,
                "number": record.moves,
                "node": str(record.node),
                "to": role,
            }
            agent, _, instance_key = record.sides[role].partition("/")
            batch.deliver(agent, instance_key, head, body)

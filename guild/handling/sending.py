"""The part of a handler's context that every handler uses: the facts, and the queued sends."""

import asyncio
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING
from uuid import UUID

import orjson

from guild.core.context import Context
from guild.core.directory import Directory, instance_key
from guild.core.durations import Duration, milliseconds
from guild.core.envelope import FORMAT, Head, Reply
from guild.core.errors import (
    Deadlock,
    DefinitionError,
    InvalidValue,
    LimitExceeded,
    NoRoute,
)
from guild.core.ids import (
    AgentId,
    TopicId,
    as_agent_id,
    as_topic_id,
    check_length,
    check_name,
    derive_id,
)
from guild.core.log import get_logger
from guild.core.messages import encode
from guild.core.outcomes import Deferred, Forwarded
from guild.core.settings import MIB, Settings
from guild.handling.dispatch import check_answer
from guild.journal.replay import Entry
from guild.outbound.batch import Batch, Effect, new_head
from guild.outbound.clock import moment

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from guild.handling.run import Run

_MOST_QUEUED_BYTES = 256 * MIB  # A commit must fit in Redis's query buffer.

in_step: ContextVar[str | None] = ContextVar("in_step", default=None)


class SendingContext(Context):
    _uuids = 0

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._head = run.head
        self._settings = run.tenure.settings
        self._unrecorded: list[tuple[int, str, str, bytes, bool]] = []
        self.outbox: list[Effect] = []
        self.next_slot = self._queued_bytes = 0
        self.handed_on = False
        """Whether somebody else is to answer the request."""
        self._slept: str | None = None
        """The timer of the last sleep, from which the conversation's limits count afresh."""

    @property
    def sender(self) -> AgentId | None:
        return AgentId.from_str(self._head["sender"]) if "sender" in self._head else None

    @property
    def topic(self) -> TopicId | None:
        return TopicId.from_str(self._head["topic"]) if "topic" in self._head else None

    @property
    def user_id(self) -> str | None:
        return self._head.get("user")

    @property
    def message_id(self) -> str:
        return self._head["id"]

    @property
    def conversation_id(self) -> str:
        return self._head["conv"]

    @property
    def in_reply_to(self) -> str | None:
        return self._head.get("re")

    @property
    def attempt(self) -> int:
        return self._run.attempt

    @property
    def logger(self) -> "FilteringBoundLogger":
        run = self._run
        return get_logger(
            guild=run.tenure.guild_id, agent=run.instance.address, conversation=self._head["conv"]
        )

    @property
    def settings(self) -> Settings:
        return self._settings

    def now(self) -> datetime:
        run = self._run
        time_ms = run.journal.time_ms if run.journal else run.delivery.arrived_ms + run.tenure.clock.skew_ms
        return moment(time_ms)

    def uuid(self) -> UUID:
        self._uuids += 1
        return self._stable_uuid(f"uuid {self._uuids}")

    def idempotency_key(self, name: str) -> str:
        return str(self._stable_uuid(f"step {name}"))

    def _stable_uuid(self, purpose: str) -> UUID:
        seed = f"{self._run.tenure.guild_id}\n{self._run.instance.address}\n{self._head['id']}\n{purpose}"
        return UUID((derive_id(seed) + derive_id(f"{seed}\n"))[:32], version=4)

    async def directory(self, *, workers: bool = True) -> Directory:
        catalog = self._run.tenure.catalog
        return await catalog.with_workers() if workers else catalog.directory

    # What every send goes through

    def _take_slot(self) -> int:
        """Number a new call. Slots are never reused, so neither are the ids that derive from them."""
        counter = self._run.journal or self
        slot = counter.next_slot
        counter.next_slot += 1
        if slot >= (most := self._settings.max_sends):
            raise LimitExceeded("max_sends", f"The handler made over {most} sends and waits. Split the work.")
        return slot

    def _id_of(self, slot: int) -> str:
        head = self._head
        return derive_id(f"{self._run.instance.address}\n{head['id']}\n{head.get('revived', 0)}\n{slot}")

    def _is_root(self) -> bool:
        if step := in_step.get():
            raise DefinitionError(
                f"The step {step!r} sends or waits, which a replay would skip. Do that after the step."
            )
        return asyncio.current_task(self._run.tenure.loop) is self._run.instance.task

    async def _admit(self, kind: str, target: str, body: bytes) -> tuple[int, bool]:
        """A send's slot, and whether it is new. The caller puts a new one's effect in the outbox."""
        run, root = self._run, self._is_root()
        run.check_alive()
        if run.journal:
            call = Entry(0, kind, target, derive_id(body.decode()), root, lenient=True)
            if sent := await run.journal.replay.claim(call):
                return sent.slot, False
        self._queued_bytes += len(body)
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            raise LimitExceeded("max_sends", "The handler queued over 256 MiB. Call ctx.flush() on the way.")
        slot = self._take_slot()
        self._unrecorded.append((slot, kind, target, body, root))
        return slot, True

    def _child(self, message_id: str, name: str) -> Head:
        """The head of a message that this one causes."""
        head = self._head
        child: Head = {
            "v": FORMAT,
            "id": message_id,
            "type": name,
            "conv": head["conv"],
            "sender": self._run.instance.address,
            "parent": head["id"],
            "hops": 1 if self._slept else head.get("hops", 0) + 1,
        }
        if "user" in head:
            child["user"] = head["user"]
            if "turn" in head:
                child["turn"] = head["turn"]
        if spell := self._slept or head.get("spell"):
            child["spell"] = spell
        if observer := self._run.tenure.observer:
            observer.stamp(child)
        return child

    async def _address(self, to: AgentId | str, on_behalf_of: Deferred | None = None) -> AgentId:
        target, user = as_agent_id(to), on_behalf_of.user_id if on_behalf_of else self._head.get("user")
        catalog = self._run.tenure.catalog
        agent = catalog.directory.agents.get(target.type) or await catalog.agent(target.type)
        key = check_length(instance_key(agent, target.key, user), self._settings.max_key_length)
        return target if key is target.key else AgentId(target.type, key)

    def _check_cycle(self, chain: list[str], target: AgentId) -> None:
        if str(target) in chain:
            cycle = " -> ".join([*chain[chain.index(str(target)) :], str(target)])
            raise Deadlock(
                f"This request would wait for itself: {cycle}. An instance that waits handles nothing "
                "else; use send(reply_to=…), or another key."
            )

    # Sending

    async def send(
        self,
        to: AgentId | str,
        message: object,
        *,
        delay: Duration | None = None,
        reply_to: AgentId | str | None = None,
        timeout: Duration | None = None,
        detach: bool = False,
        on_behalf_of: Deferred | None = None,
    ) -> str:
        name, body = encode(message, self._settings)
        if timeout is not None and reply_to is None:
            raise InvalidValue("timeout= needs reply_to=, which is where the timeout would be reported.")
        delay_ms = 0 if delay is None else milliseconds(delay)
        timeout_ms = None if timeout is None else milliseconds(timeout)
        target = await self._address(to, on_behalf_of)
        answer_to = None if reply_to is None else await self._address(reply_to)
        recipient = str(target)
        slot, new = await self._admit("send", f"{name} to {recipient}", body)
        message_id = self._id_of(slot)
        if new:
            head = self._child(message_id, name)
            if on_behalf_of:
                _act_for(head, on_behalf_of)
                head["stream"] = "user"
            elif detach:
                change_conversation(head, message_id, self.user_id)
            if delay_ms:
                head["hops"], head["spell"] = 0, message_id
            if answer_to:
                head["reply"] = {"id": message_id, "inbox": str(answer_to), "hops": head["hops"]}
            if timeout_ms is not None:
                head["reply"]["timed"], head["ttl"] = True, timeout_ms
                head.setdefault("turn", message_id)

            def send(batch: Batch) -> None:
                if timeout_ms is not None:
                    batch.time_out_later(
                        head["reply"], f"{recipient} to answer {name}", head, delay_ms + timeout_ms
                    )
                batch.deliver_after(target, head, body, delay_ms)

            self.outbox.append(send)
        return message_id

    async def publish(
        self, topic: TopicId | str, message: object, *, on_behalf_of: Deferred | None = None
    ) -> str:
        instance, settings = self._run.instance, self._settings
        name, body = encode(message, settings)
        topic_id = as_topic_id(topic)
        written = check_length(str(topic_id), settings.max_key_length)
        slot, new = await self._admit("publish", f"{name} to {written}", body)
        message_id = self._id_of(slot)
        if new:
            head, publisher = self._child(message_id, name), (instance.host.agent_id, instance.key)
            head["topic"] = written
            if on_behalf_of:
                _act_for(head, on_behalf_of)
            self.outbox.append(
                lambda batch: batch.publish(topic_id.type, topic_id.source, head, body, publisher)
            )
        return message_id

    def route(self, message: object) -> AgentId | TopicId | None:
        run = self._run
        if not run.tenure.worker.spec.routes:
            return None
        route = run.tenure.worker.router.match(run.instance.host.agent_id, *encode(message, self._settings))
        if route is None:
            return None
        return AgentId.from_str(route.to) if route.to else TopicId.from_str(str(route.topic))

    async def emit(self, message: object) -> str:
        destination = self.route(message)
        if destination is None:
            raise NoRoute(
                f"No route takes this {type(message).__name__} from {self._run.instance.host.agent_id!r}. "
                "Add one under `routes`; one with neither `type` nor `when` takes whatever is left."
            )
        if isinstance(destination, TopicId):
            return await self.publish(destination, message)
        return await self.send(destination, message)

    async def forward(self, to: AgentId | str, message: object = None) -> Forwarded:
        run, request = self._run, self._head
        name, body = (
            (request["type"], run.delivery.body) if message is None else encode(message, self._settings)
        )
        target = await self._address(to)
        self._check_cycle(request.get("chain", []), target)
        self._hand_on()
        slot, new = await self._admit("forward", f"{name} to {target}", body)
        if new:
            head = self._child(self._id_of(slot), name)
            for field in ("reply", "chain", "stream"):
                if field in request:
                    head[field] = request[field]
            if "ttl" in request:
                # A timer that may have been paused meanwhile is the only one who knows the deadline.
                may_have_paused = run.journal and request.get("turn") == request.get("reply", {}).get("id")
                head["ttl"] = max(request["ttl"] - (0 if may_have_paused else max(run.age_ms(), 0)), 0)
            self.outbox.append(lambda batch: batch.deliver(target.type, target.key, head, body))
        return Forwarded()

    def _hand_on(self) -> None:
        if self.handed_on and "reply" in self._head:
            raise InvalidValue("A request can be forwarded or deferred only once. Use send() for a copy.")
        self.handed_on = True

    def defer(self) -> Deferred:
        self._hand_on()
        head = self._head
        return Deferred(
            message_id=head["id"],
            conversation_id=head["conv"],
            user_id=head.get("user", ""),
            type=head["type"],
            address=orjson.dumps(head["reply"]).decode() if "reply" in head else "",
        )

    async def reply(self, deferred: Deferred, answer: object) -> None:
        if deferred.address:
            address: Reply = orjson.loads(deferred.address)
            name, body = encode(answer, self._settings, answer=True)
            check_answer(self._run.instance.host.blueprint, deferred.type, name)
            cause = new_head(deferred.message_id, name, deferred.user_id)
            cause["conv"], sender = deferred.conversation_id, self._run.instance.address
            _, new = await self._admit("reply", address["id"], body)
            if new:
                self.outbox.append(lambda batch: batch.answer(address, name, body, cause, sender))

    async def cancel(self, conversation_id: str) -> None:
        check_name(conversation_id, "conversation id")
        _, new = await self._admit("cancel", conversation_id, b"")
        if new:
            self.outbox.append(lambda batch: batch.cancel_conversation(conversation_id))


def change_conversation(head: Head, conversation: str, user: str | None) -> None:
    head["conv"], head["hops"] = conversation, 0
    head.pop("spell", None)
    head.pop("turn", None)
    head.pop("user", None)
    if user:
        head["user"] = user


def _act_for(head: Head, deferred: Deferred) -> None:
    change_conversation(head, deferred.conversation_id, deferred.user_id)
    head["parent"] = deferred.message_id

"""The calls that queue a message for an agent or a topic. It leaves with the next commit."""

from datetime import datetime
from functools import lru_cache
from operator import methodcaller

import orjson

from guild.core.blueprint import Blueprint
from guild.core.durations import Duration, milliseconds, send_time
from guild.core.envelope import Head, Reply, waiting_timers
from guild.core.errors import InvalidValue, NoRoute
from guild.core.ids import AgentId, TopicId, as_topic_id, check_length, check_name
from guild.core.messages import encode
from guild.core.outcomes import Deferred, Forwarded
from guild.handling.dispatch import check_answer
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox, change_conversation, check_cycle
from guild.outbound.batch import Batch, new_head


async def send(
    outbox: Outbox,
    to: AgentId | str,
    message: object,
    delay: Duration | None = None,
    reply_to: AgentId | str | None = None,
    timeout: Duration | None = None,
    detach: bool = False,
    on_behalf_of: Deferred | None = None,
    at: datetime | None = None,
) -> str:
    name, body = encode(message, outbox.settings)
    if timeout is not None and reply_to is None:
        raise InvalidValue("timeout= needs reply_to=, which is where the timeout would be reported.")
    delay_ms = 0 if delay is None else milliseconds(delay)
    at_ms = None if at is None else send_time(at, delay)
    clock = outbox.services.clock  # If the effect referred to its outbox, the two would form a cycle.
    if at_ms is not None:
        delay_ms = max(at_ms - clock.now_ms(), 0)
    timeout_ms = None if timeout is None else milliseconds(timeout)
    target = await outbox.resolve(to, on_behalf_of)
    answer_to = None if reply_to is None else await outbox.resolve(reply_to)
    recipient = str(target)
    slot, new = outbox.admit("send", f"{name} to {recipient}", body)
    message_id = outbox.id_of(slot)
    if new:
        head = outbox.child_head(message_id, name)
        if on_behalf_of:
            _act_for(head, on_behalf_of)
            head["stream"] = "user"
        elif detach:
            change_conversation(head, message_id, head.get("user"), head.get("thread"))
        if delay_ms:
            head["hops"], head["spell"] = 0, message_id
        if answer_to:
            head["reply"] = {"id": message_id, "inbox": str(answer_to), "hops": head["hops"]}
        if timeout_ms is not None:
            head["reply"]["timed"], head["ttl"] = True, timeout_ms
            head.setdefault("turn", message_id)

        def deliver(batch: Batch) -> None:
            if timeout_ms is not None:
                awaited = f"{recipient} to answer {name}"
                left_ms = delay_ms if at_ms is None else max(at_ms - clock.now_ms(), 0)
                batch.time_out_later(head["reply"], awaited, head, left_ms + timeout_ms, recipient)
            batch.deliver_after(target, head, body, delay_ms, at_ms)

        outbox.effects.append(deliver)
        if detach or delay_ms:
            await _wait_for_room(outbox, target)
    return message_id


async def _wait_for_room(outbox: Outbox, to: AgentId) -> None:
    """Keep the handler, and so its commit, waiting while the recipient's backlog is full.

    An agent must be able to work off its own backlog. So a message may put one more in its own place, and one
    from outside may add any number.
    """
    backlogs, agent = outbox.services.backlogs, outbox.services.catalog.directory[to.type]
    if to.type == outbox.address.partition("/")[0]:
        outbox.own_work += 1
        if outbox.own_work == 1 or "sender" not in outbox.head:
            return
    if backlogs and not agent.proxy:
        await backlogs.make_room(agent, to.key)


def publish(
    outbox: Outbox, topic: TopicId | str, message: object, on_behalf_of: Deferred | None = None
) -> str:
    name, body = encode(message, outbox.settings)
    topic_id, written = _parse_topic(
        topic if isinstance(topic, str) else str(as_topic_id(topic)), outbox.settings.max_key_length
    )
    slot, new = outbox.admit("publish", f"{name} to {written}", body)
    message_id = outbox.id_of(slot)
    if new:
        head = outbox.child_head(message_id, name)
        head["topic"] = written
        if on_behalf_of:
            _act_for(head, on_behalf_of)
        outbox.effects.append(
            methodcaller("publish", topic_id.type, topic_id.source, head, body, outbox.address)
        )
    return message_id


@lru_cache(maxsize=4096)
def _parse_topic(topic: str, max_length: int) -> tuple[TopicId, str]:
    topic_id = as_topic_id(topic)
    return topic_id, check_length(str(topic_id), max_length)


def route(outbox: Outbox, agent_id: str, message: object) -> AgentId | TopicId | None:
    router = outbox.services.router
    found = router.match(agent_id, *encode(message, outbox.settings)) if router else None
    if found is None:
        return None
    return AgentId.from_str(found.to) if found.to else TopicId.from_str(str(found.topic))


async def emit(outbox: Outbox, agent_id: str, message: object) -> str:
    destination = route(outbox, agent_id, message)
    if destination is None:
        raise NoRoute(
            f"No route takes this {type(message).__name__} from {agent_id!r}. "
            "Add one under `routes`; one with neither `type` nor `when` takes whatever is left."
        )
    if isinstance(destination, TopicId):
        return publish(outbox, destination, message)
    return await send(outbox, destination, message)


async def forward(outbox: Outbox, delivery: Delivery, to: AgentId | str, message: object) -> Forwarded:
    request = delivery.head
    name, body = (request["type"], delivery.body) if message is None else encode(message, outbox.settings)
    target = await outbox.resolve(to)
    check_cycle(outbox, request.get("chain", []), target, name)
    _hand_on(outbox)
    slot, new = outbox.admit("forward", f"{name} to {target}", body)
    if new:
        head = outbox.child_head(outbox.id_of(slot), name)
        for field in ("reply", "chain", "outer", "pauses", "stream"):
            if field in request:
                head[field] = request[field]
        if "ttl" in request:
            # If the request's timer may have been paused meanwhile, only that timer knows the deadline.
            is_turn = request.get("turn") == request.get("reply", {}).get("id")
            pausable = is_turn or ((outbox.pauses or "pauses" in request) and waiting_timers(request))
            may_have_paused = outbox.journal and pausable
            used_ms = 0 if may_have_paused else max(delivery.age_ms(outbox.services.clock), 0)
            head["ttl"] = max(request["ttl"] - used_ms, 0)
        outbox.effects.append(lambda batch: batch.deliver(target.type, target.key, head, body))
    return Forwarded()


def defer(outbox: Outbox) -> Deferred:
    _hand_on(outbox)
    head = outbox.head
    return Deferred(
        message_id=head["id"],
        conversation_id=head["conv"],
        user_id=head.get("user", ""),
        thread_id=head.get("thread", ""),
        type=head["type"],
        address=orjson.dumps(head["reply"]).decode() if "reply" in head else "",
    )


def reply(outbox: Outbox, blueprint: Blueprint, deferred: Deferred, answer: object) -> None:
    if deferred.address:
        address: Reply = orjson.loads(deferred.address)
        name, body = encode(answer, outbox.settings, answer=True)
        check_answer(blueprint, deferred.type, name)
        cause = new_head(deferred.message_id, name, deferred.user_id, deferred.thread_id)
        cause["conv"], sender = deferred.conversation_id, outbox.address
        _, new = outbox.admit("reply", address["id"], body)
        if new:
            outbox.effects.append(lambda batch: batch.answer(address, name, body, cause, sender))


def cancel(outbox: Outbox, conversation_id: str) -> None:
    check_name(conversation_id, "conversation id")
    _, new = outbox.admit("cancel", conversation_id, b"")
    if new:
        outbox.effects.append(lambda batch: batch.cancel_conversation(conversation_id))


def _hand_on(outbox: Outbox) -> None:
    if outbox.handed_on and "reply" in outbox.head:
        raise InvalidValue("A request can be forwarded or deferred only once. Use send() for a copy.")
    outbox.handed_on = True


def _act_for(head: Head, deferred: Deferred) -> None:
    change_conversation(head, deferred.conversation_id, deferred.user_id, deferred.thread_id)
    head["parent"] = deferred.message_id

"""An agent's `signals`: messages that no handler takes, which the instance keeps for a later `wait_for`.

One that is still in the mailbox when its `wait_for` comes is taken from there, and is never kept.
"""

from functools import partial

import orjson

from guild.core.errors import InvalidMessage
from guild.core.messages import decode
from guild.handling import failures
from guild.handling.dispatch import Unhandled
from guild.handling.interfaces import InstanceAccess, Services
from guild.handling.mailbox import Delivery
from guild.handling.results import Finished
from guild.outbound.batch import Batch, Effect
from guild.streams.broker import entry_order


def is_signal(error: Unhandled, delivery: Delivery, instance: InstanceAccess) -> bool:
    one_way = delivery.head.keys().isdisjoint(("reply", "move", "control"))
    return (
        one_way and error.reason == "no_handler" and delivery.head["type"] in instance.actor.blueprint.signals
    )


async def keep(delivery: Delivery, instance: InstanceAccess, services: Services) -> Finished:
    name, most = delivery.head["type"], services.settings.max_signals
    give_up = partial(failures.give_up, delivery=delivery, address=instance.address, log=services.log)
    try:
        decode(instance.actor.blueprint.signals[name], name, delivery.body)
    except InvalidMessage as error:
        return give_up(Unhandled(str(error)), "invalid")
    await instance.changes.drain()
    if await services.reads.count_early(instance.agent_id, instance.key) >= most:
        text = f"{instance.address} has {most} signals that no wait_for took. See settings.max_signals."
        return give_up(Unhandled(text), "no_handler")
    record = orjson.dumps(delivery.head) + b"\n" + delivery.body

    def store(batch: Batch) -> None:
        batch.put(_stored(delivery, instance, batch), delivery.entry_id, record)
        batch.size += len(record)

    return Finished("ok", [store])


async def read_kept(instance: InstanceAccess, services: Services) -> list[Delivery]:
    """Oldest first. None can be added while a handler of the instance is unfinished."""
    await instance.changes.drain()
    stored, kept = await services.reads.early(instance.agent_id, instance.key), []
    for entry_id in sorted(stored, key=entry_order):
        head, _, body = stored[entry_id].partition(b"\n")
        kept.append(Delivery(entry_id, instance.key, orjson.loads(head), body))
    return kept


def take(signal: Delivery, instance: InstanceAccess) -> Effect:
    signal.finished = True
    return lambda batch: batch.drop(_stored(signal, instance, batch), signal.entry_id)


def _stored(signal: Delivery, instance: InstanceAccess, batch: Batch) -> str:
    return batch.keys.early(instance.agent_id, signal.key)

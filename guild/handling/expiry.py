"""An agent's `state_ttl`. Each message that an instance finishes sets that instance's timer anew.

The timer sends a notice through the inbox, so the instance's own worker decides, in turn. The notice is a
tick of a method that no class can have, which a worker of format 1 passes over.
"""

import orjson

from guild.core.durations import milliseconds
from guild.core.envelope import Head
from guild.core.ids import derive_id
from guild.handling.interfaces import InstanceAccess, Services
from guild.handling.mailbox import Delivery
from guild.handling.results import FORGOTTEN, Finished
from guild.outbound.batch import Batch, Effect, new_head
from guild.outbound.removal import expiry_timer

EXPIRE = "guild.Expire"


def is_notice(head: Head) -> bool:
    return "control" in head and head["type"] == EXPIRE


def renew(agent: str, after: Delivery, state: bytes | None, ttl: float, idle_ms: int = 0) -> Effect:
    """Set the timer of an instance that has this state, and has been idle for `idle_ms` already."""
    key, ttl_ms = after.key, milliseconds(ttl)
    timer_id = expiry_timer(agent, key)
    head: Head = {**new_head(derive_id(f"{timer_id} {after.head['id']}"), EXPIRE), "control": "tick"}
    body = orjson.dumps({"idle_ms": ttl_ms, "state": _digest(state)}).decode()

    def set_anew(batch: Batch) -> None:
        batch.remove_timer(timer_id)
        batch.schedule(timer_id, ttl_ms - idle_ms, "deliver", agent=agent, key=key, head=head, body=body)

    return set_anew


async def judge(notice: Delivery, instance: InstanceAccess, services: Services) -> Finished:
    """Remove the instance, unless it was used after the notice's timer was set, or may now stay longer."""
    actor, agent, body = instance.actor, instance.agent_id, orjson.loads(notice.body)
    await instance.changes.drain()
    if not actor.state_ttl or await services.reads.has_timer(expiry_timer(agent, notice.key)):
        return Finished("skipped", [])
    # A worker whose guild file has no `state_ttl` changes the state and leaves the timer alone.
    idle_ms = body["idle_ms"] if actor.good is None or body["state"] == _digest(actor.good) else 0
    if idle_ms < milliseconds(actor.state_ttl):
        return Finished("skipped", [renew(agent, notice, actor.good, actor.state_ttl, idle_ms)])
    return Finished("ok", [], FORGOTTEN)


def _digest(state: bytes | None) -> str:
    return derive_id((state or b"").decode(errors="replace"))

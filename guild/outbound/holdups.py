"""Explains a request's timeout by what its responder is waiting for."""

import orjson

from guild.streams.broker import Broker
from guild.streams.commands import instances


async def holdup(broker: Broker, address: str, request_id: str) -> str | None:
    """A sentence or two about the waiting handler at this instance, if it has one."""
    if not (stored := await instances.wait_at(broker, address)):
        return None
    record = orjson.loads(stored)
    if "mismatch" in record:
        return f"{address} has a parked {record['type']}, and handles nothing else. `guild status` says why."
    if record["message"] == request_id:
        calls = ", ".join(f"{wait['kind']}({wait['target']})" for wait in record["waits"])
        return f"Its handler is waiting in {calls}."
    calls = ", ".join(_anonymous(wait["kind"], wait["target"]) for wait in record["waits"])
    return (
        f"{address} is waiting in {calls} for an earlier {record['type']}. "
        "Until that ends, it answers only a @query."
    )


def _anonymous(kind: str, target: str) -> str:
    """A call that may be for another user. Its user, its key and its step's name can each say who that is."""
    return f"{kind}({target.partition('/')[0]})" if kind in ("wait_for", "limit", "ask") else kind

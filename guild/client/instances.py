"""Lists an agent's instances, and replaces or removes the state of one."""

from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import product
from typing import Any, Literal

from guild.client.connection import Connection
from guild.client.requests import Request
from guild.core.codec import codec_for
from guild.core.envelope import FORMAT
from guild.core.errors import AskTimeout, InvalidValue
from guild.core.ids import AgentId, check_text
from guild.core.messages import RawMessage, is_message_class
from guild.streams.commands import instances


async def with_state(
    connection: Connection, agent_id: str, prefix: str, shards: Sequence[Connection] = ()
) -> AsyncIterator[AgentId]:
    """In these shards, or else in all."""
    if prefix != "":
        check_text(prefix, "prefix")
    agent = await connection.stored_agent(agent_id)
    for shard, partition in product(shards or connection.shards, range(agent.partitions)):
        async for key in instances.keys_with_state(shard.broker, agent.id, partition, prefix):
            yield AgentId(agent.id, key)


async def set_state(connection: Connection, to: AgentId, state: object, timeout: float) -> None:
    if is_message_class(type(state)):
        state = codec_for(Any).load(codec_for(type(state), "state").dump(state, connection.settings))
    if not isinstance(state, Mapping):
        raise InvalidValue(
            f"A state is a pydantic model, a dataclass or a dict, not {type(state).__name__}. "
            "To remove a state, use delete()."
        )
    await _in_turn(connection, to, "set_state", RawMessage("guild.SetState", dict(state)), timeout)


async def delete(connection: Connection, to: AgentId, timeout: float) -> None:
    await _in_turn(connection, to, "delete", RawMessage("guild.Delete", None), timeout)


async def _in_turn(
    connection: Connection,
    to: AgentId,
    control: Literal["set_state", "delete"],
    message: RawMessage,
    timeout: float,
) -> None:
    """Ask the instance's worker to make the change, since it may cache the state."""
    connection = connection.at(to.key)
    directory = await connection.catalog.with_workers()
    hosts = [worker for worker in directory.workers if to.type in worker.agents]
    if older := [worker.id for worker in hosts if worker.format < FORMAT]:
        raise InvalidValue(
            f"The workers {', '.join(older)} run an older release, which cannot set or delete a state. "
            "Finish the upgrade first."
        )
    identity, head, deliver = connection.address(to, message, None)
    head["v"], head["control"], head["ttl"] = FORMAT, control, int(timeout * 1000)
    try:
        await Request(connection, identity, head, deliver, to=to, timeout=timeout).result(None)
    except AskTimeout:
        why = (
            "It is busy with an earlier message, or waits in one. `guild status` says which"
            if hosts
            else f"No worker hosts {to.type}. Start one with `guild run`"
        )
        raise AskTimeout(
            f"Waited {timeout:g} s for a turn at {to}, and the change will not start later. {why}."
        ) from None

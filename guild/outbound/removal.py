"""Removes what a guild stores for one instance."""

from guild.core.directory import AgentInfo
from guild.core.ids import derive_id
from guild.outbound.batch import Batch


def remove_instance(
    agent: str, partition: int, key: str, batch: Batch, info: AgentInfo | None = None
) -> None:
    """Every way to remove an instance comes here: `forget`, `delete`, `delete_self` and `state_ttl`.

    A worker calls it for each change whose state is `FORGOTTEN`, after that change's own effects.
    `info` is for an agent that the directory no longer has.
    """
    batch.drop(batch.keys.state(agent, partition), key)
    batch.drop(batch.keys.waiting_at, f"{agent}/{key}")
    batch.delete(batch.keys.early(agent, key))
    info = info or batch.directory.agents.get(agent)
    for name in info.maps if info else ():
        batch.delete(batch.keys.state_map(agent, key, name))
    batch.remove_timer(expiry_timer(agent, key))


def expiry_timer(agent: str, key: str) -> str:
    """The id of the timer that holds an instance's `state_ttl`."""
    return f"expire:{derive_id(f'{agent}/{key}')}"

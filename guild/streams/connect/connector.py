"""Finds the primary that holds a guild, and opens connections to it."""

from copy import copy

from guild.core.errors import BrokerError
from guild.streams.connect.cluster import ClusterMap
from guild.streams.connect.dialing import dial
from guild.streams.connect.refusals import Rejection, explain
from guild.streams.connect.sentinels import SentinelWatch
from guild.streams.connect.urls import Address, Location
from guild.streams.keys import slot_of
from guild.streams.wire import Command, ReplyError, SocketWire, Wire


class Connector:
    """Opens connections to a guild's primary. Threads can share it."""

    def __init__(self, location: Location, key_prefix: str) -> None:
        self.location = location
        self._key_prefix = key_prefix
        self._cluster = ClusterMap(location) if location.kind == "cluster" else None
        self._sentinels = SentinelWatch(location) if location.kind == "sentinel" else None
        self._memory = None
        if location.kind == "memory":
            from guild.streams.memory import MemoryServer

            self._memory = MemoryServer.named(location.name)

    def for_shard(self, key_prefix: str) -> "Connector":
        """The connector for another of the guild's shards. It closes with this one."""
        if not self._cluster:
            return self
        other = copy(self)
        other._key_prefix = key_prefix
        return other

    def close(self) -> None:
        self._memory = None
        if self._sentinels:
            self._sentinels.close()

    async def connect(self, timeout: float) -> tuple[Wire, str | None]:
        """Open a connection, and return it with the server's identity. Raises `OSError` if that fails.

        The identity changes whenever the server may have lost writes. It is None if the server refuses to
        give it.
        """
        if self.location.kind == "memory":
            if self._memory is None:
                raise BrokerError("The guild is closed.")
            return self._memory.connect(), "memory"
        if self._cluster:
            node = await self._cluster.primary(slot_of(self._key_prefix.partition("{")[2][:-2]), timeout)
            return await self._open(node.address, timeout, node.hostname)
        if not self._sentinels:
            return await self._open(next(iter(self.location.addresses), self.location.name), timeout)
        address = await self._sentinels.primary()
        try:
            wire, identity = await self._open(address, timeout)
        except OSError:
            self._sentinels.doubt()
            raise
        self._sentinels.guard(wire, address)
        return wire, identity

    async def _open(
        self, address: Address | str, timeout: float, name: str = ""
    ) -> tuple[SocketWire, str | None]:
        location = self.location
        commands: list[Command] = [("INFO", "server"), ("INFO", "replication")]
        if location.client_name:
            commands.append(("CLIENT", "SETNAME", location.client_name))
        if location.db:
            commands.append(("SELECT", location.db))
        wire, replies = await dial(address, location.access, commands, timeout, name=name)
        info = parse_info(b"".join(part for part in replies[:2] if isinstance(part, bytes)))
        if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
            problem = "is a sentinel. Use a URL such as redis+sentinel://host:26379/name."
        elif location.db and isinstance(replies[-1], ReplyError):
            problem = f"refused database {location.db}: {explain(replies[-1])}"
        elif info.get("role", "master") != "master":
            problem = "is a replica. Use the primary's address, or wait for the failover to end."
        else:
            return wire, f"{info['run_id']} {info.get('master_replid')}" if "run_id" in info else None
        wire.close()
        raise Rejection(problem)


def parse_info(reply: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: value for name, colon, value in lines if colon}

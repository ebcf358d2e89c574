"""Finds the primary that holds a guild, and opens connections to it."""

import asyncio
import ssl
from binascii import crc_hqx
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from guild.core.errors import BrokerError, InvalidValue
from guild.streams.urls import Address, Location
from guild.streams.wire import Command, ReplyError, SocketWire, Wire

_SLOTS = 16384
_SEED_TIMEOUT = 1.0


class LoginRefused(ConnectionError):
    pass


class Connector:
    """Opens connections to a guild's primary. It keeps none, so threads can share it."""

    def __init__(self, location: Location, key_prefix: str) -> None:
        self.location = location
        self._slot = crc_hqx(key_prefix.partition("{")[2].partition("}")[0].encode(), 0) % _SLOTS
        self._seeds = location.addresses
        self._memory = None
        if location.kind == "memory":
            from guild.streams.memory import MemoryServer

            self._memory = MemoryServer.named(location.name)

    def close(self) -> None:
        self._memory = None

    async def connect(self, timeout: float) -> tuple[Wire, str | None]:
        """Open a connection, and return it with the server's identity. Raises `OSError` if that fails.

        The identity changes whenever the server may have lost writes. It is None if the server refuses to
        give it.
        """
        location = self.location
        if location.kind == "memory":
            if self._memory is None:
                raise BrokerError("The guild is closed.")
            return self._memory.connect(), "memory"
        address = await self._find_primary(timeout) if location.kind in ("sentinel", "cluster") else None
        wire = await self._open(address or next(iter(location.addresses), None), timeout)
        try:
            select: list[Command] = [("SELECT", location.db)] if location.db else []
            *chosen, server, replication = await _ask(
                wire, location.login, [*select, ("INFO", "server"), ("INFO", "replication")], timeout
            )
            if chosen and isinstance(chosen[0], ReplyError):
                raise ConnectionError(f"it refused database {location.db}: {chosen[0]}")
            info = parse_info(b"".join(part for part in (server, replication) if isinstance(part, bytes)))
            if info.get("role", "master") != "master":
                raise ConnectionError("it is a replica; use the primary's address")
        except BaseException:
            wire.close()
            raise
        return wire, f"{info['run_id']} {info.get('master_replid')}" if "run_id" in info else None

    async def _open(self, address: Address | None, timeout: float) -> SocketWire:
        loop, tls = asyncio.get_running_loop(), self._tls
        async with asyncio.timeout(timeout):
            if address is None:
                return (await loop.create_unix_connection(SocketWire, self.location.name))[1]
            return (await loop.create_connection(SocketWire, *address, ssl=tls))[1]

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        if (options := self.location.tls) is None:
            return None
        context, checks = ssl.create_default_context(), options.get("ssl_cert_reqs", "required")
        context.check_hostname = options["ssl_check_hostname"] and checks != "none"
        context.verify_mode = ssl.VerifyMode[f"CERT_{checks.upper()}"]
        try:
            if "ssl_ca_certs" in options:
                context.load_verify_locations(options["ssl_ca_certs"])
            if "ssl_certfile" in options:
                context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
        except (OSError, ValueError) as error:
            raise InvalidValue(
                f"A certificate or key that the Redis URL names cannot be read: {error}."
            ) from None
        return context

    async def _find_primary(self, timeout: float) -> Address:
        failure, timeout = OSError("there is no address to ask"), min(timeout, _SEED_TIMEOUT)
        ask = self._ask_sentinel if self.location.kind == "sentinel" else self._ask_node
        for seed in self._seeds:
            # Whatever happens, ask another one next time: this one's view may be out of date.
            self._seeds = (*(other for other in self._seeds if other != seed), seed)
            try:
                with closing(await self._open(seed, timeout)) as wire:
                    return await ask(wire, seed, timeout)
            except OSError as error:
                failure = error
        raise failure

    async def _ask_sentinel(self, wire: Wire, seed: Address, timeout: float) -> Address:
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.location.name)
        (found,) = await _ask(wire, self.location.sentinel_login, [question], timeout)
        if not found or isinstance(found, ReplyError):
            raise ConnectionError(found or f"the sentinels know no service named {self.location.name!r}")
        return found[0].decode(), int(found[1])

    async def _ask_node(self, wire: Wire, seed: Address, timeout: float) -> Address:
        (shards,) = await _ask(wire, self.location.login, [("CLUSTER", "SLOTS")], timeout)
        if isinstance(shards, ReplyError):
            raise ConnectionError(shards)
        for first, last, *nodes in shards:
            if first <= self._slot <= last:
                shard = [((node[0] or b"").decode() or seed[0], int(node[1])) for node in nodes]
                self._seeds = tuple(dict.fromkeys([*self._seeds, *shard]))
                return shard[0]
        raise ConnectionError(f"no node of the Cluster serves slot {self._slot}")


def parse_info(reply: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: value for name, colon, value in lines if colon}


async def _ask(wire: Wire, login: Mapping[str, str], commands: list[Command], timeout: float) -> list[Any]:
    """Log in, and then run the commands.

    AUTH is sent apart, because Redis quotes an unknown command in its error, and that would show the
    password.
    """
    if login:
        user = [login["username"]] if "username" in login else []
        (reply,) = await wire.exchange([("AUTH", *user, login.get("password", ""))], timeout)
        if isinstance(reply, ReplyError):
            raise LoginRefused("it has no AUTH command" if "unknown command" in str(reply) else reply)
    replies = await wire.exchange(commands, timeout)
    if isinstance(replies[0], ReplyError) and replies[0].code == "NOAUTH":
        raise LoginRefused(replies[0])
    return replies

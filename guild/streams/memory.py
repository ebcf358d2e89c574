"""`memory://`: fakeredis runs the same commands and scripts in this process, and keeps nothing."""

import asyncio
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from fakeredis import FakeAsyncRedisConnection, FakeServer
from redis import exceptions

from guild.streams.wire import Command, ReplyError, pack

_servers: WeakValueDictionary[str, "MemoryServer"] = WeakValueDictionary()


class MemoryServer:
    """An in-memory server, which all guilds with the same URL share until the last one closes."""

    def __init__(self) -> None:
        self._server = FakeServer()

    @staticmethod
    def named(name: str) -> "MemoryServer":
        return _servers.setdefault(name, MemoryServer())

    def connect(self) -> "MemoryWire":
        return MemoryWire(
            FakeAsyncRedisConnection(server=self._server, protocol=2, socket_timeout=None, driver_info=None)
        )


class MemoryWire:
    def __init__(self, connection: FakeAsyncRedisConnection) -> None:
        self._connection = connection

    async def exchange(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        await asyncio.sleep(0)  # As a socket would, so that no loop of calls can starve the others.
        await self._connection.send_packed_command(pack(commands), check_health=False)
        return [await self._read() for _ in commands]

    def close(self) -> None:
        """Do nothing, since an in-memory connection holds no socket."""

    async def _read(self) -> Any:
        try:
            return await self._connection.read_response()
        except exceptions.NoScriptError as error:
            return ReplyError(f"NOSCRIPT {error}")
        except exceptions.ResponseError as error:
            return ReplyError(f"ERR {error}")

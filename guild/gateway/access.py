"""The gateway's connection to its guild, which finds out quickly when Redis is unreachable."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from guild.api.guild import Guild
from guild.api.operations import declared_doors, spec_of
from guild.core.directory import Directory
from guild.core.errors import GuildError
from guild.core.log import get_logger
from guild.gateway.problems import unavailable
from guild.spec.gateway import GatewaySpec


class Access:
    """Holds the guild, and opens it at first use, because a mounted app gets no lifespan events."""

    def __init__(self, guild: Guild, *, owned: bool, timeout: float) -> None:
        """A guild that is not `owned` is opened and closed by the host application."""
        self.guild = guild
        self._unopened = owned
        self._timeout = timeout
        self._exits = AsyncExitStack()
        self._probe: asyncio.Task[Directory | None] | None = None
        self._deadline = 0.0
        self._away = False
        self._declared: dict[str, Any] = {}
        self._doors = GatewaySpec()

    async def open(self) -> None:
        if self._unopened:
            await self._exits.enter_async_context(self.guild)
            self._unopened = False

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        await self._exits.aclose()

    async def reach(self) -> Directory:
        """The directory, fresh from Redis, or a 503.

        The guild's own calls ride out a failover, for `settings.send_timeout`, and a write that is given
        up halfway may still happen. So each request first waits for this read. Callers share it and its
        deadline: while it is overdue, they are turned away at once.
        """
        loop = asyncio.get_running_loop()
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._read(), name="guild-gateway-probe")
            self._deadline = loop.time() + self._timeout
        probe = self._probe
        await asyncio.wait([probe], timeout=max(self._deadline - loop.time(), 0))
        if not probe.done() or probe.cancelled() or (directory := probe.result()) is None:
            raise unavailable()
        return directory

    async def doors(self) -> GatewaySpec:
        """The `gateway` section of this gateway's guild file, or else the one that the workers declared."""
        if spec := spec_of(self.guild):
            return spec.gateway
        await self.reach()
        if (declared := declared_doors(self.guild)) != self._declared:
            self._declared, self._doors = declared, GatewaySpec.model_validate(declared, extra="ignore")
        return self._doors

    async def _read(self) -> Directory | None:
        try:
            await self.open()
            directory = await self.guild.directory()
        except GuildError as error:
            if not self._away:
                get_logger().warning("The gateway answers 503 until it reaches the guild", why=str(error))
            self._away = True
            return None
        self._away = False
        return directory

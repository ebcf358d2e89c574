"""Mounts the doors that need a protocol's SDK, which is imported only if the guild file opens that door.

A gateway that knows only its guild's id learns the file's `gateway` section from Redis, and a deploy can
change it. So each door's paths are always routed, and each request asks whether the door is open.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from guild.core.extras import install_hint
from guild.gateway.caller import Gateway
from guild.gateway.problems import Rejected
from guild.spec.gateway import GatewaySpec

Serve = Callable[[Gateway], AbstractAsyncContextManager[ASGIApp]]


@dataclass(frozen=True, slots=True)
class Door:
    key: str
    """The key under `gateway` that opens it."""
    module: str
    """In this package. Its `serve` is a `Serve`, whose app gets the requests with their paths unchanged.

    That app signs its callers in. A `GuildError` that it raises is answered as on any other route.
    """
    extra: str
    paths: tuple[str, ...]

    def is_open(self, spec: GatewaySpec) -> bool:
        return bool(getattr(spec, self.key))

    def load(self) -> Serve:
        try:
            serve: Serve = import_module(f"{__package__}.{self.module}").serve
        except ModuleNotFoundError as error:
            detail = f"gateway.{self.key} needs {error.name}. Install it with: {install_hint(self.extra)}"
            raise Rejected(501, "not_installed", detail) from None
        return serve


DOORS = (
    Door("mcp_tools", "mcp", "mcp", ("/mcp",)),
    Door("a2a", "a2a", "a2a", ("/a2a", "/a2a/", "/.well-known/agent-card.json")),
    Door("ag_ui", "ag_ui", "ag-ui", ("/agui",)),
)


def check_installed(spec: GatewaySpec) -> None:
    """Raise, with the command that installs it, if an open door lacks its SDK."""
    for door in DOORS:
        if door.is_open(spec):
            door.load()


class MountedDoor:
    """One door of one gateway. It starts at its first request, because a mounted app gets no lifespan."""

    def __init__(self, door: Door, gateway: Gateway) -> None:
        self._door = door
        self._gateway = gateway
        self._serving: asyncio.Task[None] | None = None
        self._app: asyncio.Future[ASGIApp]

    def routes(self) -> list[Route]:
        return [Route(path, self, include_in_schema=False) for path in self._door.paths]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._door.is_open(await self._gateway.access.doors()):
            detail = f"This door is shut. `gateway.{self._door.key}` in the guild file opens it."
            raise Rejected(404, "not_found", detail)
        if self._serving is None or self._serving.done():
            self._app = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._serve(self._door.load()), name="guild-gateway-door")
        started, serving = self._app, self._serving
        if not started.done():
            either: list[asyncio.Future[Any]] = [started, serving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
        await started.result()(scope, receive, send)

    async def _serve(self, serve: Serve) -> None:
        """An SDK's task group must be entered and left in one task, so the door has a task of its own."""
        async with serve(self._gateway) as app:
            self._app.set_result(app)
            await asyncio.Event().wait()

    async def close(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])

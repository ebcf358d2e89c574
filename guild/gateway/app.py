"""Puts the gateway together."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from guild.api.guild import Guild
from guild.api.operations import spec_of
from guild.client.locator import GuildSource
from guild.core.errors import GuildError, InvalidValue
from guild.gateway import console, metrics, pages, rest, websocket
from guild.gateway.access import Access
from guild.gateway.caller import Gateway
from guild.gateway.doors import openapi, services, webhooks
from guild.gateway.doors.mounting import DOORS, MountedDoor, check_installed
from guild.gateway.guard import Guard
from guild.gateway.identity import Identify, choose_sign_in
from guild.gateway.limits import Limits, Rates, Sockets
from guild.gateway.problems import problem_for, response_for
from guild.gateway.sse import is_event_source, reconnect_later

# A router that shows more than one user's data takes `dependencies=[Depends(require_operator)]`.
_ROUTERS = (
    pages.router,
    rest.router,
    websocket.router,
    console.router,
    metrics.router,
    services.router,
    webhooks.router,
    openapi.router,
)


def create_app(
    guild: Guild | GuildSource,
    url: str | None = None,
    *,
    secret: str | None = None,
    identify: Identify | None = None,
    limits: Limits | None = None,
    allowed_origins: Iterable[str] = (),
) -> FastAPI:
    """The gateway as an ASGI app, to serve or to mount.

    `guild` is a `Guild` that the caller opens and closes, or a spec, file or id to connect to at first use.
    The user is whoever `identify` names for a request or socket, else the subject of a token signed with
    `secret` or `GUILD_JWT_SECRET`, or by the provider at `GUILD_JWKS_URL`. With none of these, only this
    machine is served, and picks its user. Pages at `allowed_origins` may call the gateway from a browser.
    """
    if isinstance(guild, Guild) and url:
        raise InvalidValue("This Guild has its URL already. Leave `url` out, or pass the guild's file or id.")
    limits, origins = limits or Limits(), [_check_origin(origin) for origin in allowed_origins]
    client = guild if isinstance(guild, Guild) else Guild.connect(guild, url)
    access = Access(client, owned=client is not guild, timeout=limits.ready_timeout)
    sign_in = choose_sign_in(secret, identify)
    gateway = Gateway(access, sign_in, limits, Rates(limits), Sockets(limits))
    doors = [MountedDoor(door, gateway) for door in DOORS]
    if spec := spec_of(client):
        check_installed(spec.gateway)
        webhooks.warn_of_bad_secrets(spec.gateway)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for door in doors:
                await door.close()
            await access.close()

    app = FastAPI(
        title=f"Guild gateway: {client.id}",
        version="1",
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        # `doors.openapi` serves the description. FastAPI's pages for it load scripts from other hosts.
        openapi_url=None,
    )
    app.state.gateway = gateway
    # These are counted apart from users, because a user may have any name.
    app.state.service_rates, app.state.webhook_rates = Rates(limits), Rates(limits)
    for router in _ROUTERS:
        app.include_router(router)
    for door in doors:
        app.router.routes.extend(door.routes())
    app.mount("/static", StaticFiles(directory=pages.STATIC))
    for error in (GuildError, HTTPException, RequestValidationError):
        app.add_exception_handler(error, _answer_error)
    app.add_middleware(Guard, sign_in=sign_in.kind, origins=origins, max_body_bytes=limits.max_body_bytes)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "PATCH", "DELETE"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["Retry-After", services.TYPE_HEADER],
        )
    return app


async def _answer_error(connection: HTTPConnection, error: Exception) -> Response:
    problem = problem_for(error)
    if problem.retry_after is not None and is_event_source(connection):
        return reconnect_later(connection, problem)
    return response_for(error, problem)


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise InvalidValue(f"{origin!r} is not an origin. Name one site, with no path: https://example.com.")
    return origin

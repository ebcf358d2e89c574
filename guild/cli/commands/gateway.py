"""`guild gateway` and `guild token`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from guild.cli import loop, output
from guild.cli.options import GuildArgument, JsonOption, UrlOption
from guild.cli.shutdown import serve_until_signalled
from guild.core.errors import GuildError, InvalidValue
from guild.core.extras import install_hint


def _limit(name: str, metavar: str, text: str) -> Any:
    """Make the option for one of the gateway's limits.

    Each also has an environment variable, so that it can be set for the gateway that `guild run` starts.
    """
    return typer.Option(
        envvar=f"GUILD_GATEWAY_{name.upper()}", metavar=metavar, help=text, rich_help_panel="Limits"
    )


def gateway(
    guild: GuildArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[
        str,
        typer.Option(envvar="GUILD_GATEWAY_HOST", help="Any but a loopback address needs GUILD_JWT_SECRET."),
    ] = "127.0.0.1",
    url: UrlOption = None,
    origins: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-origin",
            envvar="GUILD_GATEWAY_ALLOW_ORIGIN",
            metavar="ORIGIN",
            help="Another site whose pages may call the gateway. May be repeated.",
        ),
    ] = None,
    max_body_bytes: Annotated[int | None, _limit("max_body_bytes", "N", "Size of a body or frame.")] = None,
    rate: Annotated[float | None, _limit("rate", "N", "Requests per user and second.")] = None,
    burst: Annotated[int | None, _limit("burst", "N", "Requests that a user may send at once.")] = None,
    max_queued_turns: Annotated[
        int | None, _limit("max_queued_turns", "N", "A user's turns behind the open one.")
    ] = None,
    max_sockets: Annotated[int | None, _limit("max_sockets", "N", "Open sockets per user.")] = None,
    tool_timeout: Annotated[
        str | None, _limit("tool_timeout", "TIME", "How long an MCP tool may take.")
    ] = None,
    slow_client_timeout: Annotated[
        str | None, _limit("slow_client_timeout", "TIME", "How long a client may leave events unread.")
    ] = None,
    ready_timeout: Annotated[
        str | None, _limit("ready_timeout", "TIME", "How long Redis may stay silent before a 503.")
    ] = None,
    keepalive: Annotated[str | None, _limit("keepalive", "TIME", "The longest silence on a socket.")] = None,
    idle_timeout: Annotated[
        str | None, _limit("idle_timeout", "TIME", "How long a connection stays open between requests.")
    ] = None,
) -> None:
    """Serve a guild's users over HTTP and WebSocket, with a chat page."""
    limits = {
        "max_body_bytes": max_body_bytes,
        "rate": rate,
        "burst": burst,
        "max_queued_turns": max_queued_turns,
        "max_sockets": max_sockets,
        "tool_timeout": tool_timeout,
        "slow_client_timeout": slow_client_timeout,
        "ready_timeout": ready_timeout,
        "keepalive": keepalive,
        "idle_timeout": idle_timeout,
    }
    loop.run(_serve(guild, url, host, port, origins or [], limits), log_level="info")


async def _serve(
    guild: str, url: str | None, host: str, port: int, origins: list[str], given: dict[str, Any]
) -> None:
    from pydantic import ValidationError

    from guild.client.locator import read_source
    from guild.core.codec import explain
    from guild.telemetry.configuration import trace_as_configured

    with _gateway_extra():
        from guild.gateway import Limits, create_app, server

    try:
        limits = Limits(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise InvalidValue(f"A limit is not valid: {explain(error)}.") from None
    named = read_source(guild, hosting=False)
    trace_as_configured(named if isinstance(named, str) else named.id)
    app = create_app(named, url, limits=limits, allowed_origins=origins)
    server.allow_many_sockets()
    await serve_until_signalled(
        server.Server(app, host, port).serve_until_cancelled, patience=2 * server.GRACE
    )


def token(
    guild: Annotated[
        str | None,
        typer.Argument(metavar="[GUILD]", help="Not needed: a token fits every gateway with the secret."),
    ] = None,
    user: Annotated[str | None, typer.Option("--user", "-u", metavar="ID", help="The user's id.")] = None,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="A service's name.")] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SCOPE", help="What the service may reach: agent:order, 'topic:fees.*'. May be repeated."
        ),
    ] = None,
    ttl: Annotated[str, typer.Option(metavar="TIME", help="How long it is valid, as in 30m or 7d.")] = "12h",
    operator: Annotated[bool, typer.Option("--operator", help="Open the operator's console too.")] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Not needed: Redis keeps no tokens.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Print a token for one user or service, signed with GUILD_JWT_SECRET."""
    if service is not None or allow:
        if user is not None or not (service and allow):
            raise InvalidValue(
                "A service's token takes a name and scopes, and no --user: "
                "`guild token --service shop --allow agent:order`."
            )
        user = service
    if user is None and not operator:
        raise InvalidValue("Say whom the token is for, as in `guild token --user alice`.")
    with _gateway_extra():
        from guild.gateway import mint_token

    minted = mint_token("operator" if user is None else user, ttl=ttl, operator=operator, allow=allow or ())
    if json:
        output.show_json({"token": minted})
    else:
        output.show(minted)


@contextmanager
def _gateway_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise GuildError(
            f"The gateway needs {error.name}. Install it with: {install_hint('gateway')}"
        ) from None

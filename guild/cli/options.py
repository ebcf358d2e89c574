"""The arguments and options that several commands share."""

from typing import Annotated, Literal

import typer


def as_typed(text: str) -> str:
    """Return the text as it was typed, reading as UTF-8 any bytes that the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


FileArgument = Annotated[str, typer.Argument(metavar="FILE", help="The guild file.")]
GuildArgument = Annotated[str, typer.Argument(metavar="GUILD", help="The guild's file, or its id.")]

UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="Where Redis is. The default is GUILD_URL, else a private server."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[
    str, typer.Option("--user", "-u", metavar="ID", callback=as_typed, help="The user's id.")
]
LogLevelOption = Annotated[
    Literal["debug", "info", "warning", "error"] | None,
    typer.Option(
        metavar="LEVEL",
        envvar="GUILD_LOG_LEVEL",
        case_sensitive=False,
        help="debug, info, warning or error. Commands that serve default to info.",
    ),
]

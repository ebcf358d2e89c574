"""`guild validate`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from guild.cli import output
from guild.cli.options import FileArgument


def validate(
    file: FileArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the resolved spec.")] = False,
) -> None:
    """Check a guild file and its agents' classes. Needs no Redis."""
    from guild.spec.files import GuildFile

    with redirect_stdout(sys.stderr):  # An agent's module may print as it is imported.
        guild_file = GuildFile(file)
        guild_file.check(spec := guild_file.spec, import_classes=True, with_resources=True)
    if as_json:
        output.show_json(spec.model_dump(mode="json", by_alias=True))
    else:
        agents, routes = _count(len(spec.agents), "agent"), _count(len(spec.routes), "route")
        output.show(f"{file} is valid: the guild {spec.id!r} has {agents} and {routes}.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

"""`guild check`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from guild.cli import loop, output
from guild.cli.exit_codes import FAILED
from guild.cli.options import FileArgument, JsonOption, UrlOption
from guild.core.errors import InvalidValue


def check(
    file: FileArgument,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="ID", help="Only this agent. It can be repeated.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long one replay may take.")] = "5s",
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay the live guild's waiting handlers against this file's code, and list those that would park.

    It writes nothing to Redis and runs no step, but it does run on_start and the handlers' own code.
    """
    from guild.admin import check as checking
    from guild.cli.reports import layout
    from guild.cli.reports.check import check_report
    from guild.core.durations import seconds
    from guild.spec.files import load_spec

    if not (limit := seconds(timeout)):
        raise InvalidValue("--timeout must be longer than 0, or no replay could finish.")
    with redirect_stdout(sys.stderr):  # The agents' code may print.
        work = checking.check(load_spec(file), url, agents=agents or (), timeout=limit)
        # What a replay logs would read as if it had happened in the live guild.
        found = loop.run(work, log_level="critical")
    if as_json:
        output.show_json(found)
    else:
        layout.show(check_report(found))
    if not found.passed:
        raise typer.Exit(FAILED)

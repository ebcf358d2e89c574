"""Builds the `guild` command from the functions in `guild.cli.commands`."""

import sys

import typer

from guild.cli import logs, output, shutdown
from guild.cli.commands import (
    backup,
    chat,
    check,
    dead,
    gateway,
    graph,
    init,
    maintenance,
    messages,
    monitoring,
    run,
    validate,
)
from guild.cli.exit_codes import exit_code
from guild.cli.options import LogLevelOption
from guild.core.errors import GuildError, Refused

app = typer.Typer(
    name="guild",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_RUN = "Run a guild"
_TALK = "Talk to it"
_LOOK = "Look inside"
_MEND = "Mend it"

app.command(rich_help_panel=_RUN)(init.init)
app.command(rich_help_panel=_RUN)(validate.validate)
app.command(rich_help_panel=_RUN)(check.check)
app.command(rich_help_panel=_RUN)(run.run)
app.command(rich_help_panel=_RUN)(run.worker)
app.command(rich_help_panel=_RUN)(gateway.gateway)
app.command(rich_help_panel=_RUN)(gateway.token)
app.command(rich_help_panel=_TALK)(chat.chat)
app.command(rich_help_panel=_TALK)(chat.say)
app.command(rich_help_panel=_TALK)(messages.send)
app.command(rich_help_panel=_TALK)(messages.ask)
app.command(rich_help_panel=_TALK)(messages.publish)
app.command(rich_help_panel=_LOOK)(monitoring.status)
app.command(rich_help_panel=_LOOK)(monitoring.tail)
app.command(rich_help_panel=_LOOK)(monitoring.trace)
app.command(rich_help_panel=_LOOK)(chat.history)
app.command(rich_help_panel=_LOOK)(messages.instances)
app.command(rich_help_panel=_LOOK)(messages.state)
app.command(rich_help_panel=_LOOK)(graph.graph)
app.add_typer(dead.app, name="dead", rich_help_panel=_MEND)
app.command(rich_help_panel=_MEND)(maintenance.cancel)
app.command(rich_help_panel=_MEND)(maintenance.remove)
app.command(rich_help_panel=_MEND)(maintenance.doctor)
app.command(rich_help_panel=_MEND)(backup.backup)
app.command(rich_help_panel=_MEND)(backup.restore)


@app.callback()
def _begin(log_level: LogLevelOption = None) -> None:
    """Durable agents that talk through Redis Streams."""
    logs.choose_level(log_level)


def main() -> None:
    output.survive_any_locale()
    shutdown.follow_supervisor()
    try:
        app(prog_name="guild")
    except GuildError as error:
        output.complain(f"Refused: {error}" if isinstance(error, Refused) else str(error))
        sys.exit(exit_code(error))

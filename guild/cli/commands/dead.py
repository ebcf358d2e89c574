"""`guild dead`: list, show, retry and discard."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from guild.cli import output
from guild.cli.exit_codes import FAILED
from guild.cli.operator_client import as_operator
from guild.cli.options import GuildArgument, JsonOption, UrlOption
from guild.core.errors import InvalidValue

if TYPE_CHECKING:
    from guild.admin.dead_letters import BulkResult
    from guild.api.guild import Guild
    from guild.client.dead_letters import DeadLetter

_Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="As `guild dead` lists them.")]
_All = Annotated[bool, typer.Option("--all", help="Every one, or every one that --agent and --reason match.")]
_Agent = Annotated[
    str | None, typer.Option("--agent", metavar="AGENT", help="Only this agent, or agent/key.")
]
_Reason = Annotated[
    str | None, typer.Option("--reason", metavar="REASON", help="Only this reason, such as failed.")
]


class _ListsByDefault(TyperGroup):
    """A command group that lists when no action is named, and takes the action before or after the guild."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            action_follows = len(args) > 1 and args[1] in self.commands and not args[0].startswith("-")
            args = [args[1], args[0], *args[2:]] if action_follows else ["list", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_ListsByDefault,
    no_args_is_help=True,
    help="List, show, retry or discard dead letters. With only a guild, list them.",
)


@app.command("list")
def list_letters(
    source: GuildArgument,
    agent: _Agent = None,
    reason: _Reason = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many to list.")] = 50,
    everything: Annotated[bool, typer.Option("--all", help="List them all, however many.")] = False,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Start after this dead letter.")] = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List dead letters, oldest first."""
    from guild.admin.dead_letters import as_data
    from guild.api.operations import admin_of
    from guild.cli.reports import layout
    from guild.cli.reports.dead_letters import list_report

    async def call(guild: "Guild") -> list["DeadLetter"]:
        letters: list[DeadLetter] = []
        found = admin_of(guild).dead_letters(agent=agent, reason=reason, payloads=as_json, after=after)
        async for letter in found:
            if len(letters) == limit and not everything:
                output.complain(
                    f"These are only {limit}. --after {letters[-1].id} lists the next, and --all the rest."
                )
                break
            letters.append(letter)
        return letters

    letters = as_operator(source, url, call)
    if as_json:
        output.show_json([as_data(letter) for letter in letters])
    elif letters:
        layout.show(list_report(letters, source))
    else:
        output.show("No dead letter matches." if agent or reason or after else "There are no dead letters.")


@app.command()
def show(
    source: GuildArgument,
    letter_id: Annotated[str, typer.Argument(metavar="ID", help="As `guild dead` lists it.")],
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one dead letter, with its message and its whole error."""
    from guild.admin.dead_letters import as_data
    from guild.api.operations import admin_of
    from guild.cli.reports import layout
    from guild.cli.reports.dead_letters import letter_report

    letter = as_operator(source, url, lambda guild: admin_of(guild).dead_letter(letter_id))
    if as_json:
        output.show_json(as_data(letter))
    else:
        layout.show(letter_report(letter))


@app.command()
def retry(
    source: GuildArgument,
    ids: _Ids = None,
    everything: _All = False,
    agent: _Agent = None,
    reason: _Reason = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from each handler's last checkpoint, not from the top.")
    ] = False,
) -> None:
    """Put dead letters back at the end of their inboxes."""
    from guild.api.operations import admin_of

    chosen = _choose(source, url, ids, everything, agent, reason)
    _report(
        "Resumed" if resume else "Retried",
        as_operator(source, url, lambda guild: admin_of(guild).retry_dead(chosen, resume=resume)),
        as_json,
    )


@app.command()
def discard(
    source: GuildArgument,
    ids: _Ids = None,
    everything: _All = False,
    agent: _Agent = None,
    reason: _Reason = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --all on a terminal, do not ask.")] = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete dead letters for good."""
    from guild.api.operations import admin_of
    from guild.cli.reports.layout import counted

    chosen = _choose(source, url, ids, everything, agent, reason)
    if everything and chosen and not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {counted(len(chosen), 'dead letter')} for good?", abort=True, err=True)
    _report(
        "Discarded", as_operator(source, url, lambda guild: admin_of(guild).discard_dead(chosen)), as_json
    )


def _choose(
    source: str,
    url: str | None,
    ids: list[str] | None,
    everything: bool,
    agent: str | None,
    reason: str | None,
) -> list[str]:
    from guild.api.operations import admin_of

    if bool(ids) == everything or (ids and (agent or reason)):
        raise InvalidValue(
            "Give either the ids of dead letters, or --all, which --agent and --reason narrow."
        )

    async def matching(guild: "Guild") -> list[str]:
        return [
            letter.id
            async for letter in admin_of(guild).dead_letters(agent=agent, reason=reason, payloads=False)
        ]

    return ids or as_operator(source, url, matching)


def _report(verb: str, tally: "BulkResult", as_json: bool) -> None:
    from guild.cli.reports.layout import counted

    if as_json:
        output.show_json(tally)
    else:
        output.show(f"{verb} {counted(len(tally.done), 'dead letter')}.")
        for letter_id, error in tally.errors.items():
            output.complain(f"{letter_id}: {error}")
    if tally.errors:
        raise typer.Exit(FAILED)

"""`guild status`, `tail` and `trace`."""

from typing import TYPE_CHECKING, Annotated

import typer

from guild.cli import output
from guild.cli.exit_codes import FAILED
from guild.cli.operator_client import as_operator
from guild.cli.options import GuildArgument, JsonOption, UrlOption, as_typed
from guild.core.errors import InvalidValue, Unavailable, did_you_mean

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    from guild.admin.status import Status
    from guild.api.guild import Guild

_WATCH_SECONDS = 1.0

ConversationArgument = Annotated[
    str,
    typer.Argument(metavar="CONVERSATION", help="Its id, as `send`, `status`, `tail` and `dead` print it."),
]


def status(
    source: GuildArgument,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if anything is stuck, besides handlers that wait.")
    ] = False,
    slow_after: Annotated[
        str, typer.Option(metavar="DURATION", help="The age at which a queued message counts as stuck.")
    ] = "60s",
    limit: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="How many retries, and how many waits, to list.")
    ] = 10,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the workers, each agent's backlog, and what is stuck and why."""
    from guild.api.operations import admin_of
    from guild.cli.reports import layout
    from guild.cli.reports.status import status_report
    from guild.core.durations import seconds

    if watch and check:
        raise InvalidValue("--watch never ends, so --check could give no exit code. Use one of them.")
    patience = seconds(slow_after)

    def read(guild: "Guild") -> "Awaitable[Status]":
        return admin_of(guild).status(most=limit, slow_after=patience)

    if watch:
        as_operator(source, url, lambda guild: _watch(lambda: read(guild), source, as_json))
    found = as_operator(source, url, read)
    if as_json:
        output.show_json(found)
    else:
        layout.show(status_report(found, source))
    if check and not found.healthy:
        raise typer.Exit(FAILED)


async def _watch(read: "Callable[[], Awaitable[Status]]", source: str, as_json: bool) -> None:
    """Show the status again and again, even through an outage of Redis.

    A terminal is redrawn each time. Any other output is appended to.
    """
    import asyncio
    from contextlib import nullcontext

    from rich.console import Group
    from rich.live import Live

    from guild.cli.reports import layout
    from guild.cli.reports.status import status_report

    redraws = output.console().is_terminal and not as_json
    with (
        Live(console=output.console(), screen=True, auto_refresh=False) if redraws else nullcontext() as live
    ):
        while True:
            try:
                found = await read()
            except Unavailable as error:
                if live:
                    live.update(output.styled(str(error), "red"), refresh=True)
                else:
                    output.complain(str(error))
            else:
                if live:
                    live.update(Group(*status_report(found, source)), refresh=True)
                elif as_json:
                    output.show_json(found, indent=None)
                else:
                    layout.show([*status_report(found, source), layout.BLANK])
            await asyncio.sleep(_WATCH_SECONDS)


def tail(
    source: GuildArgument,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="AGENT", help="Only this agent, or agent/key.")
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", metavar="TYPE", help="Only this message.")
    ] = None,
    outcomes: Annotated[
        list[str] | None,
        typer.Option("--outcome", metavar="OUTCOME", help="Only this outcome, such as refused."),
    ] = None,
    failures: Annotated[bool, typer.Option("--failures", help="Only retried, failed and dead.")] = False,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Only this conversation.")] = None,
    last: Annotated[
        int, typer.Option("--last", "-n", min=0, metavar="N", help="Start with this many earlier ones.")
    ] = 10,
    follow: Annotated[bool, typer.Option(help="Go on until Ctrl-C.")] = True,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Follow messages as they are handled. --agent, --type and --outcome can be repeated."""
    from guild.admin.traffic import FAILURES, OUTCOMES, Filter, Handled, Missed
    from guild.api.operations import admin_of
    from guild.cli.reports import layout
    from guild.cli.reports.traffic import TailLines

    for outcome in outcomes or ():
        if outcome not in OUTCOMES:
            raise InvalidValue(f"{outcome!r} is not an outcome. Use one of: {', '.join(OUTCOMES)}.")
    wanted = Filter(
        agents=tuple(map(as_typed, agents or ())),
        types=tuple(types or ()),
        outcomes=(*(outcomes or ()), *(FAILURES if failures else ())),
        conversation_id=conversation,
    )
    lines = TailLines()

    def show(row: Handled | Missed) -> None:
        if as_json:
            output.show_json(row, indent=None)
        else:
            layout.show([lines.line(row)])

    async def call(guild: "Guild") -> None:
        known = (await guild.directory()).agents
        for agent in {each.partition("/")[0] for each in wanted.agents} - known.keys():
            # No error: it may have been removed, or be about to join.
            output.complain(f"The guild has no agent {agent!r} now.{did_you_mean(agent, known)}")
        if follow:
            async for row in admin_of(guild).follow(wanted, last=last):
                show(row)
        else:
            for row in await admin_of(guild).recent(last, wanted):
                show(row)

    as_operator(source, url, call)


def trace(
    source: GuildArgument,
    conversation: ConversationArgument,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw what caused what in a conversation, with times, attempts and errors."""
    from guild.api.operations import admin_of
    from guild.cli.reports import layout
    from guild.cli.reports.traffic import trace_report

    found = as_operator(source, url, lambda guild: admin_of(guild).trace(conversation))
    if as_json:
        output.show_json(found)
    else:
        layout.show(trace_report(found))

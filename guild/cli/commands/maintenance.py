"""`guild cancel`, `remove` and `doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from guild.cli import loop, output
from guild.cli.commands.monitoring import ConversationArgument
from guild.cli.exit_codes import FAILED
from guild.cli.operator_client import as_operator
from guild.cli.options import GuildArgument, JsonOption, UrlOption
from guild.core.errors import GuildError, InvalidValue, NotFound

if TYPE_CHECKING:
    from guild.api.guild import Guild


def cancel(source: GuildArgument, conversation: ConversationArgument, url: UrlOption = None) -> None:
    """Stop a conversation's running, waiting, queued and delayed work."""
    from guild.api.operations import admin_of
    from guild.cli.reports.layout import counted

    async def call(guild: "Guild") -> str:
        # Its messages may be where a trace does not look, so it is cancelled even if none is found.
        try:
            spans = (await admin_of(guild).trace(conversation)).spans
        except NotFound:
            seen = "Found nothing of it, though, so check the id."
        else:
            seen = f"Found {counted(sum(bool(span.unfinished) for span in spans), 'unfinished message')}."
        await guild.cancel(conversation)
        return seen

    output.show(f"Cancelled {conversation}. {as_operator(source, url, call)}")


def remove(
    source: GuildArgument,
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent's id.")],
    force: Annotated[
        bool, typer.Option("--force", help="Make dead letters of its unfinished messages.")
    ] = False,
    url: UrlOption = None,
) -> None:
    """Take an agent out of a guild, and keep its state. Refuses while its inbox holds messages."""

    async def call(guild: "Guild") -> None:
        try:
            await guild.remove(agent, force=force)
        except InvalidValue as error:
            # The call was good, and may succeed later, so this is a failure at run time.
            raise GuildError(f"{error} To force it, add --force.") from None

    as_operator(source, url, call)
    output.show(f"Removed {agent}, and kept its state. A worker whose file still lists it will add it again.")
    if force:
        output.show("Any unfinished messages are now dead letters, which `guild dead` lists.")


def doctor(source: GuildArgument, url: UrlOption = None, as_json: JsonOption = False) -> None:
    """Check the server's version, persistence, eviction and rights. Exits with 1 if a check fails."""
    from guild.admin.doctor import examine
    from guild.cli.reports import layout
    from guild.cli.reports.doctor import findings_report

    findings = loop.run(examine(source, url))
    if as_json:
        output.show_json(findings)
    else:
        layout.show(findings_report(findings))
    if any(finding.level == "failed" for finding in findings):
        raise typer.Exit(FAILED)

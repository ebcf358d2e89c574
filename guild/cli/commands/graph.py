"""`guild graph`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guild.cli import output
from guild.cli.internals import connection_of
from guild.cli.operator_client import as_operator
from guild.cli.options import JsonOption, UrlOption
from guild.core.errors import InvalidValue, NotFound, did_you_mean

if TYPE_CHECKING:
    from guild.api.guild import Guild
    from guild.core.dialogues import BoundDialogue, Dialogue
    from guild.spec.drawing import Drawing


def graph(
    guild: Annotated[
        str | None, typer.Argument(metavar="[GUILD]", help="The guild's file, or its id.")
    ] = None,
    dialogue: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Draw a dialogue: chit_chat, negotiation, module.attribute, or one that GUILD speaks.",
        ),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Draw what Redis holds, not the file. An id or --url implies it.")
    ] = False,
    url: UrlOption = None,
    json: JsonOption = False,
) -> None:
    """Draw a guild or a dialogue as Mermaid."""
    from guild.client.locator import read_source
    from guild.spec.drawing import draw_dialogue
    from guild.spec.mermaid import to_mermaid

    if dialogue is not None:
        if live or url:
            raise InvalidValue("Redis does not hold a dialogue's graph. Leave out --live and --url.")
        drawing = draw_dialogue(_find_dialogue(dialogue, guild))
    elif guild is None:
        raise InvalidValue("Say what to draw: a guild's file or id, or --dialogue NAME.")
    elif live or url or isinstance(read_source(guild, hosting=False), str):
        drawing = as_operator(guild, url, _draw_live, declare_if_new=False)
    else:
        drawing = _draw_file(guild)
    if json:
        output.show_json(drawing)
    else:
        output.show(to_mermaid(drawing))


def _draw_file(file: str) -> "Drawing":
    from guild.outbound.declarations import Hosting, describe
    from guild.spec.drawing import draw_guild
    from guild.spec.files import load_spec

    spec = load_spec(file)
    return draw_guild([describe(Hosting.of(agent, spec), spec) for agent in spec.agents], spec.routes)


async def _draw_live(guild: "Guild") -> "Drawing":
    from guild.spec.drawing import draw_guild
    from guild.spec.models import Route

    if not (directory := await guild.directory()):
        raise NotFound(f"Redis has no agents of {guild.id!r}. Start a worker, or draw the guild's file.")
    return draw_guild(directory, map(Route.model_validate, connection_of(guild).catalog.about.routes))


def _find_dialogue(name: str, file: str | None) -> "Dialogue | BoundDialogue":
    from guild.core.dialogues import BoundDialogue, Dialogue
    from guild.core.dialogues.patterns import chit_chat, negotiation
    from guild.spec.agents import find_blueprint, import_folders
    from guild.spec.files import load_spec
    from guild.spec.imports import import_class, searching

    known: dict[str, Dialogue | BoundDialogue] = {each.name: each for each in (chit_chat, negotiation)}
    folders = [Path.cwd()]
    if file:
        spec = load_spec(file)
        folders = import_folders(spec)
        spoken = [each for agent in spec.agents for each in find_blueprint(agent, spec).protocols.values()]
        known |= {each.name: each for each in spoken if isinstance(each, BoundDialogue)}
    if name in known:
        return known[name]
    if "." not in name.strip("."):
        raise InvalidValue(
            f"There is no dialogue {name!r}.{did_you_mean(name, known)} Name one of {', '.join(known)}, "
            "or write module.attribute" + ("." if file else ", or give the guild file that speaks it.")
        )
    with searching(folders):
        found = import_class(name, folders)
    if not isinstance(found, Dialogue | BoundDialogue):
        raise InvalidValue(f"{name} is not a dialogue. Name a Dialogue, or the result of its bind().")
    return found

"""`guild chat`, `say` and `history`."""

from typing import TYPE_CHECKING, Annotated

import typer

from guild.cli import loop, output
from guild.cli.exit_codes import FAILED
from guild.cli.options import GuildArgument, JsonOption, UrlOption, UserOption, as_typed

if TYPE_CHECKING:
    from guild.client.users import User
    from guild.core.users import UserEvent


def _as_typed(text: str | None) -> str | None:
    return text and as_typed(text)


_Target = Annotated[
    str | None, typer.Option("--target", metavar="AGENT", help="A user-facing agent to talk to.")
]
_Thread = Annotated[
    str | None,
    typer.Option(
        "--thread", metavar="ID", callback=_as_typed, help="One of the user's threads. A new id starts one."
    ),
]


def chat(
    source: GuildArgument,
    user: UserOption,
    thread: _Thread = None,
    target: _Target = None,
    url: UrlOption = None,
) -> None:
    """Talk to a guild, at a prompt or from a pipe. With no live worker, this runs the file itself."""
    from guild.cli.chat.fallback_worker import guild_with_worker
    from guild.cli.chat.session import Chat

    async def converse() -> int:
        async with guild_with_worker(source, url) as guild:
            return await Chat(guild, user, target).run(thread)

    raise typer.Exit(loop.run(converse()))


def say(
    source: GuildArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", callback=as_typed, help="What the user says.")],
    user: UserOption,
    thread: _Thread = None,
    target: _Target = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take one turn as a user, and print the answer."""
    from guild.cli.chat.fallback_worker import guild_with_worker
    from guild.cli.chat.screen import words_for
    from guild.core.users import UserChatResponse

    async def take_turn() -> int:
        async with guild_with_worker(source, url) as guild:
            event = await _outcome(guild.user(user), thread, text, target)
            if as_json:
                about = {"kind": event.kind, "conversation_id": event.conversation_id, "text": event.text}
                output.show_json({**about, "message": event.message})
            elif isinstance(event.message, UserChatResponse):
                output.show(words_for(event.message.content))
            elif event.kind == "question":
                output.complain(f"The turn waits for an answer, which `guild chat` can give: {event.text}")
            else:
                output.complain(event.text)
            return 0 if event.kind == "response" else FAILED

    raise typer.Exit(loop.run(take_turn()))


async def _outcome(user: "User", thread_id: str | None, text: str, target: str | None) -> "UserEvent":
    """Wait for the event that ends the turn, or for the question at which the turn stops."""
    import asyncio

    from guild.cli.chat.threads import thread_of

    thread, events = thread_of(user, thread_id), user.events()
    for question in await user.questions():
        if question.thread_id == thread_id:
            output.complain(f"An open question, which `guild chat` can answer: {question.text}")
    turn = (await thread.send(text, target=target)).conversation_id
    try:
        while True:
            event = await anext(events)
            if event.conversation_id != turn:
                continue
            if event.ends_turn or event.kind == "question":
                return event
            if event.kind in ("response", "alert"):
                output.complain(event.text)
    except asyncio.CancelledError:
        await thread.cancel()
        raise


def history(
    source: GuildArgument,
    user: UserOption,
    thread: _Thread = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print what a user and the guild have said to each other."""
    from guild.cli.chat.screen import words_for
    from guild.cli.chat.threads import thread_of

    entries = loop.as_client(source, url, lambda guild: thread_of(guild.user(user), thread).history())
    if as_json:
        output.show_json(entries)
        return
    if not entries:
        output.show(f"{user} has no history.")
    for entry in entries:
        speaker = user if entry.role == "user" else entry.role
        # Indented, so that no line of a text can pass for another entry.
        text = words_for(entry.parts or entry.text).replace("\n", "\n    ")
        output.show(f"{entry.at.astimezone():%Y-%m-%d %H:%M:%S}  {speaker}: {text}")

"""`guild send`, `ask`, `publish`, `state` and `instances`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guild.cli import loop, output
from guild.cli.options import GuildArgument, JsonOption, UrlOption, as_typed
from guild.core.errors import InvalidValue, did_you_mean

if TYPE_CHECKING:
    from guild.api.guild import Guild
    from guild.core.messages import RawMessage
    from guild.core.outcomes import Receipt

_Agent = Annotated[
    str, typer.Argument(metavar="AGENT", callback=as_typed, help="An instance, as agent or agent/key.")
]
_Type = Annotated[str, typer.Argument(metavar="TYPE", help="The message's name, such as Deposit.")]
_Fields = Annotated[
    str, typer.Argument(metavar="JSON", callback=as_typed, help="Its fields, or - to read them from stdin.")
]
_Key = Annotated[
    str | None,
    typer.Option("--idempotency-key", metavar="KEY", help="Repeating the call with this key does no more."),
]


def send(
    source: GuildArgument,
    agent: _Agent,
    name: _Type,
    fields: _Fields = "{}",
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Deliver it later, as in 30s or 2h.")
    ] = None,
    key: _Key = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a message in an agent's inbox."""
    from guild.core.durations import seconds

    message, later = _message(name, fields), None if delay is None else seconds(delay)

    async def call(guild: "Guild") -> "Receipt":
        await _point_out_trouble(guild, agent, name)
        return await guild.send(agent, message, delay=later, idempotency_key=key)

    _show_receipt(loop.as_client(source, url, call), as_json)


def ask(
    source: GuildArgument,
    agent: _Agent,
    name: _Type,
    fields: _Fields = "{}",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")] = "30s",
    key: _Key = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send an agent a request, and print its answer."""
    from guild.core.durations import seconds

    message, patience = _message(name, fields), seconds(timeout)

    async def call(guild: "Guild") -> object:
        await _point_out_trouble(guild, agent, name)
        return await guild.ask(agent, message, timeout=patience, idempotency_key=key)

    answer = loop.as_client(source, url, call)
    if isinstance(answer, str) and not as_json:
        output.show(answer)
    else:
        output.show_json(answer)


def publish(
    source: GuildArgument,
    topic: Annotated[
        str, typer.Argument(metavar="TOPIC", callback=as_typed, help="A topic, as topic or topic/source.")
    ],
    name: _Type,
    fields: _Fields = "{}",
    key: _Key = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish a message to a topic's subscribers."""
    message = _message(name, fields)
    receipt = loop.as_client(source, url, lambda guild: guild.publish(topic, message, idempotency_key=key))
    _show_receipt(receipt, as_json)


def state(
    source: GuildArgument,
    agent: _Agent,
    new: Annotated[
        str | None,
        typer.Option("--set", metavar="JSON", help="Replace the whole state with this, or - for stdin."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the state.")] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a change may wait for its turn.")
    ] = "30s",
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print an instance's committed state, or first replace or remove it."""
    if new is not None and delete:
        raise InvalidValue("Give only one of --set and --delete.")
    fields = None if new is None else _json_object("The state's fields", as_typed(new))

    async def call(guild: "Guild") -> dict[str, Any] | None:
        if delete or fields is not None:
            await _point_out_trouble(guild, agent, None)
        if delete:
            await guild.delete(agent, timeout=timeout)
        elif fields is not None:
            await guild.set_state(agent, fields, timeout=timeout)
        return await guild.state(agent)

    stored = loop.as_client(source, url, call)
    if stored is None and not as_json:
        output.show(f"{agent} has no stored state.")
    else:
        output.show_json(stored)


def instances(
    source: GuildArgument,
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="An agent's id.")],
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", callback=as_typed, help="Only keys that start with this.")
    ] = "",
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List an agent's instances that have state."""

    async def call(guild: "Guild") -> None:
        found = guild.instances(agent, prefix=prefix)
        if as_json:
            output.show_json([str(each) async for each in found])
        else:
            async for each in found:
                output.show(str(each))

    loop.as_client(source, url, call)


def _message(name: str, fields: str) -> "RawMessage":
    from guild.core.messages import RawMessage

    return RawMessage(name, _json_object("The message's fields", fields))


def _json_object(what: str, fields: str) -> dict[str, Any]:
    try:
        payload = json.loads(sys.stdin.buffer.read() if fields == "-" else fields)
    except (ValueError, RecursionError) as error:
        problem = f"are not JSON ({error})"
    else:
        if isinstance(payload, dict):
            return payload
        problem = "must be a JSON object"
    raise InvalidValue(f"""{what} {problem}. Write them as in '{{"amount": 5}}'.""")


async def _point_out_trouble(guild: "Guild", instance: str, name: str | None) -> None:
    """Warn when nothing can handle the message yet.

    This is not an error, because a worker, or a revision with the handler, may be about to start.
    """
    from guild.core.ids import AgentId

    directory = await guild.directory()
    agent = directory[AgentId.from_str(instance).type]
    taken = sorted({handler.type for handler in agent.handlers})
    if name is not None and taken and name not in taken and "*" not in taken:
        hint = did_you_mean(name, taken) or f" It takes: {', '.join(taken)}."
        output.complain(f"{agent.id} has no handler for {name}.{hint}")
    if not any(agent.id in worker.agents for worker in directory.workers):
        output.complain(f"No worker hosts {agent.id}, so the message waits. Start one with `guild run`.")


def _show_receipt(receipt: "Receipt", as_json: bool) -> None:
    if as_json:
        output.show_json({"message_id": receipt.message_id, "conversation_id": receipt.conversation_id})
    else:
        output.show(f"Sent, in conversation {receipt.conversation_id}")

"""Other agents as a model's tools: their `@rpc` handlers, and handoffs to them.

The model chooses a tool and its arguments, and nothing else. The instance comes from the guild file and
the conversation, and so does a message's `user_id`.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import orjson

from guild.builtin.llm.calls import Arguments, Result, Tool, ToolCall
from guild.builtin.llm.props import LLMAgentProps, Reference
from guild.builtin.llm.schemas import function_name, written_out
from guild.builtin.model_turns import Approvers
from guild.core.context import Context
from guild.core.directory import AgentInfo, Directory, HandlerInfo
from guild.core.errors import (
    Deadlock,
    DefinitionError,
    InvalidValue,
    RemoteError,
    Superseded,
    UnknownAgent,
    did_you_mean,
)
from guild.core.messages import RawMessage

_CHAT_SCHEMA = {
    "type": "object",
    "properties": {"user_id": {"type": "string"}, "text": {"type": "string"}},
    "required": ["user_id", "text"],
}


async def find_tools(props: LLMAgentProps, ctx: Context, user_id: str) -> list[Tool]:
    """Raises `DefinitionError` or `UnknownAgent` if the guild lacks one."""
    # The cached directory will do, unless it lacks something.
    with suppress(DefinitionError, UnknownAgent):
        return list(_tools(props, await ctx.directory(workers=False), user_id))
    return list(_tools(props, await ctx.directory(), user_id))


async def ask_handler(call: ToolCall, ctx: Context, timeout: float) -> Result:
    request = RawMessage(call.type, orjson.loads(call.payload))
    try:
        answer = await ctx.ask(call.to, request, timeout=timeout, pause_timeouts=True)
    except InvalidValue as error:
        return Result.failed(str(error))
    except (RemoteError, Deadlock, Superseded, UnknownAgent) as error:
        error_type = error.error_type if isinstance(error, RemoteError) else type(error).__name__
        if error_type == "Unhandled":  # The arguments did not fit, so no handler ran.
            return Result.failed(str(error).partition(": ")[2])
        ctx.logger.warning("A tool failed", tool=call.name, error_type=error_type)
        return Result.failed("The tool failed.")
    return Result(text=answer if isinstance(answer, str) else orjson.dumps(answer).decode())


def _tools(props: LLMAgentProps, directory: Directory, user_id: str) -> Iterator[Tool]:
    wanted = props.references()
    for reference, approvers in wanted.items():
        agent = directory[reference.target.type]
        answering = [handler for handler in agent.handlers if handler.requests]
        handlers = [handler for handler in answering if handler.name == reference.handler]
        written = f"{agent.id}.{reference.handler}"
        if not handlers:
            names = dict.fromkeys(handler.name for handler in answering)
            hint = did_you_mean(reference.handler, names) or f" It has: {', '.join(names) or 'none'}."
            raise DefinitionError(f"The tool {written} is not an @rpc handler of {agent.id!r}.{hint}")
        for handler in handlers:
            # A request goes by its type, so the arguments would choose among the handlers of that type.
            for other in answering:
                twin = Reference(reference.target, other.name)
                if other.type == handler.type and (twin not in wanted or wanted[twin] != approvers):
                    raise DefinitionError(
                        f"The tool {written} would let the model reach {agent.id}.{other.name}, which also "
                        f"takes {handler.type}. List both, with the same approval, or give one a message "
                        "type of its own."
                    )
            name = reference.name if len(handlers) == 1 else function_name(reference.name, handler.type)
            yield _handler_tool(name, reference, agent, handler, approvers, user_id)
    for agent in map(directory.__getitem__, props.handoffs):
        description = f"Hand the conversation over to {agent.name}. {agent.description}".strip()
        no_arguments = {"type": "object", "properties": {}}
        yield Tool(function_name("transfer_to", agent.id), description, no_arguments, "handoff", agent.id)


def _handler_tool(
    name: str,
    reference: Reference,
    agent: AgentInfo,
    handler: HandlerInfo,
    approvers: Approvers | None,
    user_id: str,
) -> Tool:
    chats = handler.type == "ChatRequest"
    schema = _CHAT_SCHEMA if chats else written_out(handler.json_schema)
    if not isinstance(fields := schema.get("properties"), dict):
        raise DefinitionError(
            f"The tool {agent.id}.{handler.name} must take a model or dataclass with a JSON schema."
        )
    parameters = schema | {
        "properties": {name: field for name, field in fields.items() if name != "user_id"},
        "required": [name for name in schema.get("required", ()) if name != "user_id"],
    }
    # What a chat handler is good for depends on its agent, and not on its class.
    descriptions = (chats and agent.description, handler.description, schema.get("description"))
    description = str(next(filter(None, descriptions), agent.description))
    prepare = partial(_message, chats, {"user_id": user_id} if "user_id" in fields else {})
    to = str(reference.target)
    return Tool(name, description, parameters, "handler", to, handler.type, prepare, approvers)


def _message(chats: bool, fixed: Arguments, arguments: Arguments) -> Arguments:
    text = arguments.get("text")
    return ({"text": text, "content": [{"type": "text", "text": text}]} if chats else arguments) | fixed

"""Other agents' `@rpc` handlers as a model's tools.

The model chooses a tool and its arguments, and nothing else. The instance comes from the guild file and
the conversation, and so does a message's `user_id`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import BaseModel

from guild.core.context import Context
from guild.core.directory import Directory, HandlerInfo
from guild.core.errors import (
    AskTimeout,
    Deadlock,
    DefinitionError,
    InvalidValue,
    Refused,
    RemoteError,
    Superseded,
    UnknownAgent,
    did_you_mean,
)
from guild.core.ids import DEFAULT_KEY, AgentId, derive_id
from guild.core.messages import RawMessage

_LONGEST_NAME = 64
_CHAT_SCHEMA = {
    "type": "object",
    "properties": {"user_id": {"type": "string"}, "text": {"type": "string"}},
    "required": ["user_id", "text"],
}


@dataclass(frozen=True, slots=True)
class Reference:
    """An entry of `tools`."""

    target: AgentId
    handler: str

    @property
    def name(self) -> str:
        key = [] if self.target.key == DEFAULT_KEY else [self.target.key]
        return _function_name(self.target.type, *key, self.handler)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    target: AgentId
    handler: HandlerInfo

    @property
    def schema(self) -> dict[str, Any]:
        return _CHAT_SCHEMA if self.handler.type == "ChatRequest" else _unwrapped(self.handler.json_schema)

    def offer(self) -> dict[str, Any]:
        """Return the description of the tool that is sent to the model."""
        schema = self.schema
        parameters = schema | {
            "properties": {name: field for name, field in schema["properties"].items() if name != "user_id"},
            "required": [name for name in schema.get("required", ()) if name != "user_id"],
        }
        description = self.handler.description or schema.get("description", "")
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}


class ToolCall(BaseModel):
    """A call that the model made, and either the request that it comes to or what is wrong with it."""

    id: str
    name: str
    arguments: str = "{}"
    """Always a JSON object: servers parse it when it is sent back to them."""
    to: str = ""
    type: str = ""
    payload: str = ""
    problem: str = ""


def read_reference(text: str) -> Reference:
    target, _, handler = text.rpartition(".")
    if not target or not handler.isidentifier():
        raise InvalidValue(f"{text!r} is not a tool. Write agent.handler, as in orders.look_up")
    return Reference(AgentId.from_str(target), handler)


async def find_tools(references: Sequence[str], ctx: Context) -> dict[str, Tool]:
    """Return the tools by name. Raises `DefinitionError` or `UnknownAgent` if the guild lacks one."""
    wanted = list(map(read_reference, references))
    # The cached directory will do, unless it lacks something.
    with suppress(DefinitionError, UnknownAgent):
        return {tool.name: tool for tool in _tools(wanted, await ctx.directory(workers=False))}
    return {tool.name: tool for tool in _tools(wanted, await ctx.directory())}


def plan_call(id: str, name: str, arguments: str, tools: Mapping[str, Tool], user_id: str) -> ToolCall:
    call = ToolCall(id=id, name=name)
    try:
        payload = orjson.loads(arguments.strip() or "{}")
    except orjson.JSONDecodeError as error:
        return call.model_copy(update={"problem": f"The arguments are not JSON: {error}."})
    if not isinstance(payload, dict):
        return call.model_copy(update={"problem": "The arguments must be one JSON object."})
    call.arguments = arguments.strip() or "{}"
    if (tool := tools.get(name)) is None:
        call.problem = f"There is no tool {name!r}. There are: {', '.join(tools) or 'none'}."
        return call
    if tool.handler.type == "ChatRequest":
        payload = {"text": payload.get("text"), "content": [{"type": "text", "text": payload.get("text")}]}
    if "user_id" in tool.schema["properties"]:
        payload["user_id"] = user_id
    try:
        call.to, call.type, call.payload = str(tool.target), tool.handler.type, orjson.dumps(payload).decode()
    except orjson.JSONEncodeError:
        call.problem = "The arguments are nested too deeply."
    return call


async def run_call(call: ToolCall, ctx: Context, timeout: float) -> str:
    """Run a tool call, and return its result for the model.

    Like a user, the model learns a refusal's reason, but not an exception's text.
    """
    if call.problem:
        return f"Error: {call.problem}"
    try:
        answer = await ctx.ask(call.to, RawMessage(call.type, orjson.loads(call.payload)), timeout=timeout)
    except Refused as refusal:
        return f"Refused: {refusal.reason}"
    except InvalidValue as error:
        return f"Error: {error}"
    except AskTimeout:
        return "Error: The tool did not answer in time. It may still do what was asked, so do not repeat it."
    except (RemoteError, Deadlock, Superseded, UnknownAgent) as error:
        error_type = error.error_type if isinstance(error, RemoteError) else type(error).__name__
        if error_type == "Unhandled":  # The arguments did not fit, so no handler ran.
            return f"Error: {str(error).partition(': ')[2]}"
        ctx.logger.warning("A tool failed", tool=call.name, error_type=error_type)
        return "Error: The tool failed."
    return answer if isinstance(answer, str) else orjson.dumps(answer).decode()


def _tools(wanted: Sequence[Reference], directory: Directory) -> Iterator[Tool]:
    for reference in wanted:
        agent = directory[reference.target.type]
        answering = [handler for handler in agent.handlers if handler.requests]
        handlers = [handler for handler in answering if handler.name == reference.handler]
        written = f"{agent.id}.{reference.handler}"
        if not handlers:
            names = dict.fromkeys(handler.name for handler in answering)
            hint = did_you_mean(reference.handler, names) or f" It has: {', '.join(names) or 'none'}."
            raise DefinitionError(f"The tool {written} is not an @rpc handler of {agent.id!r}.{hint}")
        for handler in handlers:
            if "properties" not in _unwrapped(handler.json_schema):
                raise DefinitionError(
                    f"The tool {written} must take a model or dataclass with a JSON schema."
                )
            # A request goes by its type, so the arguments would choose among the handlers of that type.
            for other in answering:
                if other.type == handler.type and Reference(reference.target, other.name) not in wanted:
                    raise DefinitionError(
                        f"The tool {written} would let the model reach {agent.id}.{other.name}, which also "
                        f"takes {handler.type}. List both, or give one a message type of its own."
                    )
            name = reference.name if len(handlers) == 1 else _function_name(reference.name, handler.type)
            yield Tool(name, reference.target, handler)


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline the top-level reference of a recursive class's schema, because servers expect an object."""
    if "$ref" not in schema:
        return schema
    return {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}


def _function_name(*words: str) -> str:
    whole = "_".join(words)
    name = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
    if len(name) <= _LONGEST_NAME and whole.isascii():
        return name
    return f"{name[: _LONGEST_NAME - 9]}_{derive_id(whole)[:8]}"

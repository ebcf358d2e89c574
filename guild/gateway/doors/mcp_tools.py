"""The handlers in `gateway.mcp_tools`, as MCP tools.

A client chooses a tool and its arguments, and nothing else. The instance comes from the guild file and the
token, and so does a message's `user_id`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mcp import types

from guild.core.directory import AgentInfo, Directory, HandlerInfo
from guild.core.errors import DefinitionError
from guild.core.ids import DEFAULT_KEY, AgentId
from guild.core.messages import RawMessage
from guild.core.users import ChatRequest
from guild.spec.gateway import split_tool


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    target: AgentId
    agent: AgentInfo
    handler: HandlerInfo

    @property
    def _chats(self) -> bool:
        return self.handler.type == ChatRequest.__name__

    @property
    def schema(self) -> dict[str, Any]:
        if self._chats:
            return {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
        schema = self.handler.json_schema
        if "$ref" in schema:  # That of a recursive class, where MCP wants an object.
            return {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
        return schema

    def describe(self) -> types.Tool:
        schema = self.schema
        fields = {name: field for name, field in schema["properties"].items() if name != "user_id"}
        required = [name for name in schema.get("required", ()) if name != "user_id"]
        own = self.agent.description if self._chats else ""
        return types.Tool(
            name=self.name,
            description=own
            or self.handler.description
            or schema.get("description")
            or self.agent.description,
            input_schema=schema | {"properties": fields, "required": required},
            annotations=types.ToolAnnotations(read_only_hint=True) if self.handler.query else None,
        )

    def message(self, arguments: dict[str, Any], user_id: str) -> RawMessage:
        if self._chats:
            arguments = {"text": (text := arguments.get("text")), "content": [{"type": "text", "text": text}]}
        named = self._chats or "user_id" in self.schema["properties"]
        return RawMessage(self.handler.type, arguments | {"user_id": user_id} if named else arguments)


def find_tools(listed: Sequence[str], directory: Directory) -> dict[str, Tool]:
    """Raises `DefinitionError` or `UnknownAgent` if the list does not fit the guild."""
    wanted, tools = list(dict.fromkeys(map(split_tool, listed))), {}
    for target, handler in wanted:
        for tool in _tools(target, handler, directory[target.type], wanted):
            if tool.name in tools:
                raise DefinitionError(f"Two tools would have the name {tool.name!r}. Drop one.")
            tools[tool.name] = tool
    return tools


def _tools(target: AgentId, name: str, agent: AgentInfo, wanted: list[tuple[AgentId, str]]) -> Iterator[Tool]:
    """A handler that takes several types is a tool for each."""
    answering = [handler for handler in agent.handlers if handler.requests]
    if not (handlers := [handler for handler in answering if handler.name == name]):
        raise DefinitionError(f"The agent {agent.id!r} has no @rpc handler {name!r}.")
    for handler in handlers:
        for other in answering:
            if other.type == handler.type and (target, other.name) not in wanted:
                raise DefinitionError(
                    f"{agent.id}.{name} would open {agent.id}.{other.name} too, since a request goes by its "
                    f"type. List both, or give one a type other than {handler.type}."
                )
        key, kind = "" if target.key == DEFAULT_KEY else target.key, handler.type if len(handlers) > 1 else ""
        words = agent.id, key, name, kind
        tool = Tool(re.sub(r"[^A-Za-z0-9_-]", "_", "_".join(filter(None, words))), target, agent, handler)
        if "properties" not in tool.schema:
            raise DefinitionError(f"{agent.id}.{name} must take a model or dataclass with a JSON schema.")
        yield tool

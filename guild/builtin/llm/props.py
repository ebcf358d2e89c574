"""The properties of an `LLMAgent`, as a guild file gives them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from guild.builtin.llm.schemas import function_name
from guild.core.agent import BaseAgentProps
from guild.core.context import QUESTION_TIMEOUT
from guild.core.durations import Seconds
from guild.core.extras import install_hint
from guild.core.ids import DEFAULT_KEY, AgentId, check_name
from guild.core.threads import check_user_id
from guild.core.users import ChatRequest

_OWN_OPTIONS = frozenset({"model", "messages", "stream", "tools", "tool_choice", "n"})


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("Give the server's whole address, as in http://localhost:11434/v1")
    return url


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("Give the name of a variable in capitals, as in MODEL_KEY, not the key itself")
    return name


_Url = Annotated[str, AfterValidator(_check_url)]
_Variable = Annotated[str, AfterValidator(_check_variable)]
_Name = Annotated[str, AfterValidator(lambda name: check_name(name, "name"))]
_Approvers = Annotated[
    list[Annotated[str, AfterValidator(check_user_id)]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1),
]


@dataclass(frozen=True, slots=True)
class Reference:
    """An entry of `tools` that names a handler."""

    target: AgentId
    handler: str

    @classmethod
    def read(cls, text: str) -> Self:
        target, _, handler = text.rpartition(".")
        if not target or not handler.isidentifier():
            raise ValueError(f"{text!r} is not a tool. Write agent.handler, as in orders.look_up")
        return cls(AgentId.from_str(target), handler)

    @property
    def name(self) -> str:
        key = [] if self.target.key == DEFAULT_KEY else [self.target.key]
        return function_name(self.target.type, *key, self.handler)


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)


class ToolProps(_Part):
    name: str
    approval: _Approvers | None = None


_ToolEntry = Annotated[
    Annotated[str, Tag("name")] | Annotated[ToolProps, Tag("mapping")],
    Discriminator(lambda given: "mapping" if isinstance(given, dict | ToolProps) else "name"),
]


class McpServerProps(_Part):
    command: list[str] | None = Field(None, min_length=1)
    """A program that speaks MCP on its standard streams."""
    env: dict[str, str] = Field(default_factory=dict)
    """Its variables. Of the worker's own, it gets only a few, such as `PATH`."""
    cwd: Path = Path()
    """Its folder, relative to the guild file."""
    url: _Url | None = None
    token_env: _Variable | None = None
    only: list[str] | None = None
    """The tools that the model is offered. Without it, all are."""

    @model_validator(mode="after")
    def _check_address(self, info: ValidationInfo) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("An MCP server has either a `command` or a `url`")
        if self.command and self.token_env:
            raise ValueError("`token_env` is for a `url`. Give a command its secrets in `env`")
        self.cwd = (info.context or {}).get("folder", Path()) / self.cwd
        return self


class LLMAgentProps(BaseAgentProps):
    model_config = ConfigDict(hide_input_in_errors=True)

    model: str = Field(min_length=1)
    base_url: _Url | None = None
    """Without it, `OPENAI_BASE_URL`, or else OpenAI's own service."""
    api_key_env: _Variable | None = None
    """The variable that holds the key. Without it, `OPENAI_API_KEY` is used if it is set."""
    system_prompt: str = ""
    mcp_servers: dict[_Name, McpServerProps] = Field(default_factory=dict)
    tools: list[_ToolEntry] = Field(default_factory=list)
    """`@rpc` handlers, as `agent.handler` or `agent/key.handler`, and the MCP tools that need approval."""
    handoffs: list[_Name] = Field(default_factory=list)
    """The agents to which the model may hand the thread."""
    attachments: list[Literal["image", "file"]] = ["image", "file"]
    """The kinds of part that the model can read. Of any other, it is only told."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `temperature`. One that is null is left out."""
    limit: str | None = None
    """One of the guild's `limits`, at which each request waits its turn."""
    max_rounds: int = Field(8, ge=1)
    """Calls of the model in one turn. The last may not use tools."""
    max_retries: int = Field(2, ge=0)
    """Repeats of a request that failed before its answer began."""
    output_retries: int = Field(2, ge=0)
    """How often a typed output that does not fit goes back to the model."""
    structured_output: bool = True
    """Whether the server takes a JSON schema as its `response_format`."""
    show_tool_results: bool = False
    """Whether the user's `tool` events have the results."""
    timeout: Seconds = 60.0
    """How long the server may stay silent."""
    tool_timeout: Seconds = 30.0
    approval_timeout: Seconds = QUESTION_TIMEOUT

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if own := sorted(_OWN_OPTIONS & options.keys()):
            raise ValueError(f"The agent decides {', '.join(own)} itself. Remove that from the options")
        return options

    @field_validator("handoffs")
    @classmethod
    def _drop_repeats(cls, handoffs: list[str]) -> list[str]:
        return list(dict.fromkeys(handoffs))

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[str | ToolProps], info: ValidationInfo) -> list[str | ToolProps]:
        named: dict[str, ToolProps] = {}
        for tool in _entries(tools):
            on_server = _server_of(tool, info.data.get("mcp_servers", ()))
            name = tool.name if on_server else Reference.read(tool.name).name
            if (first := named.setdefault(name, tool)) != tool:
                raise ValueError(f"The tools {first.name!r} and {tool.name!r} would have one name. Drop one")
        return tools

    @model_validator(mode="after")
    def _check_sdks(self) -> Self:
        if find_spec("openai") is None:
            raise ValueError(f"LLMAgent needs the openai package. Run: {install_hint('llm')}")
        if self.mcp_servers and find_spec("mcp") is None:
            raise ValueError(f"`mcp_servers` needs the mcp package. Run: {install_hint('mcp')}")
        return self

    def references(self) -> dict[Reference, list[str] | None]:
        """The handlers among the tools, each with those who approve its calls."""
        handlers = (each for each in _entries(self.tools) if not _server_of(each, self.mcp_servers))
        return {Reference.read(each.name): each.approval for each in handlers}

    def mcp_approvals(self, server: str) -> dict[str, list[str] | None]:
        own = (each for each in _entries(self.tools) if _server_of(each, self.mcp_servers) == server)
        return {each.name.removeprefix(f"{server}."): each.approval for each in own}

    def agent_references(self) -> dict[str, list[str]]:
        return {"tools": [str(each.target) for each in self.references()], "handoffs": self.handoffs}

    def handler_references(self) -> dict[str, list[tuple[str, str | type]]]:
        return {
            "tools": [(each.target.type, each.handler) for each in self.references()],
            "handoffs": [(agent, ChatRequest) for agent in self.handoffs],
        }

    def limit_references(self) -> dict[str, list[str]]:
        return {"limit": [self.limit] if self.limit else []}


def _entries(tools: list[str | ToolProps]) -> list[ToolProps]:
    return [ToolProps(name=each) if isinstance(each, str) else each for each in tools]


def _server_of(tool: ToolProps, servers: Iterable[str]) -> str | None:
    return next((server for server in servers if tool.name.startswith(f"{server}.")), None)

"""The properties of an `LLMAgent`, as a guild file gives them."""

import re
from importlib.util import find_spec
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from guild.builtin.llm_tools import read_reference
from guild.core.agent import BaseAgentProps
from guild.core.durations import Seconds
from guild.core.extras import install_hint

_OWN_OPTIONS = frozenset({"model", "messages", "stream", "tools", "tool_choice", "n"})


class LLMAgentProps(BaseAgentProps):
    model_config = ConfigDict(hide_input_in_errors=True)

    model: str = Field(min_length=1)
    base_url: str | None = None
    """Without it, `OPENAI_BASE_URL`, or else OpenAI's own service."""
    api_key_env: str | None = None
    """The variable that holds the key. Without it, `OPENAI_API_KEY` is used if it is set."""
    system_prompt: str = ""
    tools: list[str] = Field(default_factory=list)
    """`@rpc` handlers, as `agent.handler` or `agent/key.handler`."""
    attachments: list[Literal["image", "file"]] = ["image", "file"]
    """The kinds of part that the model can read. Of any other, it is only told."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `temperature`."""
    max_rounds: int = Field(8, ge=1)
    """Calls of the model in one turn. The last may not use tools."""
    max_retries: int = Field(2, ge=0)
    """Repeats of a request that failed before its answer began."""
    timeout: Seconds = 60.0
    """How long the server may stay silent."""
    tool_timeout: Seconds = 30.0

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("Give the server's whole address, as in http://localhost:11434/v1")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _check_api_key_env(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("Give the name of a variable in capitals, as in MODEL_KEY, not the key itself")
        return name

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[str]) -> list[str]:
        named: dict[str, str] = {}
        for tool in tools:
            if (first := named.setdefault(read_reference(tool).name, tool)) != tool:
                raise ValueError(f"{first!r} and {tool!r} would have one name for the model. Drop one")
        return list(named.values())

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if own := sorted(_OWN_OPTIONS & options.keys()):
            raise ValueError(f"The agent decides {', '.join(own)} itself. Remove that from the options")
        return options

    @model_validator(mode="after")
    def _check_sdk(self) -> Self:
        if find_spec("openai") is None:
            raise ValueError(f"LLMAgent needs the openai package. Run: {install_hint('llm')}")
        return self

    def agent_references(self) -> dict[str, list[str]]:
        return {"tools": [str(read_reference(tool).target) for tool in self.tools]}

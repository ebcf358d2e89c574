"""The properties of an `A2AAgent`, as a guild file gives them."""

from importlib.util import find_spec
from typing import Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from guild.core.agent import BaseAgentProps
from guild.core.durations import Seconds
from guild.core.extras import install_hint
from guild.spec.gateway import VariableName


class A2AAgentProps(BaseAgentProps):
    model_config = ConfigDict(hide_input_in_errors=True)

    url: str
    """The server's address, under which it has /.well-known/agent-card.json."""
    token_env: VariableName | None = None
    """The worker's environment variable that holds a bearer token."""
    timeout: Seconds = 60.0
    """How long the server may stay silent."""
    attempts: int = Field(8, ge=1)
    """Tries at reaching the server, with growing pauses, before the turn fails."""
    poll_interval: Seconds = 1.0
    """How often a task is read if the server does not stream, and the longest wait for a cancel."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("Give the server's address alone, as in https://agents.example.com")
        return url

    @model_validator(mode="after")
    def _check_sdk(self) -> Self:
        if find_spec("a2a") is None:
            raise ValueError(f"A2AAgent needs the a2a-sdk package. Run: {install_hint('a2a')}")
        return self

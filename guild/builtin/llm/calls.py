"""A tool as the model is offered it, a call of one as it is planned, and the call's result. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel

from guild.builtin.llm.completion import Message
from guild.builtin.llm.schemas import Schema
from guild.builtin.model_turns import Approvers

Kind = Literal["handler", "step", "inline", "mcp", "handoff"]
Arguments = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    kind: Kind
    to: str
    """The instance, the method, the MCP server, or the agent that takes over."""
    type: str = ""
    """The request's message type, or the tool's name on its MCP server."""
    prepare: Callable[[Arguments], Arguments] = dict
    """Turns the model's arguments into those of the call. It may raise `ValidationError`."""
    approval: Approvers | Callable[[Arguments], Approvers | None] | None = None
    """A function gets the prepared arguments."""

    def offer(self) -> Message:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ToolCall(BaseModel):
    """A call that the model made, and either what it comes to or what is wrong with it.

    Part of the storage format. Format 1 has the fields up to `problem`.
    """

    id: str
    name: str
    arguments: str = "{}"
    """Always a JSON object: servers parse it when it is sent back to them."""
    to: str = ""
    type: str = ""
    payload: str = ""
    problem: str = ""
    kind: Kind = "handler"
    approvers: list[str] | None = None
    attached: Message = {}
    """What else the server put in the call."""

    @property
    def hands_off(self) -> bool:
        return self.kind == "handoff" and not self.problem


class Result(BaseModel):
    """What the model is told of a call. Part of the storage format."""

    text: str
    status: Literal["done", "failed", "refused"] = "done"

    @classmethod
    def failed(cls, problem: str) -> Self:
        return cls(text=f"Error: {problem}", status="failed")

    @classmethod
    def refused(cls, reason: str) -> Self:
        return cls(text=f"Refused: {reason}", status="refused")

    @classmethod
    def unknown(cls) -> Self:
        return cls.failed(
            "The tool did not answer in time. It may still do what was asked, so do not repeat it."
        )

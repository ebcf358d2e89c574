"""The classes with which users define a dialogue, bind it to messages and attach handlers to its moves."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from guild.core.context import Context
from guild.core.durations import Duration
from guild.core.errors import DefinitionError
from guild.core.handlers import Mark, MethodT, optional_seconds
from guild.core.messages import message_type
from guild.core.sessions import DialogueGraph, DialogueProtocol, Edge

EXPIRY = "(expired)"
"""Stands where an edge's name would, for the notice that a session has expired."""

DefaultHandler = Callable[[Any, Any, Context], Awaitable[None]]
DefaultT = TypeVar("DefaultT", bound=DefaultHandler)


@message_type("guild.DialogueExpired")
class DialogueExpired(BaseModel):
    """Both sides get this when an open session has had no move for its idle time."""

    session_id: str
    state: str


class Dialogue(DialogueGraph):
    """An abstract pattern of moves. A node with no way out ends the dialogue."""

    def extend(self, name: str, version: str | None = None, *, edges: Iterable[Edge]) -> "Dialogue":
        """A new pattern with these edges, and their nodes, added."""
        return Dialogue(name, version or self.version, [*self.edges, *edges], description=self.description)

    def bind(self, name: str, messages: Mapping[str, type] | None = None, /, **more: type) -> "BoundDialogue":
        """Give each edge its message class, by keyword or in a mapping."""
        return BoundDialogue(name, self, {**(messages or {}), **more})


class BoundDialogue(DialogueProtocol):
    """A pattern with a message class on each edge, and the decorators for its handlers.

    `Dialogue.bind` makes one.
    """

    pattern: Dialogue

    def __init__(self, name: str, pattern: Dialogue, messages: Mapping[str, type]) -> None:
        super().__init__(name, pattern, messages)
        self.defaults: dict[str, DefaultHandler] = {}

    def on(
        self, edge: str, *, retries: int | None = None, timeout: Duration | None = None
    ) -> Callable[[MethodT], MethodT]:
        """Mark the method that handles the peer's move along this edge."""
        return MoveMark(
            retries=retries, timeout=optional_seconds(timeout), move=(self, self._check_edge(edge))
        )

    def on_expired(self, method: MethodT) -> MethodT:
        """Mark the method that gets `DialogueExpired`."""
        return MoveMark(move=(self, EXPIRY))(method)

    def default(self, edge: str) -> Callable[[DefaultT], DefaultT]:
        """Mark a function `(agent, message, ctx)` as this edge's handler in agents that have none."""
        self._check_edge(edge)

        def register(function: DefaultT) -> DefaultT:
            is_async = bool(inspect.iscoroutinefunction(function))
            if not is_async or len(inspect.signature(function).parameters) != 3:
                raise DefinitionError(
                    f"Write the default for {edge!r} as `async def f(agent, message, ctx)`."
                )
            self.defaults[edge] = function
            return function

        return register


@dataclass(frozen=True, slots=True, kw_only=True)
class MoveMark(Mark):
    """Marks a method as the handler of one move in a dialogue."""

    move: tuple[BoundDialogue, str]
    """The dialogue, and the name of the edge or `EXPIRY`."""

"""The classes that users derive their agents from."""

import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from guild.core.codec import codec_for
from guild.core.context import Context
from guild.core.errors import DefinitionError
from guild.core.ids import AgentId
from guild.core.props import BaseAgentProps, Scope
from guild.core.protocols import Protocol

__all__ = [
    "Agent",
    "AgentMetadata",
    "BaseAgent",
    "BaseAgentProps",
    "Identity",
    "RoutedAgent",
    "Scope",
    "being_made",
]


@dataclass(frozen=True, slots=True)
class AgentMetadata:
    type: str
    key: str
    name: str
    description: str


Identity = tuple[AgentId, AgentMetadata, BaseAgentProps, Mapping[str, object]]
"""The last part has the resources, by attribute."""

being_made: ContextVar[Identity | None] = ContextVar("being_made", default=None)
"""Set while a worker calls a class or factory, so that `__init__` can use `id`, `props` and resources."""


class BaseAgent:
    """An agent with one entry point, `on_message`. One instance exists per key.

    Annotate `props` and `state` with your own models. Other attributes are a cache: they are lost
    whenever the instance is evicted or moves, and are not rolled back when a handler fails.

    A class attribute `signals` lists the message classes that are kept for a later `ctx.wait_for`.
    """

    scope: ClassVar[Scope | None] = None
    protocols: ClassVar[Sequence[Protocol]] = ()

    id: AgentId
    metadata: AgentMetadata
    props: BaseAgentProps
    state: Any

    def __init_subclass__(cls, **options: Any) -> None:
        """Remember the classes that a function had defined by then, which text annotations may name."""
        super().__init_subclass__(**options)
        function = cls.__qualname__.rpartition(".<locals>.")[0]
        frame = inspect.currentframe()
        found: dict[str, type] = {}
        while function and frame:
            if f"{function}.".startswith(f"{frame.f_code.co_qualname}."):
                found = {
                    name: each for name, each in frame.f_locals.items() if isinstance(each, type)
                } | found
            frame = frame.f_back
        setattr(cls, "__guild_locals__", getattr(cls, "__guild_locals__", {}) | found)  # noqa: B010

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if identity := being_made.get():
            self.id, self.metadata, self.props, resources = identity
            if resources:
                self.__dict__.update(resources)
        return self

    async def on_message(self, message: Any, ctx: Context) -> Any:
        """Handle any message. The annotation of `message` says which classes to read it as."""
        raise DefinitionError(f"{type(self).__name__} has no handler for {type(message).__name__}.")

    async def on_start(self) -> None:
        """Runs each time the instance is loaded into a worker, once its state is in place."""

    async def close(self) -> None:
        """Runs when the instance leaves a worker. It does not run if the worker dies."""

    async def save_state(self) -> Mapping[str, Any]:
        """The state to commit, as JSON data. Override it together with `load_state`."""
        if not hasattr(self, "state"):
            return {}
        return dict(codec_for(type(self.state)).adapter.dump_python(self.state, mode="json"))

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Take on what `save_state` returned: when loaded, and again after a handler has failed."""
        if hasattr(self, "state"):
            self.state = codec_for(type(self.state)).validator.validate_python(state, by_name=True)


class Agent(BaseAgent):
    """An agent whose methods, marked `@event`, `@rpc` or `@message_handler`, take messages by type."""


RoutedAgent = Agent

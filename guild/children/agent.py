"""Makes the agent class that stands for a child, from what the child declares."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, cast

from pydantic import ConfigDict

from guild.children.messages import Payload, payload_class, screened
from guild.children.process import Process
from guild.children.program import Program
from guild.children.protocol import Declaration, HandlerDeclaration
from guild.children.run import ChildRun, State
from guild.children.supervisor import Supervisor
from guild.core.agent import Agent, BaseAgentProps
from guild.core.context import Context
from guild.core.errors import DefinitionError, InvalidValue
from guild.core.handlers import Mark, cron, every, optional_seconds, query
from guild.core.ids import check_name
from guild.core.users import ChatRequest


class ChildProps(BaseAgentProps):
    """Only the child knows which properties it takes."""

    model_config = ConfigDict(extra="allow")


class ChildAgent(Agent):
    props: ChildProps
    _declared: ClassVar[Declaration]
    _supervisor: Supervisor
    """The worker supplies it, as it does a resource."""

    def __init__(self) -> None:
        self._state = State(self._declared.get("state"))

    def _run(self, ctx: Context) -> ChildRun:
        control, schemas = cast(Any, ctx)._control(), self._declared.get("schemas", {})
        return ChildRun(self._supervisor, ctx, control, self.id.key, self._state, schemas)


class StatefulChildAgent(ChildAgent):
    async def save_state(self) -> Mapping[str, Any]:
        state: Mapping[str, Any] = screened(self._state.value, self._supervisor.settings)
        return state

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """A field that the stored state lacks gets the value that a new instance has."""
        self._state.value, self._state.replaced = {**self._declared["state"], **state}, True


def agent_class(program: Program) -> type[ChildAgent]:
    """Start the child once, to learn its handlers. Raises `DefinitionError`.

    Like an import, it blocks. It uses a thread, because its caller may be inside an event loop.
    """
    with ThreadPoolExecutor(1) as pool:
        declared = pool.submit(asyncio.run, _ask_for_declaration(program)).result()
    try:
        return _class_for(program.agent, declared)
    except (DefinitionError, InvalidValue) as error:
        raise DefinitionError(f"{program} declared something that cannot work. {error}") from None


async def _ask_for_declaration(program: Program) -> Declaration:
    process = Process(program)
    try:
        return await process.start()
    finally:
        await process.stop()


def _class_for(agent_id: str, declared: Declaration) -> type[ChildAgent]:
    schemas, handlers = declared.get("schemas", {}), declared["handlers"]
    chats = any(handler.get("type", handler["name"]) == ChatRequest.__name__ for handler in handlers)
    members: dict[str, Any] = {
        "_declared": declared,
        "scope": declared.get("scope", "user" if chats else None),
        "signals": [payload_class(n, schemas.get(n, {}), checked=True) for n in declared.get("signals", ())],
    }
    taken = {*dir(ChildAgent), *members, "id", "metadata", "props", "state"}
    for handler in handlers:
        if (name := check_name(handler["name"], "handler name")) in taken or name.startswith("_"):
            raise DefinitionError(f"The handler name {name!r} is repeated, or is Guild's own. Use another.")
        taken.add(name)
        message_type = handler.get("type", name)
        members[name] = _method(handler, payload_class(message_type, schemas.get(message_type, {})))
    return type(agent_id, (StatefulChildAgent if "state" in declared else ChildAgent,), members)


def _method(handler: HandlerDeclaration, takes: type[Payload]) -> Callable[..., Any]:
    name, kind = handler["name"], handler["kind"]

    async def on_message(self: ChildAgent, message: Payload, ctx: Context) -> Any:
        return await self._run(ctx).execute(name, message.root)

    async def on_tick(self: ChildAgent, ctx: Context) -> Any:
        return await self._run(ctx).execute(name, None)

    on_message.__annotations__, on_message.__doc__ = {"message": takes}, handler.get("description")
    if "answer" in handler:
        on_message.__annotations__["return"] = payload_class("Answer", handler["answer"])
    if kind == "query":
        return query(on_message)
    if kind == "schedule":
        if ("every" in handler) == ("cron" in handler):
            raise DefinitionError(f"The schedule {name!r} needs exactly one of `every` and `cron`.")
        if "every" in handler:
            return every(handler["every"])(on_tick)
        return cron(handler["cron"], tz=handler.get("tz", "UTC"))(on_tick)
    if kind == "event" and handler.get("busy", "queue") != "queue":
        raise DefinitionError(f"`busy` applies to requests, and {name!r} handles an event.")
    timeout, busy = optional_seconds(handler.get("timeout")), handler.get("busy", "queue")
    return Mark(kind == "event", kind == "rpc", None, handler.get("retries"), timeout, busy)(on_message)

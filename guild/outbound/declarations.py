"""Describes the agents that a process can run, and declares them in the guild's directory."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Union

from pydantic import PydanticUserError, ValidationError

from guild.core.agent import BaseAgent, BaseAgentProps
from guild.core.blueprint import Blueprint, Handler, blueprint_of
from guild.core.codec import codec_for, explain
from guild.core.dialogues import BoundDialogue
from guild.core.directory import AgentInfo, Directory, HandlerInfo, ProtocolInfo, ProxyInfo
from guild.core.errors import DefinitionError
from guild.core.ids import AgentId, check_name
from guild.core.messages import RawMessage, wire_name
from guild.core.outcomes import Deferred, Forwarded
from guild.core.protocols import Protocol
from guild.core.users import UserProxyAgentProps
from guild.core.workflows.requests import answer_of
from guild.outbound.catalog import Edit, StoredLimit
from guild.spec.agents import resolve
from guild.spec.models import AgentSpec, GuildSpec
from guild.streams.keys import Keys


@dataclass(eq=False)
class Hosting:
    """An agent that this process can run."""

    spec: AgentSpec
    blueprint: Blueprint
    props: BaseAgentProps
    factory: Callable[..., Any] | None = None
    ready_made: dict[str, BaseAgent] = field(default_factory=dict)
    """Registered instances by key."""
    first_states: dict[str, bytes | None] = field(default_factory=dict)
    """The state that each of those came with, to go back to until Redis has one."""
    resources: dict[str, object] = field(default_factory=dict)
    """The open resources that each of its objects gets, by attribute."""
    outdated: bool = False
    """Whether the guild has a newer revision of it, which may have stored state fields unknown here."""

    @classmethod
    def of(cls, agent: AgentSpec, guild: GuildSpec) -> "Hosting":
        return cls(agent, *resolve(agent, guild))


def registered(
    guild: GuildSpec, agent_id: str, cls: type[BaseAgent], factory: Callable[..., Any] | None
) -> Hosting:
    """Describe an agent that was added in code. A spec of the same id supplies all but its class."""
    blueprint = blueprint_of(cls)
    spec = next((agent for agent in guild.agents if agent.id == agent_id), None)
    spec = spec or AgentSpec.model_validate({"id": check_name(agent_id, "agent type"), "class_name": cls})
    # A fake that stands in for a real agent need not declare that one's properties.
    properties = {} if blueprint.props_class is BaseAgentProps else spec.properties
    try:
        props = blueprint.props_class.model_validate(properties)
    except ValidationError as error:
        raise DefinitionError(
            f"{cls.__name__} needs properties ({explain(error)}). "
            "List the agent in the spec, or give them defaults."
        ) from None
    if factory is None or _takes_arguments(factory):
        return Hosting(spec, blueprint, props, factory)
    return Hosting(spec, blueprint, props, lambda _: factory())


def with_instance(guild: GuildSpec, before: Hosting | None, agent_id: AgentId, agent: BaseAgent) -> Hosting:
    if before is None or type(agent) is not before.blueprint.cls:
        before = registered(guild, agent_id.type, type(agent), None)
    agent.id = agent_id
    return replace(before, ready_made=before.ready_made | {agent_id.key: agent})


def _takes_arguments(factory: Callable[..., Any]) -> bool:
    if not callable(factory):
        raise DefinitionError(
            "factory= is a function that makes an instance. For an object, use register_instance."
        )
    return any(
        each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        for each in inspect.signature(factory).parameters.values()
    )


def describe(hosting: Hosting, guild: GuildSpec, worker_id: str | None = None) -> AgentInfo:
    spec, blueprint, props = hosting.spec, hosting.blueprint, hosting.props
    proxy = None
    if isinstance(props, UserProxyAgentProps):
        proxy = ProxyInfo.model_validate(props, from_attributes=True)
    return AgentInfo(
        id=spec.id,
        name=spec.name,
        description=spec.description,
        scope=spec.scope or blueprint.scope,
        partitions=spec.partitions or guild.settings.partitions,
        user_facing=spec.user_facing,
        revision=guild.revision,
        topics=spec.topics,
        handlers=(
            *map(_describe_handler, blueprint.handlers),
            *map(_describe_signal, blueprint.signals.values()),
        ),
        maps=tuple(blueprint.maps),
        protocols=tuple(_describe_protocol(protocol, blueprint) for protocol in blueprint.protocols.values()),
        periods={name: h.mark.period for name, h in blueprint.scheduled.items() if h.mark.period},
        crons={name: h.mark.crons for name, h in blueprint.scheduled.items() if h.mark.crons},
        proxy=proxy,
        host=worker_id if hosting.ready_made else None,
    )


def _describe_handler(handler: Handler) -> HandlerInfo:
    takes_any = handler.takes in (Any, RawMessage)
    return HandlerInfo(
        name=handler.name,
        type="*" if takes_any else wire_name(handler.takes),
        events=handler.mark.events,
        requests=handler.mark.requests,
        description=inspect.cleandoc(handler.function.__doc__ or ""),
        query=handler.mark.query,
        answer_schema=_answer_schema(handler) if handler.mark.requests else {},
        **({} if takes_any else _schemas(handler.takes)),
    )


def _describe_signal(cls: type) -> HandlerInfo:
    return HandlerInfo(name="signals", type=wire_name(cls), events=True, requests=False, **_schemas(cls))


def _schemas(cls: type) -> dict[str, Any]:
    with suppress(PydanticUserError):
        codec = codec_for(cls)
        by_name = codec.wire_schema
        return {"json_schema": codec.schema, "wire_schema": None if by_name == codec.schema else by_name}
    return {}


def _answer_schema(handler: Handler) -> dict[str, Any]:
    """By the handler's annotation, or else by the answer that a `Request` names."""
    known = handler.returns and not any(each in (Deferred, Forwarded, RawMessage) for each in handler.returns)
    with suppress(PydanticUserError, TypeError):
        if answer := Union[handler.returns] if known else answer_of(handler.takes):  # noqa: UP007
            return codec_for(answer).wire_schema
    return {}


def _describe_protocol(protocol: Protocol, blueprint: Blueprint) -> ProtocolInfo:
    responds = not isinstance(protocol, BoundDialogue) or any(
        (protocol.name, edge.name) in blueprint.moves
        for edge in protocol.pattern.edges
        if edge.source is None
    )
    return ProtocolInfo(
        name=protocol.name, version=protocol.version, digest=protocol.digest, responds=responds
    )


def declaration(
    guild: GuildSpec, agents: Sequence[AgentInfo], keys: Keys, *, overwrite: bool
) -> Callable[[Directory, Edit], None]:
    """Add the agents that are missing or older. With `overwrite`, update those of the same revision too."""

    def declare(directory: Directory, edit: Edit) -> None:
        about = edit.about
        if not about.name or ((overwrite or agents) and _replaces(guild.revision, about.revision, overwrite)):
            about.name, about.description, about.revision = guild.name, guild.description, guild.revision
            about.settings = guild.settings.model_dump(exclude_defaults=True)
            about.routes = [route.model_dump(by_alias=True) for route in guild.routes] or about.routes
            about.gateway = guild.gateway.model_dump(mode="json", exclude_defaults=True)
            about.limits = {name: StoredLimit(**dict(limit)) for name, limit in guild.limits.items()}
        for new in agents:
            old = directory.agents.get(new.id)
            if old and not _replaces(new.revision, old.revision, overwrite):
                continue
            stored = old or about.retired.pop(new.id, None)
            if stored and stored.partitions != new.partitions:
                edit.must_be_empty |= _partition_change(stored, new, keys)
            agent = _merged(new, old) if old else new
            if (
                stored and stored.maps
            ):  # Removing an instance must still find a map that the code has dropped.
                agent = agent.model_copy(update={"maps": tuple(dict.fromkeys((*stored.maps, *new.maps)))})
            edit.agents[new.id] = agent

    return declare


def _replaces(new: int, old: int, overwrite: bool) -> bool:
    return new > old or (overwrite and new == old)


def _merged(new: AgentInfo, old: AgentInfo) -> AgentInfo:
    topics = tuple(dict.fromkeys((*new.topics, *old.added_topics)))
    return new.model_copy(
        update={"topics": topics, "added_topics": old.added_topics, "host": new.host or old.host}
    )


def _partition_change(old: AgentInfo, new: AgentInfo, keys: Keys) -> dict[str, str]:
    error = (
        f"The agent {old.id!r} has messages or state in {old.partitions} partitions, so it cannot change to "
        f"{new.partitions}. Set `partitions: {old.partitions}` on it, or give the new agent another id."
    )
    return {
        keys.name_of(key(old.id, number)): error
        for number in range(old.partitions)
        for key in (keys.inbox, keys.state)
    }

"""A guild as data. Two specs are equal if they describe the same guild, wherever they came from."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    WithJsonSchema,
    field_serializer,
    model_validator,
)

from guild.core.agent import BaseAgentProps, Scope
from guild.core.directory import Subscription
from guild.core.durations import Seconds
from guild.core.errors import InvalidValue, did_you_mean
from guild.core.ids import TopicId, shortest_form
from guild.core.settings import Settings
from guild.core.shards import MOST_SHARDS
from guild.core.workflows.limits import Limit
from guild.spec.base import OneOrMany, Recipient, Spec, WireName, Written, valid_name
from guild.spec.gateway import GatewaySpec


def dotted_name(cls: type) -> str:
    """What a guild file would call the class."""
    if cls.__module__.startswith("guild.") and getattr(import_module("guild"), cls.__name__, None) is cls:
        return f"guild.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def _class_name(name: str) -> str:
    parts = name.replace(":", ".").split(".")
    if len(parts) < 2 or not all(parts) or any(mark in name for mark in "/\\\0"):
        raise InvalidValue(f"{name!r} does not name a class. Write it as module.Class, such as bank.Account.")
    return ".".join(parts)


def _command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not (words and words[0]) or any("\0" in word for word in words):
        raise InvalidValue("A command is a program and its arguments, as in [node, pricing.mjs].")
    return words


def _factory(value: Any) -> Any:
    if callable(value):
        return value
    if isinstance(value, str):
        with suppress(InvalidValue):
            return _class_name(value)
    raise InvalidValue(
        f"{value!r} does not name a function. Write it as module.name, such as shop.open_pool."
    )


def _subscription(value: Any) -> Any:
    if isinstance(value, str):
        return {"topic": value}
    for key in value if isinstance(value, Mapping) else ():
        if key not in Subscription.model_fields:
            raise InvalidValue(f"Unknown key {key!r}.{did_you_mean(str(key), Subscription.model_fields)}")
    return value


def _topic(text: str) -> str:
    TopicId.from_str(text)
    return text


class Route(Spec):
    """Where `emit` sends a message, and where a user's goes if it names no target."""

    from_: Annotated[str, valid_name("agent id"), BeforeValidator(shortest_form)] | None = Field(
        None, validation_alias="from", serialization_alias="from"
    )
    """Only messages from this agent."""
    type: WireName | None = None
    """Only messages with this name on the wire."""
    when: str | None = None
    """Only messages for which this JSONata expression is true."""
    to: Recipient | None = None
    """The recipient, as agent or agent/key."""
    topic: Annotated[str, AfterValidator(_topic), Written] | None = None
    """The topic to publish to, as topic or topic/source."""

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        if (self.to is None) == (self.topic is None):
            raise InvalidValue("A route needs exactly one of 'to' and 'topic'.")
        return self


@dataclass(frozen=True, slots=True)
class LiveObjects:
    """The class and the props model that a spec's `class_name` and `properties` stand for, if known."""

    cls: type | None = None
    props: BaseAgentProps | None = None


class AgentSpec(Spec):
    """One agent of a guild."""

    id: Annotated[str, valid_name("agent id")]
    """What other agents call it: letters, digits, '_', '.' and '-'."""
    class_name: Annotated[str, AfterValidator(_class_name)] | None = None
    """Its class, as module.Class."""
    command: Annotated[tuple[Annotated[str, Written], ...], AfterValidator(_command)] | None = Field(
        None, exclude_if=lambda words: words is None
    )
    """In place of a class, a program with its handlers, and the arguments. It runs in this file's folder."""
    name: str = ""
    """What people see. The default is the id."""
    description: str = ""
    """What it does, for the directory."""
    properties: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The fields of the class's `props` model."""
    topics: Annotated[tuple[Annotated[Subscription, BeforeValidator(_subscription)], ...], OneOrMany] = ()
    """The topics, or patterns with `*`, that it subscribes to."""
    scope: Scope | None = None
    """Whether each user has an instance of their own. The default comes from the class."""
    partitions: int | None = Field(None, ge=1, le=1024)
    """The most workers that can share it. The default is settings.partitions."""
    concurrency: int | None = Field(None, ge=1)
    """Running handlers per worker. The default is settings.concurrency."""
    user_facing: bool = False
    """Whether users may name it as their target."""
    state_ttl: Seconds | None = None
    """How long an instance's state is kept after its last message. The default is for ever."""

    # With the fields that they stand for, so that a copy with other values does not inherit them.
    _live_objects: tuple[object, dict[str, Any], LiveObjects] = PrivateAttr(("", {}, LiveObjects()))

    @model_validator(mode="wrap")
    @classmethod
    def _take_objects(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        data, objects = dict(data), LiveObjects()
        if isinstance(given := data.get("class_name"), type):
            data["class_name"], objects = dotted_name(given), LiveObjects(given)
        if isinstance(given := data.get("properties"), BaseAgentProps):
            data["properties"] = given.model_dump(exclude_unset=True, by_alias=True)
            objects = replace(objects, props=given)
        agent = validate(_named(data))
        if agent.class_name is None and agent.command is None:
            raise InvalidValue("The key 'class_name' is missing. Give it a value, or give a 'command'.")
        if agent.class_name and agent.command:
            raise InvalidValue("An agent has a 'class_name' or a 'command', not both. Remove one.")
        set_live_objects(agent, objects)
        return agent

    @field_serializer("properties", when_used="json")
    def _hide_secrets(self, properties: dict[str, Any]) -> dict[str, Any]:
        if (props := live_objects(self).props) is None:
            return properties
        return props.model_dump(mode="json", exclude_unset=True, by_alias=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AgentSpec):
            return NotImplemented
        # As models, "30s" equals 30 and a default equals its absence.
        mine, theirs = live_objects(self).props, live_objects(other).props
        same = self.properties == other.properties or (mine is not None and mine == theirs)
        return same and dict(self, properties=None) == dict(other, properties=None)


class ResourceSpec(Spec):
    """Something that a worker opens once and that its agents share, such as a pool."""

    factory: Annotated[str | Callable[..., Any], PlainValidator(_factory), WithJsonSchema({"type": "string"})]
    """A function or a context manager, plain or async, as module.name."""
    properties: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The factory's keyword arguments."""

    @field_serializer("factory", when_used="json")
    def _name_factory(self, factory: Any) -> str:
        if isinstance(factory, str):
            return factory
        return dotted_name(factory if hasattr(factory, "__qualname__") else type(factory))

    @field_serializer("properties", when_used="json")
    def _hide_values(self, properties: dict[str, Any]) -> dict[str, str]:
        """No model says which of them are secret."""
        return dict.fromkeys(properties, "**********")


class GuildSpec(Spec):
    """A guild: its agents, routes and settings."""

    id: Annotated[str, valid_name("guild id")]
    """Its name in Redis and on the command line: letters, digits, '_', '.' and '-'."""
    name: str = ""
    """What people see. The default is the id."""
    description: str = ""
    """What it is for."""
    revision: int = Field(0, ge=0, lt=10**14)
    """Raise it with each deploy, so that a worker with an older file does not undo a newer one."""
    shards: int = Field(default=1, ge=1, le=MOST_SHARDS)
    """How many Cluster slots it spreads over. Only `guild restore --shards` changes it later."""
    import_paths: Annotated[tuple[Annotated[str, Written], ...], OneOrMany] = ()
    """The folders that hold the agents' modules, relative to this file. The default is its own."""
    env_file: Annotated[str, Written] | None = None
    """A file of environment variables, relative to this file. The real environment wins."""
    resources: dict[Annotated[str, valid_name("resource name")], ResourceSpec] = Field(default_factory=dict)
    """What a worker opens once for its agents, by name."""
    limits: dict[Annotated[str, valid_name("limit name")], Limit] = Field(default_factory=dict)
    """Bounds that the steps of all workers share, by name."""
    settings: Settings = Field(default_factory=lambda: Settings.model_validate({}))
    """Limits and timings."""
    agents: tuple[AgentSpec, ...] = ()
    """The agents. More can be registered while the guild runs."""
    routes: tuple[Route, ...] = ()
    """Where messages without a recipient go. The first match wins."""
    gateway: GatewaySpec = Field(default_factory=GatewaySpec)
    """The doors that its gateways open."""

    _source: Path | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _default_name(cls, data: Any) -> Any:
        return _named(data) if isinstance(data, Mapping) else data

    @property
    def source(self) -> Path | None:
        """The absolute path of the file that it came from; None if it was built in code."""
        return self._source

    def __eq__(self, other: object) -> bool:
        return dict(self) == dict(other) if isinstance(other, GuildSpec) else NotImplemented


def _named(data: Mapping[str, Any]) -> Mapping[str, Any]:
    unnamed = data.get("name", "") == "" and isinstance(data.get("id"), str)
    return {**data, "name": data["id"]} if unnamed else data


def _code(agent: AgentSpec) -> object:
    """What decides the agent's class. One program may serve several agents."""
    return agent.class_name or (agent.command, agent.id)


def live_objects(agent: AgentSpec) -> LiveObjects:
    code, properties, objects = agent._live_objects
    return LiveObjects(
        objects.cls if code == _code(agent) else None,
        objects.props if properties == agent.properties else None,
    )


def set_live_objects(agent: AgentSpec, objects: LiveObjects) -> None:
    agent._live_objects = (_code(agent), dict(agent.properties), objects)


def set_source(spec: GuildSpec, source: Path | None) -> None:
    spec._source = source

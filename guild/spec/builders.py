"""Builders, which make specs in Python instead of from a file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from guild.core.agent import BaseAgent, BaseAgentProps, Scope
from guild.core.directory import Subscription
from guild.core.durations import Duration
from guild.core.ids import TopicId, shortest_form
from guild.core.settings import Settings
from guild.spec.agents import bind
from guild.spec.checks import check_spec
from guild.spec.environment import load_env_file
from guild.spec.files import GuildFile
from guild.spec.gateway import GatewaySpec, WebhookSpec
from guild.spec.models import AgentSpec, GuildSpec, Route, live_objects, set_source
from guild.spec.problems import SpecError, explain, refuse

ModelT = TypeVar("ModelT", bound=BaseModel)


class _Builder:
    """The base of both builders. Setters check nothing and return the builder, and `build_spec` checks."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def set_id(self, id: str) -> Self:
        return self._set(id=id)

    def set_name(self, name: str) -> Self:
        return self._set(name=name)

    def set_description(self, description: str) -> Self:
        return self._set(description=description)

    def _set(self, **fields: Any) -> Self:
        self._fields |= fields
        return self

    def _add(self, field: str, item: Any) -> Self:
        return self._set(**{field: (*self._fields.get(field, ()), item)})

    def _build(self, model: type[ModelT]) -> ModelT:
        try:
            return model.model_validate(self._fields)
        except ValidationError as error:
            raise SpecError.of(explain(error, model)) from None


class AgentBuilder(_Builder):
    """Builds an `AgentSpec` for a class or its dotted name. The id of `OrderDesk` starts as `order_desk`."""

    def __init__(self, agent_class: type[BaseAgent] | str) -> None:
        name = re.split("[.:]", str(getattr(agent_class, "__name__", agent_class)).partition("[")[0])[-1]
        words = re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
        super().__init__(class_name=agent_class, id=words.lower())

    @classmethod
    def for_command(cls, id: str, command: Sequence[str | os.PathLike[str]]) -> Self:
        """Start the spec of an agent whose handlers are in another program."""
        return cls(id)._set(id=id, class_name=None, command=command)

    def set_properties(self, properties: BaseAgentProps | Mapping[str, Any]) -> Self:
        return self._set(properties=properties)

    def add_topic(self, topic: Subscription | TopicId | str, *, key: str | None = None) -> Self:
        """Subscribe to a topic or pattern. With `key`, that one instance gets the events of every source."""
        fields = dict(topic) if isinstance(topic, Subscription) else {"topic": shortest_form(topic)}
        return self._add("topics", fields if key is None else {**fields, "key": key})

    def set_scope(self, scope: Scope | None) -> Self:
        return self._set(scope=scope)

    def set_partitions(self, partitions: int | None) -> Self:
        return self._set(partitions=partitions)

    def set_concurrency(self, concurrency: int | None) -> Self:
        return self._set(concurrency=concurrency)

    def set_user_facing(self, user_facing: bool = True) -> Self:
        return self._set(user_facing=user_facing)

    def set_state_ttl(self, state_ttl: Duration | None) -> Self:
        return self._set(state_ttl=state_ttl)

    def build_spec(self) -> AgentSpec:
        """Return the spec, or raise `SpecError`.

        A dotted name is imported later, by the guild, which knows where to look.
        """
        spec = self._build(AgentSpec)
        if live_objects(spec).cls is not None:
            refuse(bind(spec, None, (spec.id,)))
        return spec


class GuildBuilder(_Builder):
    """Builds a `GuildSpec`, from nothing or on top of a guild file."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._file: GuildFile | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Start from a guild file, or raise `SpecError`.

        The file may name agents that are added before `build_spec`.
        """
        file = GuildFile(path)
        builder = cls(file.spec.id)._set(**dict(file.spec))
        builder._file = file
        return builder.set_name("") if file.spec.name == file.spec.id else builder

    def set_revision(self, revision: int) -> Self:
        return self._set(revision=revision)

    def set_shards(self, shards: int) -> Self:
        return self._set(shards=shards)

    def add_import_path(self, folder: str | os.PathLike[str]) -> Self:
        """Add a folder of agents' modules, relative to the guild file or else to the working folder."""
        if self._file and not self._fields["import_paths"]:
            self._add("import_paths", ".")
        return self._add("import_paths", os.fspath(folder))

    def set_settings(self, settings: Settings | Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Change the settings that are given, as in `set_settings(lease="2s")`, and keep the others."""
        earlier = self._fields.get("settings")
        return self._set(settings={**_given(earlier), **_given(settings), **more})

    def set_env_file(self, path: str | os.PathLike[str] | None) -> Self:
        """`build_spec` loads it. It is relative to the guild file, or else to the working folder."""
        return self._set(env_file=None if path is None else os.fspath(path))

    def add_resource(
        self, name: str, factory: Callable[..., object] | str, properties: Mapping[str, Any] | None = None
    ) -> Self:
        """Add a resource, or replace the one of this name. `properties` are the factory's arguments."""
        resource = {"factory": factory, "properties": properties or {}}
        return self._set(resources={**self._fields.get("resources", {}), name: resource})

    def add_limit(self, name: str, *, rate: str | None = None, concurrency: int | None = None) -> Self:
        """Add a limit for `ctx.step(limit=name)`, or replace the one of this name. A rate is like `50/1m`."""
        limit = {"rate": rate, "concurrency": concurrency}
        return self._set(limits={**self._fields.get("limits", {}), name: limit})

    def add_agent_spec(self, agent: AgentSpec | Mapping[str, Any]) -> Self:
        return self._add("agents", agent)

    def add_route(self, route: Route | Mapping[str, Any]) -> Self:
        return self._add("routes", route)

    def set_gateway(self, gateway: GatewaySpec | Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Change the doors that are given, as in `set_gateway(a2a=True)`, and keep the others."""
        return self._set(gateway={**_given(self._fields.get("gateway")), **_given(gateway), **more})

    def add_webhook(
        self, name: str, webhook: WebhookSpec | Mapping[str, Any] | None = None, /, **more: Any
    ) -> Self:
        """Add a webhook, or replace the one of this name. Its keys may be given as keywords."""
        earlier = _given(self._fields.get("gateway")).get("webhooks", {})
        return self.set_gateway(webhooks={**earlier, name: {**_given(webhook), **more}})

    def build_spec(self, *, import_classes: bool = True) -> GuildSpec:
        """Return the spec, or raise `SpecError`.

        Without `import_classes`, the checks that need the agents' code are skipped.
        """
        spec = self._build(GuildSpec)
        # Copies, because a spec holds on to its class, and another guild may mean another by that name.
        spec = spec.model_copy(update={"agents": tuple(agent.model_copy() for agent in spec.agents)})
        refuse(load_env_file(spec.env_file, self._file.spec.source if self._file else None))
        if self._file:
            set_source(spec, self._file.spec.source)
            self._file.check(spec, import_classes=import_classes)
        else:
            check_spec(spec, import_classes=import_classes)
        return spec


def _given(part: BaseModel | Mapping[str, Any] | None) -> Mapping[str, Any]:
    return part.model_dump(exclude_unset=True) if isinstance(part, BaseModel) else part or {}

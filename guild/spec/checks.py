"""The checks that look at more than one field of a spec."""

import os
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

from guild.core.blueprint import Blueprint, blueprint_of, unique_names
from guild.core.errors import DefinitionError, InvalidValue, did_you_mean
from guild.core.ids import AgentId, check_length
from guild.core.messages import wire_name
from guild.core.users import UserProxyAgentProps
from guild.spec.agents import bind, code_key, find_blueprint, import_folders
from guild.spec.gateway import split_tool
from guild.spec.models import GuildSpec, live_objects
from guild.spec.problems import Finding, KeyPath, refuse, without_mistakes
from guild.spec.routes import Condition

_MOST_SUGGESTED = 1000
"""How many agents are compared with a misspelt name. Each comparison is slow."""


def check_spec(spec: GuildSpec, *, import_classes: bool = True) -> None:
    """Raise `SpecError` with all that is wrong. Without `import_classes`, no agent's code is needed."""
    refuse(findings(spec, import_classes=import_classes))


def findings(spec: GuildSpec, *, import_classes: bool) -> Iterator[Finding]:
    ids = dict.fromkeys(agent.id for agent in spec.agents)
    yield from _check_agents(spec)
    yield from _check_routes(spec, ids)
    yield from _check_doors(spec, ids)
    if import_classes:
        yield from _check_folders(spec)
        yield from _check_classes(spec, ids)
        yield from _check_handlers(spec)


def _check_agents(spec: GuildSpec) -> Iterator[Finding]:
    seen = set()
    for index, agent in enumerate(spec.agents):
        if agent.id in seen:
            yield Finding(("agents", index, "id"), f"The agent id {agent.id!r} is repeated. Rename one.")
        seen.add(agent.id)
        for number, each in enumerate(agent.topics):
            yield from _check_lengths(spec, ("agents", index, "topics", number), each.topic, each.key)


def _check_routes(spec: GuildSpec, ids: Collection[str]) -> Iterator[Finding]:
    for index, route in enumerate(spec.routes):
        if route.from_:
            yield from _check_target(spec, ids, ("routes", index, "from"), route.from_)
        if route.to:
            yield from _check_target(spec, ids, ("routes", index, "to"), route.to)
        if route.topic:
            yield from _check_lengths(spec, ("routes", index, "topic"), *route.topic.split("/", 1))
        if route.when is not None:
            try:
                Condition(route.when, index)
            except InvalidValue as error:
                yield Finding(("routes", index, "when"), str(error))


def _check_doors(spec: GuildSpec, ids: Collection[str]) -> Iterator[Finding]:
    for index, tool in enumerate(spec.gateway.mcp_tools):
        yield from _check_target(spec, ids, ("gateway", "mcp_tools", index), str(split_tool(tool)[0]))
    for name, hook in spec.gateway.webhooks.items():
        at = ("gateway", "webhooks", name)
        yield from _check_target(spec, ids, (*at, "to"), hook.to)
        if hook.key and "/" in hook.to:
            yield Finding((*at, "key"), "The webhook's `to` names a key already. Remove one of the two.")


def _check_handlers(spec: GuildSpec) -> Iterator[Finding]:
    """An agent whose class was not found has been reported, and is passed over here."""
    known = {agent.id: blueprint_of(cls) for agent in spec.agents if (cls := live_objects(agent).cls)}
    for index, tool in enumerate(spec.gateway.mcp_tools):
        target, handler = split_tool(tool)
        yield from _check_handler(known, ("gateway", "mcp_tools", index), target.type, handler)
    for index, each in enumerate(spec.agents):
        props = live_objects(each).props
        for field, handlers in (props.handler_references() if props else {}).items():
            for wanted in handlers:
                yield from _check_handler(known, ("agents", index, "properties", field), *wanted)
    for name, hook in spec.gateway.webhooks.items():
        blueprint = known.get(agent := AgentId.from_str(hook.to).type)
        if blueprint and not blueprint.candidates(hook.type) and hook.type not in blueprint.signals:
            hint = did_you_mean(hook.type, blueprint.classes) or " Add a handler, or list it in `signals`."
            text = f"The agent {agent!r} takes no message of the type {hook.type!r}.{hint}"
            yield Finding(("gateway", "webhooks", name, "type"), text)


def _check_handler(
    known: Mapping[str, Blueprint], at: KeyPath, agent: str, handler: str | type
) -> Iterator[Finding]:
    if (blueprint := known.get(agent)) is None:
        return
    names = dict.fromkeys(each.name for each in blueprint.handlers if each.mark.requests)
    if isinstance(handler, type):
        if not any(each.mark.requests for each in blueprint.candidates(wire_name(handler))):
            yield Finding(at, f"The agent {agent!r} has no @rpc handler for {handler.__name__}. Add one.")
    elif handler not in names:
        hint = did_you_mean(handler, names) or f" It has: {', '.join(names) or 'none'}."
        yield Finding(at, f"The agent {agent!r} has no @rpc handler {handler!r}.{hint}")


def _check_folders(spec: GuildSpec) -> Iterator[Finding]:
    base = "this file" if spec.source else "the working folder"
    for index, (written, folder) in enumerate(zip(spec.import_paths, import_folders(spec), strict=False)):
        if not os.path.isdir(folder):
            yield Finding(("import_paths", index), f"There is no folder {written!r}, relative to {base}.")


def _check_classes(spec: GuildSpec, ids: Collection[str]) -> Iterator[Finding]:
    messages: dict[str, type] = {}
    proxies: dict[str | None, str] = {}
    for index, agent in enumerate(spec.agents):
        at: KeyPath = ("agents", index)
        yield from (found := bind(agent, spec, at))
        if any(finding.path == (*at, code_key(agent)) for finding in found):
            continue
        blueprint = find_blueprint(agent, spec)
        for name, cls in blueprint.classes.items():
            try:
                unique_names([messages.setdefault(name, cls), cls])
            except DefinitionError as error:
                yield Finding((*at, "class_name"), str(error))
        at = (*at, "properties")
        try:
            valid = without_mistakes(agent.properties, found, at)
            props = live_objects(agent).props if not found else blueprint.props_class.model_validate(valid)
        except Exception:  # Too little of the properties is valid to say more about them.
            continue
        assert props is not None
        for field, targets in props.agent_references().items():
            for target in targets:
                yield from _check_target(spec, ids, (*at, field), target)
        for field, limits in props.limit_references().items():
            for name in (each for each in limits if each not in spec.limits):
                hint = did_you_mean(name, spec.limits) or " Add it under `limits`."
                yield Finding((*at, field), f"The guild has no limit {name!r}.{hint}")
        if isinstance(props, UserProxyAgentProps) and valid.get("user_id") == agent.properties.get("user_id"):
            yield from _check_lengths(spec, (*at, "user_id"), props.user_id)
            if (first := proxies.setdefault(props.user_id, agent.id)) != agent.id:
                yield Finding(
                    ("agents", index, "id"),
                    f"The user proxies {first!r} and {agent.id!r} both serve "
                    f"{'the same' if props.user_id else 'every'} user. "
                    "Remove one, or give it a user_id of its own.",
                )


def _check_target(spec: GuildSpec, ids: Collection[str], at: KeyPath, target: str) -> Iterator[Finding]:
    name, _, key = target.partition("/")
    if name not in ids:
        hint = (
            did_you_mean(name, islice(ids, _MOST_SUGGESTED)) or " Add it to the agents, or name one of them."
        )
        yield Finding(at, f"The guild has no agent {name!r}.{hint}")
    yield from _check_lengths(spec, at, key)


def _check_lengths(spec: GuildSpec, at: KeyPath, *texts: str | None) -> Iterator[Finding]:
    for text in filter(None, texts):
        try:
            check_length(text, spec.settings.max_key_length)
        except InvalidValue as error:
            yield Finding(at, str(error))

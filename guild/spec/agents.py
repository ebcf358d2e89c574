"""From an agent's spec to its class and its properties."""

import os
from pathlib import Path

from guild.core.agent import BaseAgentProps
from guild.core.blueprint import Blueprint, blueprint_of
from guild.core.errors import DefinitionError
from guild.spec.imports import import_class, searching
from guild.spec.models import AgentSpec, GuildSpec, Held, held, hold
from guild.spec.parsing.paths import locate
from guild.spec.problems import Finding, KeyPath, explain, refuse


def resolve(agent: AgentSpec, guild: GuildSpec) -> tuple[Blueprint, BaseAgentProps]:
    """Import the agent's class and validate its properties. Raises `SpecError`."""
    refuse(bind(agent, guild, (agent.id,)))
    objects = held(agent)
    assert objects.props is not None
    return blueprint_of(objects.cls), objects.props


def bind(agent: AgentSpec, guild: GuildSpec | None, at: KeyPath) -> list[Finding]:
    """Make the spec hold its class and its props model, or say why it cannot."""
    try:
        model = find_blueprint(agent, guild).props_class
    except DefinitionError as error:
        return [Finding((*at, "class_name"), str(error))]
    objects = held(agent)
    if not isinstance(objects.props, model):
        try:
            hold(agent, Held(objects.cls, model.model_validate(agent.properties)))
        except Exception as error:  # The model's validators are the user's, and may raise anything.
            return list(explain(error, model, (*at, "properties")))
    return []


def find_blueprint(agent: AgentSpec, guild: GuildSpec | None) -> Blueprint:
    """Raises `DefinitionError`. The spec holds on to its class, whatever is imported later."""
    objects = held(agent)
    if objects.cls is not None:
        return blueprint_of(objects.cls)
    folders = import_folders(guild) if guild else []
    # Reading a class looks up its annotations by module name, so it belongs inside the search.
    with searching([folder for folder in folders if os.path.isdir(folder)]):
        blueprint = blueprint_of(import_class(agent.class_name, folders))
    hold(agent, Held(blueprint.cls, objects.props))
    return blueprint


def import_folders(guild: GuildSpec) -> list[Path]:
    """One for each of `import_paths`, or the file's own folder if there are none."""
    base = guild.source.parent if guild.source else Path()
    paths = guild.import_paths or (["."] if guild.source else [])
    return [locate(path, base) for path in paths]

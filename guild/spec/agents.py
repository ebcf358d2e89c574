"""Finds the class and validates the properties that an agent's spec names."""

import os
from pathlib import Path

from guild.children.program import Program
from guild.core.agent import BaseAgentProps
from guild.core.blueprint import Blueprint, blueprint_of
from guild.core.errors import DefinitionError
from guild.spec.imports import import_class, searching
from guild.spec.models import AgentSpec, GuildSpec, LiveObjects, live_objects, set_live_objects
from guild.spec.parsing.paths import locate
from guild.spec.problems import Finding, KeyPath, explain, refuse


def resolve(agent: AgentSpec, guild: GuildSpec) -> tuple[Blueprint, BaseAgentProps]:
    """Import the agent's class and validate its properties. Raises `SpecError`."""
    refuse(bind(agent, guild, (agent.id,)))
    objects = live_objects(agent)
    assert objects.props is not None
    return blueprint_of(objects.cls), objects.props


def bind(agent: AgentSpec, guild: GuildSpec | None, at: KeyPath) -> list[Finding]:
    """Attach the agent's class and validated properties to its spec, and report what prevents that."""
    try:
        model = find_blueprint(agent, guild).props_class
    except DefinitionError as error:
        return [Finding((*at, code_key(agent)), str(error))]
    objects = live_objects(agent)
    if not isinstance(objects.props, model):
        context = {"folder": guild.source.parent} if guild and guild.source else {}
        try:
            props = model.model_validate(agent.properties, context=context)
            set_live_objects(agent, LiveObjects(objects.cls, props))
        except Exception as error:  # The model's validators are the user's, and may raise anything.
            return list(explain(error, model, (*at, "properties")))
    return []


def find_blueprint(agent: AgentSpec, guild: GuildSpec | None) -> Blueprint:
    """Return the blueprint of the agent's class, or raise `DefinitionError`.

    The spec keeps the class, so later imports cannot change it.
    """
    objects = live_objects(agent)
    if objects.cls is not None:
        return blueprint_of(objects.cls)
    if agent.class_name:
        folders = import_folders(guild) if guild else []
        # Reading a class looks up its annotations by module name, so it belongs inside the search.
        with searching([folder for folder in folders if os.path.isdir(folder)]):
            blueprint = blueprint_of(import_class(agent.class_name, folders))
    else:
        from guild.children.agent import agent_class  # Only a guild that has a child pays for this import.

        assert guild
        blueprint = blueprint_of(agent_class(program_of(agent, guild)))
    set_live_objects(agent, LiveObjects(blueprint.cls, objects.props))
    return blueprint


def code_key(agent: AgentSpec) -> str:
    """The key at which a problem with the agent's code is reported."""
    return "command" if agent.command else "class_name"


def program_of(agent: AgentSpec, guild: GuildSpec) -> Program:
    assert agent.command
    folder = guild.source.parent if guild.source else Path()
    return Program(agent.command, folder, agent.id, agent.properties, guild.settings.child_timeout)


def import_folders(guild: GuildSpec) -> list[Path]:
    """Return the folders of `import_paths`, or the guild file's own folder if there are none."""
    base = guild.source.parent if guild.source else Path()
    paths = guild.import_paths or (["."] if guild.source else [])
    return [locate(path, base) for path in paths]

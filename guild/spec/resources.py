"""Finds the factories of a guild's resources, and checks that its agents have those that they use."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from guild.core.blueprint import Blueprint
from guild.core.errors import DefinitionError, did_you_mean
from guild.spec.agents import find_blueprint, import_folders
from guild.spec.imports import import_class, searching
from guild.spec.models import GuildSpec
from guild.spec.problems import Finding, KeyPath


def find_factory(name: str, guild: GuildSpec) -> Callable[..., Any]:
    """Raises `DefinitionError` unless the factory can be called with the resource's properties."""
    resource, folders = guild.resources[name], import_folders(guild)
    factory: Any = resource.factory
    if isinstance(factory, str):
        with searching([folder for folder in folders if os.path.isdir(folder)]):
            factory = import_class(factory, folders, kind="function or class")
    try:
        with suppress(ValueError):  # A function that is written in C may have no signature.
            inspect.signature(factory).bind(**resource.properties)
    except TypeError as error:
        raise DefinitionError(
            f"The factory of the resource {name!r} cannot be called with its properties: {error}."
        ) from None
    found: Callable[..., Any] = factory
    return found


def missing(blueprint: Blueprint, known: Collection[str], at: KeyPath) -> Iterator[Finding]:
    for attribute, name in blueprint.resources.items():
        if name not in known:
            hint = did_you_mean(name, known) or " Add it to the guild's resources."
            user = f"{blueprint.cls.__name__}.{attribute}"
            yield Finding(at, f"{user} uses the resource {name!r}, which the guild does not have.{hint}")


def findings(guild: GuildSpec) -> Iterator[Finding]:
    """Loading a spec leaves these out, because whoever runs it may supply any of the resources."""
    for name in guild.resources:
        try:
            find_factory(name, guild)
        except DefinitionError as error:
            yield Finding(("resources", name, "factory"), str(error))
    for index, agent in enumerate(guild.agents):
        if agent.class_name:
            with suppress(DefinitionError):  # The check of the classes reports it.
                at = "agents", index, "class_name"
                yield from missing(find_blueprint(agent, guild), guild.resources, at)

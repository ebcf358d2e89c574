"""Loads a guild file, and reports all of its problems at once, each at its place."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from guild.core.errors import DefinitionError
from guild.spec import resources
from guild.spec.agents import find_blueprint
from guild.spec.checks import check_spec, findings
from guild.spec.environment import load_env_file
from guild.spec.models import AgentSpec, GuildSpec, Route, set_source
from guild.spec.parsing.coercion import read_as
from guild.spec.parsing.documents import Document
from guild.spec.parsing.lookalikes import name_lookalike
from guild.spec.parsing.nodes import MAX_PROBLEMS, TOO_MANY, Node, Place, Unreadable
from guild.spec.parsing.variables import conceal
from guild.spec.problems import Finding, KeyPath, Problem, SpecError, explain, spell, without_mistakes

__all__ = ["GuildFile", "SpecError", "check_spec", "load_spec"]

ModelT = TypeVar("ModelT", bound=BaseModel)

_STAND_INS: dict[type[BaseModel], dict[str, str]] = {
    GuildSpec: {"id": "_"},
    AgentSpec: {"id": "_", "class_name": "guild._"},
    Route: {"to": "_"},
}
"""Values for required keys that are missing or wrong, so that the keys beside them can be checked."""


def load_spec(path: str | os.PathLike[str], *, import_classes: bool = True) -> GuildSpec:
    """Load a guild file, or raise `SpecError`.

    Without `import_classes`, the checks that need the agents' code are skipped.
    """
    file = GuildFile(path, import_classes=import_classes)
    file.check(file.spec, import_classes=import_classes)
    return file.spec


class GuildFile:
    """A file whose every field is valid by itself. `check` looks at how they fit together."""

    def __init__(self, path: str | os.PathLike[str], *, import_classes: bool = True) -> None:
        self._import_classes = import_classes
        self._document = Document()
        self._findings: list[Finding] = []
        self._refused: set[KeyPath] = set()
        """The keys whose values the spec lacks, so that what a check says of them means nothing."""
        source = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            self._root = _guild_node(self._document.read(source))
            if (env_file := self._root.value.get("env_file")) and not (env_file.broken or env_file.children):
                self._findings += load_env_file(read_as(env_file, str), source)
                self._document = Document()  # Variables are filled in while a file is read.
                self._root = _guild_node(self._document.read(source))
        except Unreadable as error:
            self._document.mistakes.append((error.place, str(error)))
            raise self._error([]) from None
        self.spec = self._read_guild(source)
        if self._findings or self._document.mistakes:
            self.check(self.spec, import_classes=import_classes)

    def check(self, spec: GuildSpec, *, import_classes: bool, with_resources: bool = False) -> None:
        """Check the file's spec, or one that adds to it. Raises `SpecError`."""
        of_resources = resources.findings(spec) if with_resources else ()
        further = (
            finding
            for finding in chain(findings(spec, import_classes=import_classes), of_resources)
            if not any(finding.path[:depth] in self._refused for depth in range(len(finding.path) + 1))
        )
        found = [*self._findings, *islice(further, MAX_PROBLEMS + 1)]
        if found or self._document.mistakes:
            raise self._error(found)

    def _read_guild(self, source: Path) -> GuildSpec:
        data = read_as(self._root, GuildSpec)
        agents, routes = data.pop("agents", []), data.pop("routes", [])
        guild = self._salvage(GuildSpec, data, ())
        set_source(guild, source)
        try:
            if ("settings",) not in self._refused:
                self._document.check_size(Place(self._root.place.file), guild.settings.max_file_bytes)
        except Unreadable as error:
            self._findings.append(Finding(("settings", "max_file_bytes"), str(error)))
        return guild.model_copy(
            update={
                "agents": tuple(self._read_agent(each, index, guild) for index, each in enumerate(agents)),
                "routes": tuple(self._salvage(Route, each, ("routes", n)) for n, each in enumerate(routes)),
            }
        )

    def _read_agent(self, data: Any, index: int, guild: GuildSpec) -> AgentSpec:
        agent = self._salvage(AgentSpec, data, ("agents", index))
        if self._import_classes and agent.properties and agent.class_name:
            with suppress(DefinitionError):  # The checks report it.
                model = find_blueprint(agent, guild).props_class
                node = self._trail(("agents", index, "properties"))[-1][0]
                return agent.model_copy(update={"properties": read_as(node, model)})
        return agent

    def _salvage(self, model: type[ModelT], data: Any, at: KeyPath) -> ModelT:
        """Build the model from the valid parts of the data, and record the rest as findings."""
        try:
            return model.model_validate(data, by_name=False, by_alias=True)
        except ValidationError as error:
            found = list(islice(explain(error, model, at), MAX_PROBLEMS + 1))
        self._findings += found
        if len(self._findings) > MAX_PROBLEMS:
            raise self._error(self._findings) from None
        self._refused |= {finding.path[: len(at) + 1] for finding in found} - {at}
        rest = without_mistakes(data, found, at)
        stand_ins = _STAND_INS[model]
        for attempt in (rest, stand_ins | rest):
            with suppress(ValidationError):
                salvaged = model.model_validate(attempt)
                self._refused |= {(*at, key) for key in attempt.keys() - rest.keys()}
                return salvaged
        self._refused.add(at)
        return model.model_validate(stand_ins)

    def _trail(self, path: KeyPath) -> list[tuple[Node, Place]]:
        """The nodes along the path, as far as the file has them, each with the place to report."""
        node = self._root
        trail = [(node, node.place)]
        for key in path:
            if isinstance(node.value, dict) and isinstance(key, str) and key in node.value:
                place, node = node.keys[key], node.value[key]
                trail.append((node, place))
            elif isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                trail.append((node, node.place))
            elif key != 0:  # A lone value stands for a list of one.
                break
        return trail

    def _error(self, found: list[Finding]) -> SpecError:
        problems = [
            Problem(message, place.file, place.line, spell(place.path))
            for place, message in self._document.mistakes
        ]
        for path, message, about_key in found[:MAX_PROBLEMS]:
            trail = self._trail(path)
            if not any(node.broken for node, _ in trail):
                node, place = trail[-1]
                if about_key:
                    message += name_lookalike(str(path[-1]) if path else "", "The key")
                else:
                    message = conceal(message, dict(_variables(node)), self._document.variables)
                    message += "" if node.variables else name_lookalike(node.text, "The value")
                problems.append(Problem(message, place.file, place.line, spell(place.path or path)))
        # An alias repeats its anchor's problems, at the anchor's line.
        unique = {str(problem): problem for problem in problems}.values()
        ordered = sorted(unique, key=lambda problem: (problem.file or "", problem.line or 0))
        if len(found) > MAX_PROBLEMS:
            ordered.append(Problem(TOO_MANY, self._root.place.file))
        return SpecError(ordered)


def _guild_node(root: Node) -> Node:
    """The root without the keys that are not Guild's, and with included lists spliced in."""
    if not isinstance(root.value, dict):
        hint = "" if root.variables else name_lookalike(root.text, "It")
        raise Unreadable(root.place, f"A guild file holds keys with values, such as 'id' and 'agents'.{hint}")
    value = {key: node for key, node in root.value.items() if key != "$schema" and not key.startswith("x-")}
    for key in ("agents", "routes"):
        if key in value and isinstance(items := value[key].value, list):
            groups = (item.value if isinstance(item.value, list) else [item] for item in items)
            value[key] = replace(value[key], value=[item for group in groups for item in group])
    return replace(root, value=value)


def _variables(node: Node) -> Iterator[tuple[str, str]]:
    yield from node.variables.items()
    for child in node.children:
        yield from _variables(child)

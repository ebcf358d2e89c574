"""Describes all that users' programs rely on, and finds the changes that would break one.

A surface maps each name, parameter, field, flag and route to the facts about it that must stay true.
`surface.json` is that of the release. This command made it:

    make released && cd .tools/92e15f7
    PYTHONPATH=../.. ../../.venv/bin/python -m tests.released.surface
"""

import dataclasses
import dis
import enum
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from guild import GuildBuilder
from guild.cli.app import app
from guild.gateway import create_app
from tests.support.release import require_released_code

SNAPSHOT = Path(__file__).with_name("surface.json")
FILES = Path(__file__).with_name("files")
PACKAGES = ("guild", "guild.gateway", "guild.testing")

# Users get these from Guild, so the arguments of their constructors are private.
_HANDED_OUT = {"AnswerStream", "BlockingGuild", "Guild", "GuildUnderTest", "Session", "User"}
_PROTOCOLS = {
    "__aenter__",
    "__aexit__",
    "__aiter__",
    "__anext__",
    "__call__",
    "__enter__",
    "__exit__",
    "__iter__",
}
_LIMIT = re.compile(r"\bLimits\b|\bmax_|_(length|ttl|budget|history|limit)$|read_ahead")


def current():
    files = {f"file {file.name}": GuildBuilder.from_file(file).build_spec() for file in FILES.glob("shop.*")}
    surface = dict([*_names(), *_command("$ guild", typer.main.get_command(app)), *_routes()])
    for name, spec in files.items():
        surface |= _values(name, spec.model_dump(mode="json", by_alias=True, exclude_unset=True))
    return json.loads(json.dumps(surface))


def breaks(old, new):
    """A sentence for each difference that a program written for `old` could trip over."""
    for path, facts in old.items():
        if path not in new:
            yield f"{path} is gone."
            continue
        for fact, was in facts.items():
            if fact != "required" and not _holds(path, fact, was, now := new[path].get(fact)):
                yield f"{path}: {fact} was {was!r}, and is {now!r}."
    for path, facts in new.items():
        known = path in old or path.rpartition(" ")[0] in old
        if known and facts.get("required") and not old.get(path, {}).get("required"):
            yield f"{path} is now required."


def _holds(path, fact, was, now):
    if fact in ("bases", "choices", "types"):
        return set(was) <= set(now or ())
    if fact == "default" and _LIMIT.search(path) and {type(was), type(now)} <= {int, float}:
        return now >= was
    return now == was


def _facts(**facts):
    return {name: value for name, value in facts.items() if value is not None}


def _default(value):
    """A number as it is, and anything else in a form that is the same in every process."""
    if type(value) in (int, float):
        return value
    plain = isinstance(value, str | bool | tuple | list | dict | enum.Enum | None)
    return repr(value) if plain else type(value).__name__


# Python


def _names():
    exported = {
        f"{package}.{name}": getattr(import_module(package), name)
        for package in PACKAGES
        for name in import_module(package).__all__
    }
    classes = [value for value in exported.values() if inspect.isclass(value)]
    for path, value in exported.items():
        if inspect.isclass(value):
            bases = [base for base in value.__mro__[1:-1] if base in classes or base.__module__ == "builtins"]
            yield path, {"bases": [base.__name__ for base in bases]}
            yield from _members(path, value)
        elif inspect.isfunction(value):
            yield from _function(path, value)
        elif type(value).__module__.startswith("guild."):
            yield path, {}
            yield from _members(path, type(value), constructor=False)
        else:
            yield path, {}


def _members(path, cls, constructor=True):
    own = [base for base in cls.__mro__ if base.__module__.startswith("guild.")]
    names = {
        name for base in own for name in (*vars(base), *inspect.get_annotations(base), *_set_in_init(base))
    }
    for name in names:
        if name in _PROTOCOLS or not (
            name.startswith("_") or hasattr(BaseModel, name) & issubclass(cls, BaseModel)
        ):
            member = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                unbound = inspect.isfunction(member)
                yield from _function(f"{path}.{name}", getattr(cls, name), skip=unbound)
            else:
                yield f"{path}.{name}", _facts(value=member.value if isinstance(member, enum.Enum) else None)
    if issubclass(cls, BaseModel):
        yield from _fields(path, cls)
    elif (
        constructor
        and cls.__name__ not in _HANDED_OUT
        and (dataclasses.is_dataclass(cls) or "__init__" in names)
    ):
        yield from _parameters(path, cls.__init__, skip=True)


def _set_in_init(cls):
    init = vars(cls).get("__init__")
    instructions = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return [each.argval for each in instructions if each.opname == "STORE_ATTR"]


def _fields(path, model):
    for name, field in model.model_fields.items():
        required, literal = field.is_required(), get_origin(field.annotation) is Literal
        default = (
            None if required else _default(field.get_default(call_default_factory=True, validated_data={}))
        )
        choices = get_args(field.annotation) if literal else None
        yield f"{path} {name}", _facts(required=required, default=default, alias=field.alias, choices=choices)


def _function(path, function, skip=False):
    yield path, {"async": inspect.iscoroutinefunction(function)}
    yield from _parameters(path, function, skip)


def _parameters(path, function, skip):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} {'*' if each.kind == each.VAR_POSITIONAL else '**'}", {}
            continue
        by_name, required = each.kind != each.POSITIONAL_ONLY, each.default is each.empty
        facts = _facts(
            position=None if each.kind == each.KEYWORD_ONLY else position,
            required=required,
            default=None if required else _default(each.default),
        )
        yield f"{path} {each.name if by_name else position}", facts


# The command line


def _command(path, command):
    yield path, {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = _facts(
            required=each.required,
            default=None if each.default is None else _default(each.default),
            variable=each.envvar,
            flag=getattr(each, "is_flag", None),
            repeats=(each.multiple or each.nargs == -1) or None,
        )
        for name in [f"<{arguments.index(each)}>"] if each in arguments else each.opts + each.secondary_opts:
            yield f"{path} {name}", facts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


# The gateway


def _routes():
    gateway = create_app("surface", "memory://")
    for route in iter_route_contexts(gateway.routes):
        for method in route.methods or ["other"]:
            yield f"{method} {route.path or route.original_route.path}", {}
    schema = gateway.openapi()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route, {}
            yield from ((f"{route} gives {status}", {}) for status in operation["responses"])
            for each in operation.get("parameters", ()):
                yield f"{route} {each['in']}:{each['name']}", {"required": each["required"]}
    for name, shape in schema["components"]["schemas"].items():
        yield f"JSON {name}", _facts(choices=shape.get("enum"))
        for key, field in shape.get("properties", {}).items():
            types = [form.get("type") or form.get("$ref") or "any" for form in field.get("anyOf", [field])]
            required = name in ("Answer", "Chat", "FilePart", "ImagePart", "TextPart")  # What clients send.
            yield (
                f"JSON {name} {key}",
                {"required": required and key in shape.get("required", ()), "types": types},
            )


# Guild files


def _values(path, value):
    if not (value and isinstance(value, dict | list)):
        return {path: {"value": value}}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: facts for key, item in items for leaf, facts in _values(f"{path}/{key}", item).items()}


if __name__ == "__main__":
    require_released_code()
    lines = [f" {json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(current().items())]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")

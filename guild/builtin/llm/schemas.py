"""JSON schemas, names and validation errors, in the form in which a model gets them. No I/O."""

import re
from typing import Any

from pydantic import ValidationError

from guild.core.ids import derive_id

Schema = dict[str, Any]

_DEFINITIONS = "#/$defs/"
_LONGEST_NAME = 64
_MOST_WRITTEN_OUT = 500
"""Definitions that each use the next one twice would otherwise double with every level."""


def written_out(schema: Schema) -> Schema:
    """The schema with its definitions in the place of their references, since some servers drop `$defs`.

    A definition that contains itself keeps its reference there.
    """
    definitions, room, kept = schema.get("$defs", {}), _MOST_WRITTEN_OUT, False

    def write(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal room, kept
        if isinstance(node, list):
            return [write(each, within) for each in node]
        if not isinstance(node, dict):
            return node
        # A union's `discriminator` has references too, and only repeats what its members say.
        dropped = ("$defs", "discriminator") if "oneOf" in node else ("$defs",)
        written = {key: write(value, within) for key, value in node.items() if key not in dropped}
        if isinstance(reference := node.get("$ref"), str):
            name = reference.removeprefix(_DEFINITIONS)
            if name in within or not room or not isinstance(definitions.get(name), dict):
                kept = True
            else:
                room -= 1
                del written["$ref"]
                return write(definitions[name], (*within, name)) | written
        return written

    whole: Schema = write(schema, ())
    return whole | {"$defs": definitions} if kept and definitions else whole


def function_name(*words: str) -> str:
    whole = "_".join(words)
    name = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
    if len(name) <= _LONGEST_NAME and whole.isascii():
        return name
    return f"{name[: _LONGEST_NAME - 9]}_{derive_id(whole)[:8]}"


def problems(error: ValidationError) -> str:
    found = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:10]]
    return "; ".join(f"{place}: {problem}" if place else problem for place, problem in found)

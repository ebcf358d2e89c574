"""Turns typed lines into the answer that a question's JSON Schema asks for."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from guild.core.errors import InvalidMessage

Schema = dict[str, Any]

_YES_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_HINTS = {"boolean": "yes/no", "integer": "whole number", "number": "number", "string": ""}


@dataclass(frozen=True, slots=True)
class _Field:
    name: str | None
    """None when the answer is a single value."""
    schema: Schema
    required: bool = True


class Form:
    """Collects the answer to one question.

    A model is filled in field by field, or at once as a line of JSON. Any other answer takes one line.
    """

    def __init__(self, schema: Schema) -> None:
        top = _resolved(schema, schema)
        self._fields = [
            _Field(name, _resolved(field, schema), name in top.get("required", ()))
            for name, field in top.get("properties", {}).items()
        ] or [_Field(None, top)]
        self._position = 0
        self._values: dict[str, Any] = {}
        self.answer: Any = None

    @property
    def prompt(self) -> str:
        field = self._fields[self._position]
        notes = ", ".join(filter(None, [_hint(field.schema), "" if field.required else "optional"]))
        return f"{field.name or 'answer'}{f' ({notes})' if notes else ''}"

    def fill(self, line: str) -> bool:
        """Take one typed line, and return whether `answer` is now complete.

        A line that does not fit raises an error and changes nothing.
        """
        field, line = self._fields[self._position], line.strip()
        if field.name is None:
            self.answer = _read(line, field.schema)
            return True
        if self._position == 0 and line.startswith("{"):
            with suppress(ValueError, RecursionError):
                self.answer = json.loads(line)
                return True
        if line or field.required:
            self._values[field.name] = _read(line, field.schema)
        self._position += 1
        if self._position < len(self._fields):
            return False
        self.answer, self._values, self._position = self._values, {}, 0
        return True


def _resolved(schema: Schema, root: Schema) -> Schema:
    """Return the schema with its reference followed, and with `X | None` read as `X`."""
    options = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
    if len(options) == 1:
        schema = options[0]
    found: Schema = root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    return found


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _hint(schema: Schema) -> str:
    return "/".join(map(str, _choices(schema))) or _HINTS.get(str(schema.get("type")), "JSON")


def _read(line: str, schema: Schema) -> Any:
    kind = schema.get("type")
    if choices := _choices(schema):
        named = {str(each).casefold(): each for each in choices} | {str(each): each for each in choices}
        for spelling in (line, line.casefold()):
            if spelling in named:
                return named[spelling]
        raise InvalidMessage(f"Answer with one of: {', '.join(map(str, choices))}.")
    if kind == "boolean":
        if line.lower() not in _YES_NO:
            raise InvalidMessage("Answer yes or no.")
        return _YES_NO[line.lower()]
    if kind in ("integer", "number"):
        try:
            return int(line) if kind == "integer" else float(line)
        except ValueError:
            raise InvalidMessage(f"Answer with a {_HINTS[kind]}.") from None
    if not line:
        raise InvalidMessage("This needs an answer.")
    if kind != "string":
        with suppress(ValueError, RecursionError):
            return json.loads(line)
    return line

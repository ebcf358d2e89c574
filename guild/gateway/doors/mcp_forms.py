"""Writes a question as an MCP form, which may have only flat fields, and reads the answer from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcp import types

from guild.core.users import Question

Schema = dict[str, Any]

_ONLY_FIELD = "answer"
_LABELS = ("type", "title", "description", "default")
_KEYWORDS = {
    "string": (*_LABELS, "minLength", "maxLength", "format", "enum", "enumNames", "oneOf"),
    "number": (*_LABELS, "minimum", "maximum"),
    "integer": (*_LABELS, "minimum", "maximum"),
    "boolean": _LABELS,
    "array": (*_LABELS, "minItems", "maxItems", "items"),
}
_FORMATS = ("email", "uri", "date", "date-time")


def request_for(question: Question) -> types.ElicitRequest:
    """A flat model gives the form's fields. Anything else is one field, as JSON text if nothing else fits."""
    schema = question.schema
    if fields := _fields(schema):
        required = schema.get("required", [])
    else:
        as_json = {"type": "string", "description": f"JSON that fits this schema: {json.dumps(schema)}"}
        fields, required = {_ONLY_FIELD: _field(schema, schema) or as_json}, [_ONLY_FIELD]
    form = {"type": "object", "properties": fields, "required": required}
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=question.text, requested_schema=form)
    )


def answer_in(content: Mapping[str, object], question: Question) -> object:
    if _fields(question.schema):
        return dict(content)
    value = content.get(_ONLY_FIELD)
    if isinstance(value, str) and not _field(question.schema, question.schema):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _fields(schema: Schema) -> dict[str, Schema | None] | None:
    fields = {name: _field(each, schema) for name, each in schema.get("properties", {}).items()}
    return fields if all(fields.values()) else None


def _field(schema: Schema, root: Schema) -> Schema | None:
    """None if a form has no such field. The answer is checked against the whole schema in any case."""
    schema = _resolved(schema, root)
    kind = str(schema.get("type"))
    field = {key: schema[key] for key in _KEYWORDS.get(kind, ()) if schema.get(key) is not None}
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    if kind == "string" and "const" in schema:
        field["enum"] = [schema["const"]]
    if kind == "array":
        items = _resolved(field.get("items", {}), root)
        if items.get("type") == "string" and "enum" in items:
            field["items"] = {"type": "string", "enum": items["enum"]}
        elif not all({"const", "title"} <= each.keys() for each in items.get("anyOf", [{}])):
            return None
    return field or None


def _resolved(schema: Schema, root: Schema) -> Schema:
    """Without its reference, and without the choice of null, for which a form leaves a field empty."""
    choices = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
    if len(choices) == 1:
        schema = choices[0] | schema
    named: Schema = root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], {})
    return named | schema

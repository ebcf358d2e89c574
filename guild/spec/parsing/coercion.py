"""Converts the values in a guild file to the types that a model expects.

A file cannot say whether `007` or `true` is meant as text, or whether an empty key is meant as null. The
annotation of the field that receives the value decides.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel, SecretStr

from guild.core.messages import members
from guild.spec.parsing.nodes import Node


def read_as(node: Node, annotation: Any) -> Any:
    """The node as plain data. What does not fit the annotation is left for validation to refuse."""
    expected, value = _sole(annotation), node.value
    if value is None:
        return None
    if _is_list(expected):
        items = value if isinstance(value, list) else [node]
        return [read_as(item, _inner(expected, index)) for index, item in enumerate(items)]
    if isinstance(value, list):
        return [read_as(item, Any) for item in value]
    if isinstance(value, dict):
        fields = _fields(expected)
        data = {key: read_as(child, _inner(expected, key)) for key, child in value.items()}
        for key in fields.keys() & value.keys():
            # A variable that is empty counts as no value, unless only text will do.
            blank = value[key].value == "" and value[key].variables and fields[key] not in (str, SecretStr)
            if blank or data[key] is None:
                data[key] = None
                if not {NoneType, Any} & set(members(fields[key])):
                    del data[key]
        return data
    wants_text = expected in (str, SecretStr) or _fields(expected) or _is_choice_of_words(expected)
    # Validation would take `true` for the number 1.
    return node.text if wants_text or (isinstance(value, bool) and expected in (int, float)) else value


def keys_at(annotation: Any, path: tuple[str | int, ...]) -> list[str]:
    """The keys that the model at this path takes."""
    for key in path:
        annotation = _inner(_sole(annotation), key)
    return list(_fields(_sole(annotation)))


def _sole(annotation: Any) -> Any:
    """Return the one type that an annotation allows besides None, or `Any` if it allows several."""
    options = [option for option in members(annotation) if option is not NoneType]
    return options[0] if len(options) == 1 else Any


def _is_list(expected: Any) -> bool:
    kind = get_origin(expected) or expected
    return (
        isinstance(kind, type)
        and kind.__module__ in ("builtins", "collections.abc")
        and issubclass(kind, Collection)
        and not issubclass(kind, str | bytes | bytearray | Mapping)
    )


def _is_choice_of_words(expected: Any) -> bool:
    return get_origin(expected) is Literal and all(isinstance(each, str) for each in get_args(expected))


def _fields(expected: Any) -> dict[str, Any]:
    if isinstance(expected, type) and issubclass(expected, BaseModel):
        return {
            field.validation_alias if isinstance(field.validation_alias, str) else name: field.annotation
            for name, field in expected.model_fields.items()
        }
    if is_dataclass(expected):
        with suppress(NameError):
            return get_type_hints(expected)
    return {}


def _inner(expected: Any, key: str | int) -> Any:
    arguments = [argument for argument in get_args(expected) if argument is not ...]
    if isinstance(key, int):
        return arguments[min(key, len(arguments) - 1)] if arguments and _is_list(expected) else Any
    if get_origin(expected) in (dict, Mapping) and arguments:
        return arguments[-1]
    return _fields(expected).get(key, Any)

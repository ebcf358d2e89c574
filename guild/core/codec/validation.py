"""Validation whose cost does not grow with the number of mistakes in its input."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from guild.core.codec.schemas import copy_schema, schema_nodes

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "deque", "dict", "frozendict", "ordered-dict", "counter")
_MOST_PROBLEMS = 1000


def fail_fast_validator(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """A validator that gives up on a collection at its first wrong item, at any depth.

    Pydantic otherwise describes every wrong item, which takes a thousand times the input's memory.
    Building one is slow, so keep it. `codec_for(cls).validator` is one that is kept.
    """
    schema = copy_schema(adapter.core_schema)
    collections = [node for node in schema_nodes(schema) if node["type"] in _COLLECTIONS]
    for node in collections:
        node["fail_fast"] = True
    # A model's prebuilt validator would be used in place of the changed schema.
    return SchemaValidator(schema, _use_prebuilt=not collections)


def explain(error: ValidationError) -> str:
    """What is wrong with which fields, without their values, which may be private."""
    if error.error_count() > _MOST_PROBLEMS:
        return f"{error.error_count():,} fields are unknown or wrong"
    problems = [
        f"{'.'.join(map(str, problem['loc']))[:200]}: {problem['msg'][:1000]}".removeprefix(": ")
        for problem in error.errors(include_input=False, include_url=False)[:5]
    ]
    return "; ".join(problems)

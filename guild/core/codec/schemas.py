"""Reads pydantic's core schemas."""

from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]

# What a node holds under these names is not part of how it is validated, even if it looks like a schema.
_OPAQUE = frozenset({"metadata", "default", "config", "expected", "members", "serialization", "function"})


def schema_nodes(schema: Any) -> Iterator[Node]:
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        for name, child in schema.items():
            if not (is_node and name in _OPAQUE):
                yield from schema_nodes(child)
    elif isinstance(schema, list | tuple):
        for child in schema:
            yield from schema_nodes(child)


def copy_schema(schema: Any) -> Any:
    """A copy whose nodes can be changed. Defaults, functions and classes are shared with the original."""
    if isinstance(schema, dict):
        kept = _OPAQUE if isinstance(schema.get("type"), str) else ()
        return {name: child if name in kept else copy_schema(child) for name, child in schema.items()}
    if type(schema) in (list, tuple):
        return type(schema)(map(copy_schema, schema))
    return schema


def takes_extras(node: Node) -> bool:
    return bool(node.get("config", {}).get("extra_fields_behavior") == "allow")


def has_serializer(node: Node) -> bool:
    return "serialization" in node or "serialization_exclude_if" in node

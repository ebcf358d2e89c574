"""Keeps track, in a value's JSON, of the fields that were not set. Part of the storage format.

An unset field is written like any other, after a tab and a space. Leaving it out would give it another
value wherever its default is made by a factory or differs between releases, and would hide it from
readers that have no class. A reader that knows nothing of the mark skips it as white space. JSON text
cannot hold a raw tab, so the mark is never part of a value.
"""

import dataclasses
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import from_json, to_json

TAB = ord("\t")
_MARK = b'\t "'
# While the JSON is parsed, a prefix that nobody could have typed stands for the mark.
_PREFIX = secrets.token_hex(8)
_PREFIXED = b'"' + _PREFIX.encode()


def mark_flat(data: bytes, unset: Iterable[str]) -> bytes:
    """For JSON that has one object, where a quoted name before a colon can only be a field's."""
    for name in unset:
        key = name.encode() + b'":'
        data = data.replace(b',"' + key, b"," + _MARK + key, 1).replace(b'{"' + key, b"{" + _MARK + key, 1)
    return data


def mark(value: Any, data: bytes, *, own_fields: bool) -> bytes:
    tree, marked = from_json(data), False
    for model, members in list(_models(value, tree)):
        given = model.__pydantic_fields_set__
        if not given.issuperset(members) and (own_fields or model is not value):
            renamed = {name if name in given else _PREFIX + name: item for name, item in members.items()}
            members.clear()
            members.update(renamed)
            marked = True
    return to_json(tree).replace(_PREFIXED, _MARK) if marked else data


def unmarked(data: bytes) -> bytes:
    return data.replace(_MARK, b'"')


def restore(value: Any, data: bytes) -> None:
    """Make the marked fields of a value that was read from this data count as unset again."""
    if isinstance(value, BaseModel) and data.count(b"{") == 1 and not isinstance(value, RootModel):
        for rest in data.split(_MARK)[1:]:
            value.__pydantic_fields_set__.discard(rest.partition(b'"')[0].decode())
        return
    for model, members in _models(value, from_json(data.replace(_MARK, _PREFIXED))):
        unset = [name.removeprefix(_PREFIX) for name in members if name.startswith(_PREFIX)]
        model.__pydantic_fields_set__.difference_update(unset)


def _models(value: Any, tree: Any) -> Iterator[tuple[BaseModel, dict[str, Any]]]:
    """Each model in a value, with the JSON object that stands for it."""
    pairs = [(value, tree)]
    while pairs:
        value, tree = pairs.pop()
        if type(tree) is list:
            value = getattr(value, "root", value)
            if isinstance(value, list | tuple | deque) and len(value) == len(tree):
                pairs += zip(value, tree, strict=True)
        elif type(tree) is not dict:
            continue
        elif getattr(value, "__pydantic_root_model__", False):
            pairs.append((value.root, tree))
        elif (is_model := hasattr(value, "__pydantic_fields_set__")) or dataclasses.is_dataclass(value):
            if is_model:
                yield value, tree
            for name, item in tree.items():
                if type(item) is dict or type(item) is list:
                    pairs.append((getattr(value, name.removeprefix(_PREFIX), None), item))
        elif isinstance(value, Mapping) and len(value) == len(tree):
            if value.keys() == tree.keys():
                pairs += ((value[name], item) for name, item in tree.items())
            else:
                pairs += zip(value.values(), tree.values(), strict=True)

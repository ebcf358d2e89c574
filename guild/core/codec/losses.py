"""Finds where a value differs from what is read back in its place, and reports that."""

import dataclasses
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from guild.core.codec.screening import has_fixed_offset
from guild.core.errors import InvalidMessage, LossyValueWarning
from guild.core.settings import Settings

Losses = dict[str, str]
"""What happens at each place, which is a class and a field. It holds no values: they may be private."""

_Part = tuple[str, Any, Any]
_NUMBERS = frozenset({int, float, bool})
_SIMPLE = _NUMBERS | {str, type(None)}
_CHANGES = "does not keep its value"
_warned: set[str] = set()


def find_losses(label: str, written: Any, read: Any) -> Losses:
    losses: Losses = {}
    parts: list[_Part] = [(label, written, read)]
    # The objects are held, so that their ids stay theirs.
    compared: dict[tuple[int, int], object] = {}
    while parts:
        place, before, after = parts.pop()
        if before is after or (type(before) is type(after) and type(before) in _SIMPLE and before == after):
            continue
        if place not in losses and (pair := (id(before), id(after))) not in compared:
            compared[pair] = before, after
            if isinstance(found := _compare(place, before, after), str):
                losses[place] = found
            else:
                parts += found
    return losses


def report(label: str, losses: Losses, settings: Settings) -> None:
    """Refuse the value or warn about it, as `lossy_values` says."""
    if settings.lossy_values == "warn":
        warn(label, losses)
    elif losses:
        raise InvalidMessage(
            f"{_explain(label, losses)} Declare the exact type, or hold the data in a plain field. "
            "It is refused because settings.lossy_values is 'refuse'."
        )


def warn(label: str, losses: Losses) -> None:
    """Warns once in a process for each place."""
    for place in losses.keys() - _warned:
        text = _explain(label, {place: losses[place]})
        warnings.warn(
            f"{text} After a send or a restart, it is not the same.", LossyValueWarning, stacklevel=2
        )
        _warned.add(place)


def _explain(label: str, losses: Losses) -> str:
    found = "; ".join(f"{place} {what}" for place, what in sorted(losses.items())[:5])
    return f"{label} would not read back as it is: {found}."


def _compare(place: str, before: Any, after: Any) -> str | Iterable[_Part]:
    """What is lost right here, or else the parts that are still to be compared."""
    cls: Any = type(before)
    if _origin(cls) is not _origin(type(after)) and not {cls, type(after)} <= _NUMBERS:
        return f"holds {cls.__name__}, which comes back as {type(after).__name__}"
    if isinstance(before, BaseModel) or dataclasses.is_dataclass(before):
        return _attributes(cls, _fields(before), _fields(after))
    if isinstance(before, deque) and before.maxlen != after.maxlen:
        return "loses its maxlen"
    if isinstance(before, defaultdict) and before.default_factory is not after.default_factory:
        return "loses its default_factory"
    if isinstance(before, datetime) and not has_fixed_offset(before) and before.tzinfo != after.tzinfo:
        return "loses its time zone, and keeps only the offset"
    if isinstance(before, Mapping):
        if before.keys() != after.keys() or set(map(type, before)) != set(map(type, after)):
            return "does not keep its keys"
        return [(place, item, after[key]) for key, item in before.items()]
    if isinstance(before, list | tuple | deque):
        same_length = len(before) == len(after)
        return [(place, *pair) for pair in zip(before, after, strict=True)] if same_length else _CHANGES
    if cls.__eq__ is object.__eq__:
        inside = getattr(before, "__dict__", {}), getattr(after, "__dict__", {})
        return [(place, *inside)]
    return () if _equal(before, after) else _CHANGES


def _origin(cls: type) -> type:
    """`Box[int]` and `Box` are one class for this purpose."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _fields(record: Any) -> dict[str, Any]:
    if not isinstance(record, BaseModel):
        return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    declared = {name: record.__dict__.get(name) for name in type(record).__pydantic_fields__}
    return declared | (record.__pydantic_extra__ or {}) | (record.__pydantic_private__ or {})


def _attributes(cls: Any, before: dict[str, Any], after: dict[str, Any]) -> list[_Part]:
    declared = getattr(cls, "__pydantic_fields__", before), getattr(cls, "__private_attributes__", ())
    return [
        # The names of extra fields are data, so they share a place.
        (f"{cls.__name__}.{name if name in declared[0] or name in declared[1] else '(extra)'}", item, other)
        for name, item in before.items()
        if item is not (other := after.get(name))
    ]


def _equal(before: Any, after: Any) -> bool:
    try:
        return bool(before == after or (before != before and after != after))  # NaN equals nothing.
    except (ValueError, TypeError, ArithmeticError):
        return repr(before) == repr(after)  # An array compares item by item, and has no one answer.

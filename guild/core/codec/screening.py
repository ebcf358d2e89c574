"""Builds, from a schema, a quick test of whether a value is sure to read back as it is.

The test looks at classes alone, and leaves the value unread. It may doubt a good value, which then costs
a reading and a comparison. It never passes a bad one, so any schema that it does not know is doubted.
"""

from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from math import isfinite
from types import NoneType
from typing import Any
from uuid import UUID

from guild.core.codec.schemas import Node, has_serializer, schema_nodes, takes_extras
from guild.core.ids import shortest_form

INTACT, UNSET, DOUBTFUL = 0, 1, 2
"""The verdicts. `UNSET` is intact too, but some model in the value has a field that was not set."""

Screen = Callable[[Any, int], int]
"""Takes a value and the levels of nesting that are left for it, and gives a verdict."""

# For each class that is expected in a place: its further test, or None if the class says all.
_Place = dict[type, Screen | None]

_EXACT: dict[str, type] = {
    "str": str,
    "int": int,
    "bool": bool,
    "none": NoneType,
    "date": date,
    "timedelta": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}
_COLLECTIONS: dict[str, type] = {"list": list, "set": set, "frozenset": frozenset}
# Options under which a value changes, or is left out, on its way.
_ALTERING = frozenset(
    "strip_whitespace to_lower to_upper str_strip_whitespace str_to_lower str_to_upper "  # noqa: SIM905
    "serialization_exclude post_init custom_init init_only on_error ser_json_temporal".split()
)
# A union whose members look different in JSON cannot be read as the wrong one.
_JSON_CLASSES = frozenset({str, int, float, bool, NoneType, list, dict})


def screen_for(schema: Any, *, own_fields: bool) -> Screen:
    """With `own_fields` false, it does not matter which of the outermost model's fields were set."""
    place = _Builder(schema, own_fields).place(schema)

    def screen(value: Any, room: int) -> int:
        test = place.get(type(value), _doubt)
        return test(value, room) if test else INTACT

    return screen


def has_fixed_offset(moment: datetime) -> bool:
    """JSON keeps an offset, but not the rules of a zone."""
    return moment.tzinfo is None or moment.tzinfo.utcoffset(None) is not None


def _doubt(value: Any, room: int) -> int:
    return DOUBTFUL


def _finite(value: float, room: int) -> int:
    return INTACT if isfinite(value) else DOUBTFUL


def _zoneless(value: datetime, room: int) -> int:
    return INTACT if has_fixed_offset(value) else DOUBTFUL


def _among(allowed: list[Any]) -> Screen:
    return lambda value, room: INTACT if value in allowed else DOUBTFUL


def _items(place: _Place) -> Screen:
    def screen(items: Iterable[Any], room: int) -> int:
        if not room:
            return DOUBTFUL
        verdict = INTACT
        for item in items:
            if (test := place.get(type(item), _doubt)) and (
                verdict := verdict | test(item, room - 1)
            ) > UNSET:
                return DOUBTFUL
        return verdict

    return screen


def _mapping(keys: Iterable[type], values: _Place) -> Screen:
    all_known, screen_values = frozenset(keys).issuperset, _items(values)

    def screen(mapping: dict[Any, Any], room: int) -> int:
        return screen_values(mapping.values(), room) if all_known(map(type, mapping)) else DOUBTFUL

    return screen


def _record(fields: list[tuple[str, _Place]], *, count_set: bool, extras: bool) -> Screen:
    def screen(record: Any, room: int) -> int:
        if not room or (extras and _ANY_OBJECT(record.__pydantic_extra__ or {}, room)):
            return DOUBTFUL
        verdict = UNSET if count_set and (extras or len(record.__pydantic_fields_set__) < len(fields)) else 0
        for name, place in fields:
            item = getattr(record, name, ...)
            if (test := place.get(type(item), _doubt)) and (
                verdict := verdict | test(item, room - 1)
            ) > UNSET:
                return DOUBTFUL
        return verdict

    return screen


_ANY: _Place = {str: None, int: None, bool: None, NoneType: None, float: _finite}
_ANY_OBJECT = _mapping([str], _ANY)
_ANY |= {list: _items(_ANY), dict: _ANY_OBJECT}


class _Builder:
    def __init__(self, schema: Any, own_fields: bool) -> None:
        self._definitions = {node["ref"]: node for node in schema_nodes(schema) if "ref" in node}
        self._shared: dict[str, _Place] = {}
        self._whole = None if own_fields else schema.get("schema") if "definitions" in schema else schema

    def place(self, node: Node | None) -> _Place:
        if node is None:
            return _ANY
        if _alters(node):
            return {}
        match kind := node["type"]:
            case "any":
                return _ANY
            case "float":
                return {float: _finite, int: None}
            case "datetime":
                return {datetime: _zoneless}
            case "literal":
                return dict.fromkeys(self._constants(node["expected"]), _among(node["expected"]))
            case "enum":
                return self._constants(node["members"])
            case "default" | "definitions":
                return self.place(node["schema"])
            case "function-before" if node["function"]["function"] is shortest_form:
                return self.place(node["schema"])
            case "definition-ref":
                return self._definition(node["schema_ref"])
            case "nullable":
                return self.place(node["schema"]) | {NoneType: None}
            case "union":
                return self._union([each[0] if isinstance(each, tuple) else each for each in node["choices"]])
            case "tagged-union" if not callable(node["discriminator"]):
                places = map(self.place, node["choices"].values())
                return {cls: test for place in places for cls, test in place.items()}
            case "dict":
                keys = self.place(node.get("keys_schema"))
                # Every key is written as text, so only a place for one class can tell what it was.
                known = [cls for cls, test in keys.items() if not test and (cls is str or len(keys) == 1)]
                return {dict: _mapping(known, self.place(node.get("values_schema")))}
            case "model" | "dataclass":
                return self._record(node)
        if kind in _COLLECTIONS:
            return {_COLLECTIONS[kind]: _items(self.place(node.get("items_schema")))}
        return {_EXACT[kind]: None} if kind in _EXACT else {}

    def _constants(self, constants: list[Any]) -> _Place:
        written = [getattr(constant, "value", constant) for constant in constants]
        distinct = len(set(map(repr, written))) == len(written)
        plain = all(type(each) in (str, int, bool, NoneType) for each in written)
        return dict.fromkeys(map(type, constants)) if distinct and plain else {}

    def _definition(self, ref: str) -> _Place:
        node = self._definitions[ref]
        if ref not in self._shared:
            # While a class is being built, its own fields may refer to it.
            self._shared[ref] = {}
            if cls := node.get("cls"):
                self._shared[ref] = {cls: lambda value, room: (built.get(cls, _doubt) or _doubt)(value, room)}
            self._shared[ref] = built = self.place(node)
        return self._shared[ref]

    def _union(self, choices: list[Node]) -> _Place:
        places = [self.place(choice) for choice in choices]
        merged = {cls: test for place in places for cls, test in place.items()}
        apart = all(sum(cls in place for place in places) <= 1 for cls in (list, dict))
        # A member that is doubted might take any value.
        return merged if all(places) and apart and _JSON_CLASSES.issuperset(merged) else {}

    def _record(self, node: Node) -> _Place:
        inner = node["schema"]
        if inner["type"] not in ("model-fields", "dataclass-args") or "extras_schema" in inner:
            return {}
        is_model = node["type"] == "model"
        fields = inner["fields"] if is_model else {field["name"]: field for field in inner["fields"]}
        for name, field in fields.items():
            alias = field.get("validation_alias", name)
            misread = alias != name and (not isinstance(alias, str) or alias in fields)
            if misread or _alters(field) or field.get("init") is False:
                return {}
        places = [(name, self.place(field["schema"])) for name, field in fields.items()]
        count_set, extras = is_model and node is not self._whole, is_model and takes_extras(node)
        return {node["cls"]: _record(places, count_set=count_set, extras=extras)}


def _alters(node: Node) -> bool:
    options = node | node.get("config", {})
    return has_serializer(node) or any(options.get(name) for name in _ALTERING)

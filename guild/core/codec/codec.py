"""Converts values to JSON and back, and refuses to write a value that could not be read again."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime
from enum import Enum, StrEnum
from functools import cached_property, lru_cache, partial
from typing import Any, Literal
from uuid import UUID

import orjson
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from guild.core.codec import losses, unset
from guild.core.codec.schemas import has_serializer, schema_nodes, takes_extras
from guild.core.codec.screening import DOUBTFUL, INTACT, has_fixed_offset, screen_for
from guild.core.codec.validation import explain, fail_fast_validator
from guild.core.errors import DefinitionError, InvalidMessage, LimitExceeded
from guild.core.ids import shortest_form
from guild.core.settings import Settings

# Schema nodes that are read back whatever they hold, and the options that put an end to that.
_PLAIN = frozenset(
    "model model-fields model-field dataclass dataclass-args dataclass-field default nullable union "  # noqa: SIM905
    "tagged-union list dict str int float bool none date datetime uuid enum "
    "literal any definitions definition-ref".split()
)
_CONSTRAINTS = frozenset(
    "ge gt le lt multiple_of min_length max_length pattern tz_constraint now_op version "  # noqa: SIM905
    "serialization_exclude post_init custom_init str_min_length str_max_length".split()
)
_NESTING = ("model", "dataclass", "typed-dict", "list", "dict", "set", "frozenset", "tuple")
_NEVER_FLOAT = (*_NESTING, "str", "int", "bool", "literal", "enum", "date", "datetime", "uuid")
_SCALARS = frozenset({str, int, float, bool, type(None), date, datetime, UUID})
# What orjson writes as pydantic does. Some releases of the two differ in how they write an exponent.
_FLOATS = (1e-7, 1e-5, 1e16, 1e21)
_WRITTEN_ALIKE = {str, int, bool, type(None), *([float] if orjson.dumps(_FLOATS) == to_json(_FLOATS) else [])}
_MOST_SHAPES = 64
_NO_FIELDS: dict[str, Any] = {}

_Writer = Callable[[Any], bytes]

Use = Literal["value", "state", "data"]
"""A `value` is read back as the same type. So is `state`, but all its own fields then count as set.
The reader of `data` chooses a type, so the writer cannot know what is lost."""


class SelfWriting:
    """A value of Guild's own that is made of checked parts, some of which are JSON already.

    A subclass of such a value may have more fields, so it is written in the usual way.
    """

    __slots__ = ()

    def to_json(self) -> bytes:
        raise NotImplementedError


class Codec:
    """Writes and reads one type.

    The schema says which checks a value can fail at all, so a plain model pays for none of them.
    Having pydantic raise for a field of the wrong type costs more than writing a small message. So for a
    flat value, that is done once per *shape*: its class, and the classes of its fields' values. Later
    values of the shape go to the cheapest writer that gives the same bytes. Any other value is screened,
    and only a doubtful one is read back and compared.
    """

    def __init__(self, annotation: Any, use: Use = "value") -> None:
        self._annotation, self._use = annotation, use
        self.label: str = getattr(annotation, "__name__", None) or str(annotation)
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.adapter.rebuild()
        except (PydanticUserError, NameError) as error:
            raise DefinitionError(f"{self.label} cannot be stored as JSON: {error}") from None
        nodes = list(schema_nodes(self.adapter.core_schema))
        kinds = Counter(node["type"] for node in nodes)
        free_form = "any" in kinds or any(map(takes_extras, nodes))
        # A NaN is written as null. Reading it back finds that out, unless null is allowed there too.
        self._hides_nan = free_form or ("float" in kinds and any(map(_mixes_floats, nodes)))
        tags = [tag for node in nodes if node["type"] == "tagged-union" for tag in node["choices"]]
        self._picky = any(_is_picky(node, tags) for node in nodes)
        shared = schema_nodes([node["definitions"] for node in nodes if node["type"] == "definitions"])
        may_recur = free_form or any(node["type"] == "definition-ref" for node in shared)
        self._depth = math.inf if may_recur else sum(kinds[kind] for kind in _NESTING)
        self.validator = fail_fast_validator(self.adapter)
        self._read: Callable[[bytes], Any] = self.validator.validate_json
        if any("validation_alias" in node for node in nodes):
            self._read = partial(self._read, by_name=True)
        # Each option costs as much as writing a small message does, so only those that matter are passed.
        options: dict[str, Any] = {}
        if free_form or any("serialization_alias" in node for node in nodes):
            options["by_alias"] = False
        if free_form or "json" in kinds or "computed-field" in kinds:
            options["round_trip"] = True
        self._write: _Writer = partial(self.adapter.serializer.to_json, **options)
        self._write_checked: _Writer = partial(self._write, warnings="error")
        self._by_class_alone = not (
            self._picky or any(map(has_serializer, nodes)) or any(map(takes_extras, nodes))
        )
        self._screen = screen_for(self.adapter.core_schema, own_fields=use != "state")
        self._may_be_unset = "model" in kinds and "default" in kinds
        self._writers: dict[tuple[type, ...], _Writer | None] = {}
        """The shapes that have passed. One has a writer if that vouches for every value of the shape."""

    @cached_property
    def schema(self) -> dict[str, Any]:
        given: dict[str, Any] | None = getattr(self._annotation, "__guild_schema__", None)
        return self.adapter.json_schema() if given is None else given

    @cached_property
    def wire_schema(self) -> dict[str, Any]:
        """The schema of what `dump` writes, in which fields go by their names and not their aliases."""
        given = hasattr(self._annotation, "__guild_schema__")
        return self.schema if given else self.adapter.json_schema(by_alias=False)

    def dump(self, value: Any, settings: Settings, label: str | None = None) -> bytes:
        """The caller must check the size: what is over every limit is returned without being examined."""
        shape = (type(value), *map(type, getattr(value, "__dict__", _NO_FIELDS).values()))
        if write := self._writers.get(shape):
            try:
                data = write(value)
                if float not in shape or data.find(b"null") < 0:
                    return data
            except (ValueError, TypeError):
                pass  # Pydantic can write it, or the checks say why not.
        if isinstance(value, SelfWriting) and "to_json" in vars(type(value)):
            return value.to_json()
        room = settings.max_nesting
        # A value of a known depth is screened in less time than pydantic takes to check its classes.
        verdict = self._screen(value, room) if self._depth <= room else None
        try:
            data = self._write_checked(value) if verdict in (None, DOUBTFUL) else self._write(value)
        except (ValueError, TypeError) as error:
            self._inspect(value, room)
            raise InvalidMessage(f"{self.label} cannot be written as JSON: {error}") from None
        if len(data) > settings.max_message_bytes and len(data) > settings.max_state_bytes:
            return data
        if verdict is None:
            verdict = self._screen(value, room)
        if verdict == DOUBTFUL:
            self._examine(value, data, settings, label or self.label)
        elif self._picky:
            self.load(data)
        elif write is None and shape not in self._writers and len(self._writers) < _MOST_SHAPES:
            self._writers[shape] = self._writer_for(shape, value, data)
        return data if verdict == INTACT else unset.mark(value, data, own_fields=self._use != "state")

    def _examine(self, value: Any, data: bytes, settings: Settings, label: str) -> None:
        """Raise if a doubtful value cannot be read back, and report it if it comes back changed."""
        room = settings.max_nesting
        # Pydantic writes None anywhere without complaint.
        has_null = data.find(b"null") >= 0
        if (has_null and self._hides_nan) or (
            self._depth > room and data.count(b"{") + data.count(b"[") > room
        ):
            self._inspect(value, room)
        if self._use == "data":
            return
        try:
            lost = losses.find_losses(label, value, self.load(data))
        except InvalidMessage as error:
            self._inspect(value, room)
            if self._picky or has_null:
                raise
            # Such a value has always been sent, and a reader with another class may be able to take it.
            lost = {label: f"cannot be read ({error})"}
        losses.report(label, lost, settings)

    def _writer_for(self, shape: tuple[type, ...], value: Any, data: bytes) -> _Writer | None:
        if not (self._by_class_alone and _is_flat(shape)):
            return None
        cls, *fields = shape
        if not fields:
            return {str: plain_json, datetime: None}.get(cls, self._write)
        names = [*value.__dict__]
        declared = cls.model_fields if issubclass(cls, BaseModel) else {}
        marks = self._use != "state" and not all(field.is_required() for field in declared.values())
        if cls is self._annotation and all(f in _WRITTEN_ALIKE or issubclass(f, StrEnum) for f in fields):
            with suppress(TypeError):
                if plain_json(value.__dict__) == data:
                    return _orjson_writer(names, marks=marks)
        moments = [name for name, field in zip(names, fields, strict=True) if field is datetime]
        if marks or moments:
            return _pydantic_writer(self._write, moments, frozenset(declared if marks else ()))
        return self._write

    def load(self, data: bytes) -> Any:
        try:
            value = self._read(data)
        except ValidationError as error:
            raise InvalidMessage(f"The data does not fit {self.label}: {explain(error)}.") from None
        if self._may_be_unset and unset.TAB in data:
            unset.restore(value, data)
        return value

    def _inspect(self, value: Any, max_nesting: int) -> None:
        """Raise for the first field that could not be read back, by name."""
        stack: list[tuple[str, Any, int]] = [(self.label, value, 1)]
        while stack:
            path, item, depth = stack.pop()
            if isinstance(item, float) and not math.isfinite(item):
                raise InvalidMessage(f"{path} is {item}, which JSON cannot hold. Use None or a number.")
            if isinstance(item, str) and not _is_unicode(item):
                path = path.encode(errors="backslashreplace").decode()
                raise InvalidMessage(f"{path} holds a lone surrogate, which is not valid Unicode. Remove it.")
            if (children := _children(item)) is not None:
                if depth > max_nesting:
                    raise LimitExceeded("max_nesting", f"{path[:80]} is nested over {max_nesting} deep.")
                stack.extend((f"{path}.{name}", child, depth + 1) for name, child in children)


codec_for: Callable[..., Codec] = lru_cache(maxsize=4096)(Codec)


def plain_json(value: object) -> bytes:
    """For Guild's own data, unchecked. A model is written as its fields, with no alias or serializer.

    orjson's result holds on to a buffer of 4 KiB or more, so what is to be kept for a while is copied out.
    """
    return b"%b" % orjson.dumps(value, vars, orjson.OPT_UTC_Z)


def _orjson_writer(names: list[str], *, marks: bool) -> _Writer:
    declared, count, dumps = frozenset(names), len(names), orjson.dumps

    def write(value: Any) -> bytes:
        fields = value.__dict__
        if [*fields] != names:
            raise TypeError("The value lacks a field, and holds something else in its place.")
        data = b"%b" % dumps(fields)
        if marks and len(value.__pydantic_fields_set__) < count:
            return unset.mark_flat(data, declared - value.__pydantic_fields_set__)
        return data

    return write


def _pydantic_writer(write_plain: _Writer, moments: list[str], marked: frozenset[str]) -> _Writer:
    def write(value: Any) -> bytes:
        for name in moments:
            if not has_fixed_offset(getattr(value, name)):
                raise TypeError("A time zone would be lost.")
        if marked and len(value.__pydantic_fields_set__) < len(marked):
            return unset.mark_flat(write_plain(value), marked - value.__pydantic_fields_set__)
        return write_plain(value)

    return write


def _is_flat(shape: tuple[type, ...]) -> bool:
    """Whether the shape shows all that a value holds."""
    cls, *fields = shape
    if not (fields and (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls))):
        return cls in _SCALARS
    if dataclasses.is_dataclass(cls) and any(vars(base).get("__slots__") for base in cls.__mro__):
        return False
    return all(field in _SCALARS or issubclass(field, Enum) for field in fields)


def _is_picky(node: dict[str, Any], tags: list[Any]) -> bool:
    """Pydantic writes any value for a literal, unless it is the tag of a union's member."""
    if node["type"] == "literal":
        return len(node["expected"]) > 1 or node["expected"][0] not in tags
    if node["type"] == "function-before" and node["function"]["function"] is shortest_form:
        return False  # It refuses nothing.
    options = (node | node.get("config", {})).items()
    return node["type"] not in _PLAIN or any(
        name in _CONSTRAINTS and value is not False for name, value in options
    )


def _mixes_floats(node: dict[str, Any]) -> bool:
    """Whether this is a place where None is allowed, and a float might be."""
    return node["type"] == "nullable" and node["schema"]["type"] not in _NEVER_FLOAT


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, BaseModel):
        return list(value)
    if isinstance(value, Mapping):
        return [*value.items(), *((key, key) for key in value if isinstance(key, str))]
    if isinstance(value, list | tuple | set | frozenset):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None

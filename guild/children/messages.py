"""Classes that stand for a child's messages, of which the worker knows only a name and a JSON Schema."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson
from pydantic import RootModel, model_validator

from guild.children.protocol import JsonSchema
from guild.core.codec import SelfWriting, plain_json
from guild.core.errors import DefinitionError
from guild.core.ids import check_name
from guild.core.settings import Settings


class Payload(RootModel[Any]):
    """Any JSON data. The child checks what it is given, since its own validator may know more."""


class CheckedPayload(Payload):
    """For `wait_for`, which must pass over a message that does not fit before the child has seen it."""

    @model_validator(mode="after")
    def _check(self) -> "CheckedPayload":
        with suppress(re.error):  # Another language's pattern may not be one of Python's.
            if problem := next(vars(type(self))["__guild_validator__"].iter_errors(self.root), None):
                raise ValueError(f"{problem.json_path} breaks the schema's {problem.validator!r}")
        return self


class Written(SelfWriting):
    """Data from a child that is known to be fit for storing, and so needs no screening."""

    __slots__ = ("_json",)

    def __init__(self, json: bytes) -> None:
        self._json = json

    def to_json(self) -> bytes:
        return self._json


def screened(data: Any, settings: Settings) -> Any:
    """What was JSON a moment ago can be wrong only in its depth. In any doubt, the usual checks get it."""
    try:
        json = plain_json(data)
    except TypeError:
        return data
    return Written(json) if json.count(b"{") + json.count(b"[") <= settings.max_nesting else data


def payload_class(name: str, schema: JsonSchema, *, checked: bool = False) -> type[Payload]:
    return _payload_class(check_name(name, "message type"), orjson.dumps(schema), checked and bool(schema))


@lru_cache(maxsize=1024)
def _payload_class(name: str, written: bytes, checked: bool) -> type[Payload]:
    namespace = {"__module__": __name__, "__guild_schema__": orjson.loads(written)}
    if checked:
        namespace["__guild_validator__"] = _validator(name, orjson.loads(written))
    return type(name, (CheckedPayload if checked else Payload,), namespace)


def _validator(name: str, schema: JsonSchema) -> Any:
    from jsonschema import Draft202012Validator, FormatChecker, SchemaError  # It is slow to import.
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        raise DefinitionError(f"The schema of {name} is not a JSON Schema: {error.message[:300]}") from None
    return Draft202012Validator(schema, registry=Registry())  # An empty one, so that no `$ref` is fetched.

"""What a journal keeps of a call: a digest of the question, and the result of a step."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

import orjson
from pydantic import BaseModel

from guild.core.codec import codec_for
from guild.core.errors import DefinitionError, InvalidMessage, RemoteError, describe
from guild.core.ids import derive_id
from guild.core.messages import DATA, check_size, is_message_class
from guild.core.settings import Settings

RAISED = "(raised)"


def digest_of(*values: object) -> str:
    """The same in every process, and after a class gains a field with a default.

    An object that is not data, such as a client, counts by its class alone.
    """
    return derive_id(_spelled(values, 64))


def bound_digest(fn: Callable[..., Any]) -> str:
    """A digest of the arguments that `functools.partial` has bound, or "" if there are none."""
    args: tuple[object, ...] = ()
    keywords: dict[str, object] = {}
    while isinstance(fn, partial):
        args, keywords = fn.args + args, fn.keywords | keywords
        fn = fn.func
    return digest_of(args, keywords) if args or keywords else ""


def _spelled(value: object, depth: int) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if isinstance(value, date | time | timedelta | Decimal | UUID | PurePath):
        return ascii(str(value))
    if depth and is_message_class(type(value)):
        value = dict(_given_fields(value))
    if depth and isinstance(value, Mapping):
        return "{" + ",".join(sorted(_spelled(item, depth - 1) for item in value.items())) + "}"
    if depth and isinstance(value, list | tuple | set | frozenset):
        items = [_spelled(item, depth - 1) for item in value]
        return "[" + ",".join(items if isinstance(value, list | tuple) else sorted(items)) + "]"
    return type(value).__name__


def _given_fields(message: Any) -> Iterator[tuple[str, object]]:
    fields: Mapping[str, Any]
    if isinstance(message, BaseModel):
        fields = type(message).model_fields
        yield from (message.model_extra or {}).items()
    else:
        fields = {field.name: field for field in dataclasses.fields(message)}
    for name, field in fields.items():
        value = getattr(message, name, None)
        empty = isinstance(value, list | dict | set) and not value
        if not empty and not (isinstance(value, str | int | float | tuple | None) and value == field.default):
            yield name, value


def write_result(fn: Callable[..., Any], result: object, settings: Settings) -> tuple[str, bytes, bytes]:
    """By the function's return annotation; without one, by the result's own class, or as JSON data."""
    annotation, name = _returns(fn), DATA
    if annotation is Any and is_message_class(type(result)):
        name = _path(type(result))
    try:
        body = codec_for(annotation).dump(result, settings)
    except InvalidMessage as error:
        raise InvalidMessage(f"The step ran, but its result cannot be recorded. {error}") from None
    return name, check_size("The step's result", body, settings), b""


def read_result(fn: Callable[..., Any], name: str, body: bytes, details: bytes) -> Any:
    """The first run gets its result through here too, so it has the same type on every run."""
    cls = None if name == DATA else _loaded_class(name, BaseModel)
    return codec_for(cls if is_message_class(cls) else _returns(fn)).load(body)


def write_error(error: BaseException, settings: Settings) -> tuple[bytes, bytes]:
    args = error.args if all(isinstance(arg, str | int | None) for arg in error.args) else None
    try:
        return orjson.dumps([_path(type(error)), args, describe(error)]), b""
    except TypeError:
        return orjson.dumps([_path(type(error)), None, describe(error)]), b""


def read_error(body: bytes, details: bytes, original: Exception | None = None) -> Exception:
    """An exception of the recorded class and arguments. Attributes that do not follow from those are lost."""
    if original is not None:
        return original
    path, args, text = orjson.loads(body)
    cls = _loaded_class(path, Exception)
    if cls and issubclass(cls, Exception):
        args = (text.partition(": ")[2],) if args is None else tuple(args)
        with suppress(Exception):
            if (error := cls(*args)).args == args:
                return error
        with suppress(TypeError):
            error = cls.__new__(cls)
            error.args = args
            return error
    return RemoteError(text, path.rpartition(":")[2])


def _returns(fn: Callable[..., Any]) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    try:
        annotation = (
            fn if is_message_class(fn) else get_type_hints(fn, include_extras=True).get("return", Any)
        )
        if getattr(get_origin(annotation), "__name__", "") in ("Awaitable", "Coroutine"):
            annotation = get_args(annotation)[-1]
        if inspect.isclass(fn) and annotation is not fn:
            return Any
        codec_for(annotation)
    except (NameError, TypeError, DefinitionError):
        return Any
    return annotation


def _path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}".replace(" ", "")


def _loaded_class(path: str, base: type) -> type | None:
    """Looks only among classes that this process has already defined. Redis never causes an import."""
    module, _, qualified = path.partition(":")
    found = vars(sys.modules[module]).get(qualified) if module in sys.modules else None
    if isinstance(found, type):
        return found
    candidates = [base]
    while candidates:
        if _path(cls := candidates.pop()) == path:
            return cls
        candidates += type.__subclasses__(cls)
    return None

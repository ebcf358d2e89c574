"""What a journal keeps of a call: a digest of the question, and the result of a step."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID
from weakref import WeakKeyDictionary

import orjson
from pydantic import BaseModel

from guild.core.codec import codec_for, losses
from guild.core.errors import DefinitionError, InvalidMessage, RemoteError, ReplayMismatch, describe
from guild.core.ids import derive_id
from guild.core.messages import DATA, check_size, is_message_class
from guild.core.settings import Settings
from guild.journal.classes import loaded_class, path_of
from guild.journal.errors import rebuild_error, record_error

RAISED = "(raised)"
_EXACT = b'{"exact":true}'
"""The details of a result that must not be read as anything but its own class."""

_annotations: WeakKeyDictionary[Callable[..., Any], tuple[Any, str]] = WeakKeyDictionary()
_SPELLED_PLAINLY = (str, int, bytes, type(None), bool)


def digest_of(*values: object) -> str:
    """The same in every process, and after a class gains a field with a default.

    An object that is not data, such as a client, counts by its class alone.
    """
    return derive_id(f"[{','.join([_spelled(value, 63) for value in values])}]")


def bound_digest(fn: Callable[..., Any]) -> str:
    """A digest of the arguments that `functools.partial` has bound, or "" if there are none."""
    if not isinstance(fn, partial):
        return ""
    args: tuple[object, ...] = ()
    keywords: dict[str, object] = {}
    while isinstance(fn, partial):
        args, keywords = fn.args + args, fn.keywords | keywords
        fn = fn.func
    return digest_of(args, keywords) if args or keywords else ""


def _spelled(value: object, depth: int) -> str:
    if type(value) in _SPELLED_PLAINLY:
        return ascii(value)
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
    """The name, body and details of a step's result.

    It is written by the function's return annotation; without one, by its own class, or as JSON data.
    """
    (annotation, remark), name, details = _returns(fn), DATA, b""
    if annotation is Any and is_message_class(cls := type(result)):
        name = path_of(cls)
        if loaded_class(name, BaseModel) is not None:
            annotation, details = cls, _EXACT if settings.lossy_values == "refuse" else b""
    try:
        codec = codec_for(annotation)
        label = f"{getattr(_unbound(fn), '__qualname__', 'step')}()" if annotation is Any else None
        body = codec.dump(result, settings, label)
    except (InvalidMessage, DefinitionError) as error:
        raise InvalidMessage(f"The step ran, but its result cannot be recorded. {error}{remark}") from None
    return name, check_size("The step's result", body, settings), details


def read_result(fn: Callable[..., Any], name: str, body: bytes, details: bytes) -> Any:
    """The first run gets its result through here too, so it has the same type on every run."""
    cls = None if name == DATA else loaded_class(name, BaseModel)
    if is_message_class(cls):
        return codec_for(cls).load(body)
    annotation = _returns(fn)[0]
    if name != DATA and annotation is Any:
        if details == _EXACT:
            raise ReplayMismatch(
                f"A step returned a {name}, and this process has no such class. "
                "Import it at the top of the module, or name it in the function's return annotation."
            )
        losses.warn("A step's result", {name: "is not a class that this process can find, so it is a dict"})
    return codec_for(annotation).load(body)


def write_error(error: BaseException, settings: Settings) -> tuple[bytes, bytes]:
    """The body, which has the class, plain arguments and text, and the details, which have all the rest.

    It never raises: that would hide the failure that is being recorded.
    """
    path, text = path_of(type(error)), describe(error)
    body, details = orjson.dumps([path, None, text]), b""
    with suppress(TypeError):
        if all(isinstance(arg, str | int | None) for arg in error.args):
            whole = orjson.dumps([path, error.args, text])
            body = whole if len(whole) <= settings.max_message_bytes else body
    with suppress(Exception):
        details, lost = record_error(error, settings)
        losses.warn(type(error).__name__, lost)
    return body, details


def read_error(body: bytes, details: bytes, original: Exception | None = None) -> Exception:
    """The error to raise in the handler. The run in which it happened passes the `original`."""
    error, exact = None, True
    if details:
        with suppress(Exception):
            error, exact = rebuild_error(details)
    if original is not None and not exact:
        return original
    rebuilt = error if isinstance(error, Exception) else _from_body(body)
    return rebuilt if original is None else _with_tracebacks(rebuilt, original)


def _with_tracebacks(rebuilt: Exception, original: Exception) -> Exception:
    """The log still shows where the step failed."""
    pairs: list[tuple[Any, Any]] = [(rebuilt, original)]
    while pairs:
        copy, error = pairs.pop()
        if copy is not None and error is not None and error.__traceback__ and not copy.__traceback__:
            copy.with_traceback(error.__traceback__)
            pairs += [(copy.__cause__, error.__cause__), (copy.__context__, error.__context__)]
            if isinstance(copy, BaseExceptionGroup) and isinstance(error, BaseExceptionGroup):
                pairs += zip(copy.exceptions, error.exceptions, strict=False)
    return rebuilt


def _from_body(body: bytes) -> Exception:
    """For an outcome that has no details. Attributes that do not follow from the arguments are lost."""
    path, args, text = orjson.loads(body)
    cls = loaded_class(path, Exception)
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


def _unbound(fn: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(fn, partial):
        fn = fn.func
    return fn


def _returns(fn: Callable[..., Any]) -> tuple[Any, str]:
    """The type that a result is read as, and a remark if the function's annotation is of no use."""
    function = getattr(fn := _unbound(fn), "__func__", fn)
    if type(function) is FunctionType and (known := _annotations.get(function)):
        return known
    if inspect.isclass(fn) and not is_message_class(fn):
        return Any, ""
    try:
        annotation = fn if inspect.isclass(fn) else _return_annotation(fn)
        if getattr(get_origin(annotation), "__name__", "") in ("Awaitable", "Coroutine"):
            annotation = get_args(annotation)[-1]
        codec_for(annotation)
    except (NameError, AttributeError, TypeError, DefinitionError) as error:
        return Any, f" The function's return annotation cannot be used: {error}"
    if type(function) is FunctionType:
        _annotations[function] = annotation, ""
    return annotation, ""


def _return_annotation(fn: Callable[..., Any]) -> Any:
    """A parameter's annotation may name what only a type checker imports, so those are left alone."""
    written = getattr(fn, "__annotations__", {}).get("return", Any)
    if written is Any:
        return Any
    holder = SimpleNamespace(__annotations__={"return": written})
    scope = getattr(inspect.unwrap(fn), "__globals__", {})
    parameters = {each.__name__: each for each in getattr(fn, "__type_params__", ())}
    return get_type_hints(holder, scope, parameters, include_extras=True)["return"]

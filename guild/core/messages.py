"""What a message is, and its name and body on the wire."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin
from weakref import WeakValueDictionary

from pydantic import BaseModel

from guild.core.codec import Codec, codec_for
from guild.core.errors import DefinitionError, InvalidMessage, LimitExceeded
from guild.core.ids import check_name
from guild.core.settings import Settings

ClassT = TypeVar("ClassT", bound=type)

TEXT = "str"
"""The wire name of an answer that is a plain string."""
DATA = "json"
"""The wire name of any other answer that is not a message."""

Expected = type | tuple[type, ...] | None


@dataclasses.dataclass(frozen=True, slots=True)
class RawMessage:
    """A message as its wire name and JSON data, for code that does not have its class.

    It can be sent like any message. A handler annotated with it takes every type.
    """

    type: str
    payload: Any


def message_type(name: str) -> Callable[[ClassT], ClassT]:
    """Give a message class a wire name other than its class name. Subclasses do not inherit it."""
    if not isinstance(name, str):
        raise DefinitionError('@message_type needs a name, as in @message_type("billing.Refund").')
    check_name(name, "message type")

    def rename(cls: ClassT) -> ClassT:
        setattr(cls, "__guild_type__", name)  # noqa: B010
        introduce(cls)
        return cls

    return rename


def is_message_class(cls: object) -> bool:
    return isinstance(cls, type) and (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls))


def members(annotation: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or the annotation alone."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return members(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return tuple(member for option in get_args(annotation) for member in members(option))
    return (annotation,)


def wire_name(cls: type) -> str:
    return str(vars(cls).get("__guild_type__", cls.__name__))


@lru_cache(maxsize=4096)
def _wire_form(cls: type) -> tuple[str, Codec] | None:
    if cls is RawMessage or not is_message_class(cls):
        return None
    introduce(cls)
    return wire_name(cls), codec_for(cls)


_introduced: WeakValueDictionary[str, type] = WeakValueDictionary()


def introduce(cls: type) -> None:
    _introduced[wire_name(cls)] = cls


def class_named(name: str) -> type | None:
    """Return the class that this process last sent or declared under a wire name.

    It is used for handlers that take any type, and so name no class of their own.
    """
    return _introduced.get(name)


def encode(message: object, limits: Settings, *, answer: bool = False) -> tuple[str, bytes]:
    """The wire name and body. Only an answer may be something other than a model or dataclass."""
    cls: type = type(message)
    if form := _wire_form(cls):
        name, codec = form
    elif isinstance(message, RawMessage):
        name, codec, message = (
            check_name(message.type, "message type"),
            codec_for(Any, "data"),
            message.payload,
        )
    elif answer and cls is str:
        name, codec = TEXT, codec_for(str)
    elif answer:
        name, codec = TEXT if isinstance(message, str) else DATA, codec_for(Any, "data")
    elif isinstance(message, type):
        raise InvalidMessage(f"Send an instance, as in {message.__name__}(...), not the class itself.")
    else:
        raise InvalidMessage(
            f"A message is a pydantic model or a dataclass, not {cls.__name__}. "
            "Put the value in one, or send RawMessage(type, payload)."
        )
    return name, check_size(name, codec.dump(message, limits), limits)


def check_size(name: str, body: bytes, limits: Settings) -> bytes:
    if len(body) > limits.max_message_bytes:
        raise LimitExceeded(
            "max_message_bytes",
            f"{name} is {len(body)} bytes, over {limits.max_message_bytes}. "
            "Store large data elsewhere and send a reference.",
        )
    return body


def decode(cls: Any, name: str, body: bytes) -> Any:
    if cls is RawMessage:
        return RawMessage(name, codec_for(Any).load(body))
    return codec_for(cls).load(body)


def decode_answer(name: str, body: bytes, expect: Expected) -> Any:
    """An answer as one of the expected classes, or as plain JSON data when nothing is expected.

    A message is never read as a class of another name, even if its fields happen to fit.
    """
    if expect is None:
        return decode(Any, name, body)
    if isinstance(expect, type) and (form := _wire_form(expect)) and form[0] == name:
        return form[1].load(body)
    options = expect if isinstance(expect, tuple) else members(expect)
    for option in options:
        if is_message_class(option) and wire_name(option) == name:
            return decode(option, name, body)
    problem = ""
    for option in options:
        if option is RawMessage or name in (TEXT, DATA) or not is_message_class(option):
            try:
                return decode(option, name, body)
            except InvalidMessage as error:
                problem = f" {error}"
    wanted = " or ".join(getattr(option, "__name__", str(option)) for option in options)
    raise InvalidMessage(f"The answer is a {name}, but {wanted} was expected. Add it to expect=.{problem}")

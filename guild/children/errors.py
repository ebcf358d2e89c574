"""Carries errors between a child and the worker."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from guild.children.protocol import Error
from guild.core import errors
from guild.core.codec import explain
from guild.core.errors import GuildError, ProtocolError, RemoteError, text_of

T = TypeVar("T")

# The worker treats these in a way of their own: it makes no other attempt.
_KNOWN = {cls.__name__: cls for cls in (errors.Refused, errors.DefinitionError, errors.ProtocolError)}


class ChildError(Exception):
    """A child's handler has failed. Each name of an error there gets a subclass of that name."""


class StepError(Exception):
    """A step has failed in the child. Its one argument is the `Error`. Journals name this class."""

    def __str__(self) -> str:
        return f"{self.args[0]['type']}: {self.args[0]['message']}"


class TransientStepError(StepError):
    """The step's `retry` applies to it."""


def for_child(error: BaseException) -> Error:
    if isinstance(error, StepError):
        return cast(Error, error.args[0])
    written = {"type": type(error).__name__, "message": text_of(error)}
    return cast(
        Error, written | {"error_type": error.error_type} if isinstance(error, RemoteError) else written
    )


def from_child(failed: Error, causes: Sequence[Exception]) -> Exception:
    """The error with which the handler ends. From its causes, the journal learns which calls failed."""
    name, text = failed["type"], failed["message"]
    error: Exception = (_KNOWN.get(name) or _class_named(name if name.isidentifier() else "Error"))(text)
    for cause in causes if len(causes) == 1 else ():
        if isinstance(cause, GuildError) and (type(cause).__name__, text_of(cause)) == (name, text):
            return cause
    if causes:
        error.__cause__ = causes[0] if len(causes) == 1 else ExceptionGroup("Calls failed.", causes)
    if stack := failed.get("stack"):
        error.add_note(stack[:8000])
    return error


@lru_cache(maxsize=256)
def _class_named(name: str) -> type[ChildError]:
    return type(name, (ChildError,), {})


def checked(shape: TypeAdapter[T], data: Any) -> T:
    try:
        return cast(T, shape.validator.validate_python(data))
    except ValidationError as error:
        raise ProtocolError(f"The child process made a call wrongly: {explain(error)}.") from None

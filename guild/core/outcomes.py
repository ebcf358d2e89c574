"""The results of sends and requests: receipts, failures, gathered answers and streamed pieces."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, with_config
from pydantic.json_schema import SkipJsonSchema

from guild.core import errors
from guild.core.errors import GuildError
from guild.core.ids import AgentId
from guild.core.messages import Expected, decode, decode_answer, message_type

T = TypeVar("T")

FAILURE = "guild.Failure"

FailureKind = Literal["refused", "busy", "error", "timeout", "cancelled", "superseded"]

_ERRORS: dict[FailureKind, type[GuildError]] = {
    "refused": errors.Refused,
    "busy": errors.Busy,
    "timeout": errors.AskTimeout,
    "cancelled": errors.Cancelled,
    "superseded": errors.Superseded,
}


@message_type(FAILURE)
class Failure(BaseModel):
    """A request ended without an answer. It arrives at `reply_to`; an `ask` raises it instead."""

    kind: FailureKind
    message: str
    error_type: str = ""
    """The class of the responder's exception, when `kind` is `error`."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """What an asker is told of an exception that escaped the responder's handler."""
        text = errors.describe(error)
        if isinstance(error, errors.Refused):
            return cls(kind="refused", message=text.partition(": ")[2])
        return cls(kind="error", message=text, error_type=type(error).__name__)

    def to_error(self) -> GuildError:
        """The exception that an `ask` raises for this failure."""
        if self.kind != "error":
            return _ERRORS[self.kind](self.message)
        if self.error_type == errors.Deadlock.__name__:
            return errors.Deadlock(self.message.partition(": ")[2])
        return errors.RemoteError(self.message, self.error_type)


CANCELLED = Failure(kind="cancelled", message="The conversation was cancelled.")


def unwrap(name: str, body: bytes, expect: Expected) -> Any:
    """Return the answer that an outcome holds, or raise its failure."""
    if name == FAILURE:
        raise decode(Failure, name, body).to_error()
    return decode_answer(name, body, expect)


@dataclass(frozen=True, slots=True)
class Receipt:
    """Redis has the message. It says nothing about whether it has been handled."""

    message_id: str
    conversation_id: str
    recipients: tuple[AgentId, ...] = ()
    """Who a broadcast went to. Empty for other sends."""


class Forwarded:
    """What `ctx.forward` returns: another agent will answer."""

    __slots__ = ()


@with_config()  # Its own, so that it does not get that of a model that holds it.
@dataclass(kw_only=True)
class Deferred:
    """What `ctx.defer` returns: a message to be answered later. It can be kept in state."""

    message_id: str
    conversation_id: str
    user_id: str = ""
    type: str = ""
    address: str = ""
    """Opaque. Empty when the message was one-way."""
    thread_id: SkipJsonSchema[str] = ""


@dataclass(slots=True)
class Gathered(Generic[T]):
    """What a gather had when it returned. Each target is in exactly one of the three."""

    replies: dict[AgentId, T] = field(default_factory=dict)
    errors: dict[AgentId, GuildError] = field(default_factory=dict)
    missing: list[AgentId] = field(default_factory=list)


@dataclass(frozen=True)
class UserAnswer(Generic[T]):
    """The first answer to `ask_anyone`, and who gave it."""

    value: T
    user_id: str


@dataclass(frozen=True, slots=True)
class Chunk:
    """A streamed piece of an answer."""

    text: str


@dataclass(frozen=True, slots=True)
class Reset:
    """The responder started over. Discard the chunks shown so far."""

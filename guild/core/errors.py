"""Every error that Guild raises."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the closest choice; empty if none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def text_of(error: BaseException) -> str:
    """The error's text. A faulty `__str__` must not take the place of the error that is being reported."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def describe(error: BaseException) -> str:
    """The error's class and text, in a form that is always safe to store."""
    text = text_of(error)[:4000].encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class GuildError(Exception):
    """The base of every error that Guild raises."""


class DefinitionError(GuildError, TypeError):
    """An agent, message, protocol or dialogue is written in a way that cannot work."""


class InvalidValue(GuildError, ValueError):
    """An id, duration, URL or other argument is malformed."""


class InvalidMessage(InvalidValue):
    """A value cannot be stored and read back, or does not fit the class that was expected."""


class LossyValueWarning(UserWarning):
    """A value was stored, but will not read back as it was. `settings.lossy_values` can refuse it instead."""


class LimitExceeded(InvalidValue):
    """A limit was passed. `limit` is the name of its setting."""

    def __init__(self, limit: str, detail: str) -> None:
        super().__init__(limit, detail)
        self.limit = limit

    def __str__(self) -> str:
        return f"{self.args[1]} The limit is settings.{self.limit}."


class NotFound(GuildError, LookupError):
    """There is no such guild, agent, route, question or dead letter."""


class UnknownAgent(NotFound):
    """The guild has no agent of this type."""


class NoRoute(NotFound):
    """No route matches a message given to `emit`."""


class NoSpeakers(NotFound):
    """No agent speaks the protocol, or none speaks this form of it."""


class QuestionClosed(NotFound):
    """The question was answered already, has timed out, or never existed."""


class CursorExpired(GuildError):
    """Events after this cursor are no longer kept. Reload, and follow from the present."""


class Refused(GuildError):
    """The responder declined the request. Raise it in a handler; the asker gets the same reason."""

    def __init__(self, reason: str = "refused") -> None:
        super().__init__(reason)
        self.reason = reason


class Busy(Refused):
    """The handler has `busy="reject"` and is working on another request."""


class RemoteError(GuildError):
    """The responder failed. `error_type` is the name of its exception's class."""

    def __init__(self, message: str, error_type: str = "") -> None:
        super().__init__(message)
        self.error_type = error_type


class AskTimeout(GuildError, TimeoutError):
    """No answer came in time. Work that had started may still finish."""


class Cancelled(GuildError):
    """The conversation was cancelled."""


class Superseded(Cancelled):
    """The handler has `busy="supersede"`, and a newer request took this one's place."""


class Deadlock(GuildError):
    """The ask would wait for an instance that is itself waiting for the answer."""


class HandlerTimeout(GuildError, TimeoutError):
    """A handler ran for longer than its `timeout=`."""


class StepTimeout(GuildError, TimeoutError):
    """A step ran for longer than its `timeout=`."""


class ReplayMismatch(GuildError):
    """A resumed handler did something other than what its journal recorded."""


class StateError(GuildError):
    """An instance's stored state does not fit its agent's model. The stored state is untouched."""


class ProtocolError(GuildError):
    """A message or an answer is not one that the protocol allows."""


class DialogueError(GuildError):
    """The dialogue's graph forbids this move. Nothing was sent."""


class DialogueClosed(DialogueError):
    """The session has ended or expired. Uncaught, it ends the handler quietly."""


class StaleMove(DialogueError):
    """The peer has made a move that this side has yet to handle. Uncaught, it ends the handler quietly."""


class Overloaded(GuildError):
    """The inbox or Redis is full. The message was not accepted."""


class BrokerError(GuildError):
    """Redis refused something, or holds something that this release cannot use."""


class Unavailable(BrokerError, ConnectionError):
    """Redis cannot be reached."""


class SendUncertain(Unavailable):
    """Redis may or may not have the message. Send it again with this `idempotency_key`."""

    def __init__(self, message: str, idempotency_key: str = "") -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key

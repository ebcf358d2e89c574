"""The decorators that mark an agent's methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, overload

from guild.core.context import Context
from guild.core.durations import Duration, seconds
from guild.core.errors import DefinitionError
from guild.core.workflows.cron import schedule_of

MethodT = TypeVar("MethodT", bound=Callable[..., Any])

Match = Callable[[Any, Context], bool]
BusyPolicy = Literal["queue", "reject", "supersede"]


@dataclass(frozen=True, slots=True)
class Mark:
    """The options that one handler decorator records on a method."""

    events: bool = False
    requests: bool = False
    match: Match | None = None
    retries: int | None = None
    timeout: float | None = None
    busy: BusyPolicy = "queue"
    period: float | None = None
    at_start: bool = False
    crons: tuple[str, ...] = ()
    query: bool = False
    batch: int = 0
    """The most messages that the method gets in one list, or 0 if it takes a single one."""

    def __post_init__(self) -> None:
        if self.busy not in get_args(BusyPolicy):
            raise DefinitionError(f"busy= is 'queue', 'reject' or 'supersede', not {self.busy!r}.")
        if self.retries is not None and not (isinstance(self.retries, int) and self.retries >= 0):
            raise DefinitionError(f"retries= is a whole number from 0 up, not {self.retries!r}.")
        if self.match is not None and not callable(self.match):
            raise DefinitionError("match= is a function, as in match=lambda message, ctx: ….")

    def __call__(self, method: MethodT) -> MethodT:
        if not callable(method):
            raise DefinitionError(
                f"A handler decorator was given {method!r}. Put it on a method, and name its options."
            )
        setattr(method, "__guild_marks__", (*marks_of(method), self))  # noqa: B010
        return method


def marks_of(attribute: object) -> tuple[Mark, ...]:
    marks = getattr(attribute, "__guild_marks__", ())
    return marks if isinstance(marks, tuple) else ()


def optional_seconds(duration: Duration | None) -> float | None:
    return None if duration is None else seconds(duration)


class _HandlerDecorator:
    """A decorator that works bare, or called with options."""

    def __init__(self, doc: str, *, events: bool, requests: bool) -> None:
        self.__doc__ = doc
        self._events = events
        self._requests = requests

    @overload
    def __call__(self, method: MethodT, /) -> MethodT: ...

    @overload
    def __call__(
        self,
        /,
        *,
        match: Match | None = None,
        retries: int | None = None,
        timeout: Duration | None = None,
        busy: BusyPolicy = "queue",
        batch: int | None = None,
    ) -> Callable[[MethodT], MethodT]: ...

    def __call__(
        self,
        method: Any = None,
        /,
        *,
        match: Match | None = None,
        retries: int | None = None,
        timeout: Duration | None = None,
        busy: BusyPolicy = "queue",
        batch: int | None = None,
    ) -> Any:
        if busy != "queue" and not self._requests:
            raise DefinitionError("busy= applies to requests. Use it with @rpc, not @event.")
        if batch is not None and self._requests:
            raise DefinitionError("batch= applies to one-way messages. Use it with @event.")
        if batch is not None and not (type(batch) is int and batch >= 1):
            raise DefinitionError(f"batch= is a whole number from 1 up, not {batch!r}.")
        mark = Mark(
            self._events, self._requests, match, retries, optional_seconds(timeout), busy, batch=batch or 0
        )
        return mark if method is None else mark(method)


event = _HandlerDecorator("Handle one-way messages of the annotated type.", events=True, requests=False)
rpc = _HandlerDecorator("Answer requests of the annotated type.", events=False, requests=True)
message_handler = _HandlerDecorator("Handle both one-way messages and requests.", events=True, requests=True)


def query(method: MethodT) -> MethodT:
    """Answer requests from the committed state, even while the instance waits or runs.

    The method cannot change the state, send or wait.
    """
    return Mark(requests=True, retries=0, query=True)(method)


def every(period: Duration) -> Callable[[MethodT], MethodT]:
    """Run a method that takes only `ctx` once per period, on the `default` instance.

    Ticks that are missed, or that come while one is unhandled, collapse into one.
    """
    if callable(period) or not seconds(period):
        raise DefinitionError("@every needs a period longer than zero, as in @every(30).")
    return Mark(period=seconds(period))


def cron(expression: str, *, tz: str = "UTC") -> Callable[[MethodT], MethodT]:
    """Run a method that takes only `ctx` at the times of a cron expression, on the `default` instance.

    Ticks that are missed, or that come while one is unhandled, collapse into one.
    """
    return Mark(crons=(schedule_of(expression, tz),))


def on_guild_start(method: MethodT) -> MethodT:
    """Run a method that takes only `ctx` once each time the guild comes up from having no live worker."""
    return Mark(at_start=True)(method)

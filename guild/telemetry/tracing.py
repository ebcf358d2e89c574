"""Spans after OpenTelemetry's messaging conventions: `create` for a message, `process` for each attempt.

Each call of a step's function has a span too. Nothing that a user wrote may reach a span. That rules out
bodies, and also instance keys, topic sources, user ids, baggage and the text of exceptions.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from guild.core.envelope import Head
from guild.core.errors import HandlerTimeout, Refused
from guild.handling.observer import Observer
from guild.handling.run import Run

_W3C = TraceContextTextMapPropagator()


class Tracing(Observer):
    def __init__(self, guild_id: str) -> None:
        self._guild_id = guild_id
        self._tracer = trace.get_tracer("guild")

    def stamp(self, head: Head) -> None:
        """Not a `send` span: the message leaves later, in a batch, and only if its handler commits."""
        attributes = self._describe("create", head)
        span = self._tracer.start_span("create", kind=SpanKind.PRODUCER, attributes=attributes)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        span.end()
        if carrier:
            head["trace"] = carrier

    async def watch(self, run: Run, handler: Awaitable[Any]) -> Any:
        # From an empty context, or a message without one would join the span in which the worker started.
        parent = _W3C.extract(run.head.get("trace", {}), Context())
        creation = trace.get_current_span(parent).get_span_context()
        attributes = self._describe("process", run.head) | _describe_attempt(run)
        with self._tracer.start_as_current_span(
            f"process {attributes['messaging.destination.name']}",
            parent,
            SpanKind.CONSUMER,
            attributes,
            links=[Link(creation)] if creation.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                return await handler
            except BaseException as error:
                _note_ending(span, run, error)
                raise

    @contextmanager
    def around_step(self, fn: Callable[..., Any], attempt: int, limit: str | None) -> Iterator[None]:
        """The span is named after the function, since a step's own name may be made of what a user wrote."""
        while isinstance(fn, partial):
            fn = fn.func
        attributes: dict[str, str | int] = {"guild.id": self._guild_id, "guild.attempt": attempt}
        with self._tracer.start_as_current_span(
            f"step {getattr(fn, '__qualname__', type(fn).__qualname__)}",
            attributes=attributes | ({"guild.limit": limit} if limit else {}),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Refused:
                span.set_attribute("guild.refused", True)
                raise
            except Exception as error:
                _note_error(span, type(error))
                raise

    def _describe(self, operation: str, head: Head) -> dict[str, str | int]:
        return {
            "messaging.system": "guild",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.message.id": head["id"],
            "messaging.message.conversation_id": head["conv"],
            "guild.id": self._guild_id,
            "guild.message.type": head["type"],
        }


def _describe_attempt(run: Run) -> dict[str, str | int]:
    assert run.handler
    attributes: dict[str, str | int] = {
        "messaging.destination.name": run.instance.agent_id,
        "messaging.destination.partition.id": str(run.instance.partition_number),
        "messaging.client.id": run.services.worker_id,
        "messaging.message.body.size": len(run.delivery.body),
        "guild.handler": run.handler.name,
        "guild.attempt": run.delivery.attempt,
    }
    if topic := run.head.get("topic"):
        attributes["guild.topic"] = topic.partition("/")[0]
    return attributes


def _note_ending(span: Span, run: Run, error: BaseException) -> None:
    """A refusal is an answer, and a cancel or a handover is no fault of the handler."""
    interruption = run.life.interruption
    if interruption and interruption not in ("timeout", "mismatch"):
        span.set_attribute("guild.interrupted", interruption)
    elif isinstance(error, Refused):
        span.set_attribute("guild.refused", True)
    else:
        _note_error(span, HandlerTimeout if interruption == "timeout" else type(run.life.mismatch or error))


def _note_error(span: Span, cls: type[BaseException]) -> None:
    span.set_attribute("error.type", cls.__qualname__)
    span.set_status(StatusCode.ERROR)

"""Reads a message from a request's body, and checks it against the schemas in the directory.

A gateway need not have the agents' code. A class's own validators therefore run only in the worker.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal

from jsonschema import FormatChecker, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from guild.client.answers import Validator, explain_best
from guild.core.codec import codec_for
from guild.core.directory import AgentInfo, Directory, HandlerInfo, subscribers
from guild.core.errors import InvalidMessage, did_you_mean
from guild.core.ids import DEFAULT_KEY
from guild.core.messages import RawMessage
from guild.gateway.problems import Rejected

Verb = Literal["send", "ask"]

_CHECKED_ON_THE_LOOP = 4096
"""Bytes. jsonschema is slow, so a larger body is checked in a thread."""


def read_json(body: bytes) -> Any:
    """An empty body is a message with no fields."""
    try:
        return codec_for(Any).load(body or b"{}")
    except InvalidMessage as error:
        raise InvalidMessage(f"The body is not JSON: {str(error).rpartition('JSON: ')[2]}") from None


def agent_named(directory: Directory, agent: str) -> AgentInfo:
    """The directory's own error would name other agents, which are no business of the caller's."""
    if agent not in directory:
        raise Rejected(404, "not_found", f"The guild has no agent {agent[:200]!r}.")
    return directory[agent]


def handlers_for(agent: AgentInfo, verb: Verb) -> list[HandlerInfo]:
    return [each for each in agent.handlers if (each.events if verb == "send" else each.requests)]


def takers(agent: AgentInfo, verb: Verb, name: str) -> list[HandlerInfo]:
    """The agent's handlers that might take this type. Raises a 404 if there are none."""
    handlers = handlers_for(agent, verb)
    if found := _taking(handlers, name):
        return found
    if _taking(agent.handlers, name):
        hint = f" Use /{'ask' if verb == 'send' else 'send'}/{name}."
    else:
        names = dict.fromkeys(each.type for each in handlers)
        hint = did_you_mean(name[:200], names) or f" It has one for: {', '.join(names) or 'nothing'}."
    what = f"{name[:200]!r} as a {'one-way message' if verb == 'send' else 'request'}"
    raise Rejected(404, "no_handler", f"The agent {agent.id!r} has no handler for {what}.{hint}")


def subscribed_handlers(directory: Directory, topic: str) -> list[list[HandlerInfo]]:
    """The one-way handlers of each agent that gets the topic's events."""
    agents = sorted({agent for agent, _ in subscribers(directory, topic, DEFAULT_KEY, None)})
    return [handlers_for(directory[agent], "send") for agent in agents]


async def check_payload(message: RawMessage, handlers: Iterable[HandlerInfo], size: int) -> None:
    """Raise `InvalidMessage` if some of one agent's handlers take the type, and the payload fits none."""
    schemas = [
        schema
        for handler in _taking(handlers, message.type)
        for schema in (handler.json_schema, handler.wire_schema)
        if schema is not None
    ]
    if size > _CHECKED_ON_THE_LOOP:
        await asyncio.to_thread(_check, message, schemas)
    else:
        _check(message, schemas)


def _taking(handlers: Iterable[HandlerInfo], name: str) -> list[HandlerInfo]:
    return [each for each in handlers if each.type in (name, "*")]


def _check(message: RawMessage, schemas: list[dict[str, Any]]) -> None:
    mistakes = []
    for schema in schemas:
        validator = _Validator(schema, registry=Registry(), format_checker=_FORMATS)
        if not (mistake := explain_best(validator.iter_errors(message.payload))):
            return
        mistakes.append(mistake)
    if mistakes:
        raise InvalidMessage(f"The message does not fit {message.type}: {mistakes[0]}.")


# Patterns and formats are judged by pydantic, as in the worker. Its patterns also take linear time.


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> SchemaValidator:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:  # The class has chosen Python's engine, so this one is left to the worker.
        return SchemaValidator(core_schema.any_schema())


def _pattern(_validator: object, pattern: str, value: Any, _schema: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matcher(pattern).isinstance_python(value):
        yield ValidationError(f"{value[:100]!r} does not match {pattern!r}")


def _format(schema: core_schema.CoreSchema) -> Callable[[object], bool]:
    fits = SchemaValidator(schema).isinstance_python
    return lambda value: not isinstance(value, str) or fits(value)


_Validator = validators.extend(Validator, {"pattern": _pattern})  # type: ignore[no-untyped-call]
_FORMATS = FormatChecker(())
_FORMATS.checks("date-time")(_format(core_schema.datetime_schema()))
_FORMATS.checks("date")(_format(core_schema.date_schema()))
_FORMATS.checks("time")(_format(core_schema.time_schema()))
_FORMATS.checks("duration")(_format(core_schema.timedelta_schema()))
_FORMATS.checks("uuid")(_format(core_schema.uuid_schema()))

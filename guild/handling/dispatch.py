"""Which handler takes a message, and what it may answer."""

from typing import Any

from guild.core.blueprint import Blueprint, Handler
from guild.core.codec import codec_for
from guild.core.context import Context
from guild.core.dialogues import EXPIRY, BoundDialogue, DialogueExpired
from guild.core.directory import AgentInfo
from guild.core.envelope import Head
from guild.core.errors import DefinitionError, GuildError, InvalidMessage, ProtocolError, did_you_mean
from guild.core.messages import RawMessage, class_named, decode, encode, is_message_class
from guild.core.outcomes import FAILURE, Deferred, Failure, Forwarded
from guild.core.settings import Settings
from guild.outbound.batch import Batch, Effect


class Unhandled(GuildError):
    """No handler can take the message. It is `harmless` if nobody meant it for this agent in particular."""

    def __init__(self, text: str, reason: str = "no_handler", *, harmless: bool = False) -> None:
        super().__init__(text)
        self.reason = reason
        self.harmless = harmless


def choose(
    blueprint: Blueprint, head: Head, body: bytes, ctx: Context | None
) -> tuple[Handler, tuple[Any, ...]]:
    """The first handler that takes the message, and its arguments before `ctx`, which `match=` needs."""
    name, request = head["type"], "reply" in head
    if "control" in head:
        if handler := blueprint.scheduled.get(name):
            return handler, ()
        raise Unhandled(f"{blueprint.cls.__name__} has no scheduled method {name}.", harmless=True)
    if "move" in head and (handler := blueprint.moves.get((head["move"]["dialogue"], head["move"]["edge"]))):
        return handler, (_read(handler.takes or DialogueExpired, name, body),)
    if handler := blueprint.sure[request].get(name):
        return handler, (_read(handler.takes, name, body),)
    candidates = blueprint.candidates(name)
    if not request and name in blueprint.answers:
        # A protocol's request can be broadcast, and then nobody waits for its answer.
        request = not any(handler.mark.events for handler in candidates)
    for handler in candidates:
        mark = handler.mark
        if mark.requests if request else mark.events:
            takes = (class_named(name) or Any) if handler.takes is Any else handler.takes
            message = _read(takes, name, body)
            if mark.match is None or (ctx and mark.match(message, ctx)):
                return handler, (message,)
    raise Unhandled(_why_unhandled(blueprint, head), harmless=_may_be_ignored(blueprint, head, body))


def _read(cls: Any, name: str, body: bytes) -> Any:
    try:
        return decode(cls, name, body) if cls is RawMessage else codec_for(cls).load(body)
    except InvalidMessage as error:
        raise Unhandled(str(error), "invalid") from None


def _why_unhandled(blueprint: Blueprint, head: Head) -> str:
    agent, name, request = blueprint.cls.__name__, head["type"], "reply" in head
    takers = blueprint.candidates(name)
    if "move" in head:
        return (
            f"{agent} has no handler for the move {head['move']['edge']!r} of {head['move']['dialogue']!r}."
        )
    if not takers:
        return f"{agent} has no handler for {name}.{did_you_mean(name, blueprint.classes)}"
    if any(handler.mark.requests if request else handler.mark.events for handler in takers):
        return f"{agent} has no handler whose match= takes this {name}."
    if request:
        return f"{agent} has no handler that answers {name}. Use send(), or make it an @rpc."
    return (
        f"{agent} has no handler for {name} as a one-way message. Use ask(), or make it a @message_handler."
    )


def _may_be_ignored(blueprint: Blueprint, head: Head, body: bytes) -> bool:
    if move := head.get("move"):
        dialogue = blueprint.protocols.get(move["dialogue"])
        is_last = isinstance(dialogue, BoundDialogue) and move["node"] in dialogue.pattern.ends
        return move["edge"] == EXPIRY or (is_last and move["number"] > 1)
    if head["type"] == FAILURE and "re" in head:
        return bool(_read(Failure, FAILURE, body).kind == "cancelled")
    return "topic" in head


def newer_code_handles(declared: AgentInfo, blueprint: Blueprint, head: Head) -> bool:
    """Whether the directory promises a handler that this worker lacks, as it does in a rolling deploy."""
    if move := head.get("move"):
        name = move["dialogue"]
        return name not in blueprint.protocols and any(each.name == name for each in declared.protocols)
    return any(handler.type == head["type"] for handler in declared.handlers)


def encode_answer(
    blueprint: Blueprint, handler: Handler, request: str, result: object, settings: Settings
) -> tuple[str, bytes]:
    if isinstance(result, Forwarded | Deferred):
        raise DefinitionError(
            f"{handler.name} returned a {type(result).__name__} that this run did not make."
        )
    if result is None and handler.returns and all(map(is_message_class, handler.returns)):
        raise InvalidMessage(f"{handler.name} is annotated with an answer, but returned None. Add a return.")
    name, body = encode(result, settings, answer=True)
    check_answer(blueprint, request, name)
    return name, body


def check_answer(blueprint: Blueprint, request: str, answer: str) -> None:
    allowed = blueprint.answers.get(request)
    if allowed and answer not in allowed and answer != FAILURE:
        raise ProtocolError(
            f"{blueprint.cls.__name__} answered {request} with {answer}, "
            f"but its protocol allows only {', '.join(sorted(allowed))}."
        )


def bookkeeping(head: Head, agent_id: str, key: str) -> Effect:
    """Notes that a tick or a dialogue move has been handled, however its handler ended."""

    def note(batch: Batch) -> None:
        if head.get("control") == "tick":
            batch.drop(batch.keys.schedule, f"tick:{agent_id}.{head['type']}")
        elif move := head.get("move"):
            responder = f"{agent_id}/{key}" if move["to"] == "responder" else head["sender"]
            batch.see_move(move["session"], responder, move["to"], move["number"])

    return note

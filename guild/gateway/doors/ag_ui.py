"""The AG-UI door. A run starts a turn or takes one up, and follows it until it ends or asks a question."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ag_ui import core
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guild.core.errors import GuildError, InvalidMessage, QuestionClosed
from guild.core.ids import derive_id
from guild.core.users import ContentPart, FilePart, ImagePart, Question, SystemAlert, TextPart, text_of
from guild.gateway.caller import Gateway
from guild.gateway.doors.ag_ui_messages import ClientMessages
from guild.gateway.doors.exchange import Exchange
from guild.gateway.doors.turns import Turn, Turns, follow, read_turns
from guild.gateway.problems import Rejected, problem_for
from guild.gateway.schemas import Chat


@asynccontextmanager
async def serve(gateway: Gateway) -> AsyncIterator[ASGIApp]:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = await Exchange.begin(gateway, scope, receive, send)
        exchange.allow_only_post()
        try:
            run = core.RunAgentInput.model_validate_json(exchange.body)
        except ValidationError as error:
            raise InvalidMessage(f"The body is not a RunAgentInput: {problem_for(error).detail}") from None

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            turns = await read_turns(exchange, run.thread_id)
            turn = await (
                _resume(exchange, run.resume, turns) if run.resume else _start(exchange, run, turns)
            )
            encode = EventEncoder().encode
            frames = (encode(event).encode() async for event in _events(exchange, run, turn, turns.cursor))
            await EventSourceResponse(frames, ping=gateway.limits.keepalive, sep="\n")(scope, receive, send)

        await exchange.stream(respond)

    yield app


async def _start(exchange: Exchange, run: core.RunAgentInput, turns: Turns) -> Turn:
    """Only the last user message counts, since the thread has its own history. A repeat sends nothing."""
    message = next((each for each in reversed(run.messages) if isinstance(each, core.UserMessage)), None)
    if message is None:
        if turns.unfinished:
            return turns.unfinished[0]
        raise InvalidMessage("The run has no user message, and its thread no open turn. Add a message.")
    content = message.content if isinstance(message.content, str) else list(map(_read_part, message.content))
    for turn in turns.unfinished:
        if turn.questions and turn.message and text_of(turn.message.content) != text_of(content):
            detail = f"The thread waits for an answer. Resume its interrupts: {', '.join(turn.questions)}."
            raise Rejected(409, "interrupted", detail)
    target = run.forwarded_props.get("target") if isinstance(run.forwarded_props, dict) else None
    chat = Chat(content=content, target=None if target is None else str(target), thread=run.thread_id)
    accepted = await exchange.caller.send(chat, derive_id(f"{message.id}\n{chat.model_dump_json()}"))
    return turns.just_sent(accepted.conversation_id)


async def _resume(exchange: Exchange, entries: list[core.ResumeEntry], turns: Turns) -> Turn:
    """An entry for a question that has closed is passed over, so a run that broke off can be repeated."""
    user = exchange.caller.user
    askers = {
        said.id: turn for turn in turns.by_id.values() for said in turn.said if isinstance(said, Question)
    }
    if not all(entry.interrupt_id in askers for entry in entries):
        raise QuestionClosed("This thread has no such interrupt. Start a run without `resume`.")
    for entry in entries:
        turn = askers[entry.interrupt_id]
        if entry.status == "cancelled" and entry.interrupt_id in turn.questions:
            await user.thread(turn.thread_id).cancel(turn.id)
            turn.questions.clear()
        elif turn.questions.pop(entry.interrupt_id, None):
            await user.answer(entry.interrupt_id, entry.payload)
    return turn


def _read_part(part: core.ContentPart) -> ContentPart:
    if isinstance(part, core.TextPart):
        return TextPart(text=part.text)
    if not isinstance(source := part.source, core.DataSource):
        raise InvalidMessage("No file is fetched from an address. Send its bytes, as a `data` source.")
    url = f"data:{source.mime_type};base64,{source.value}"
    return ImagePart(url=url) if part.type == "image" else FilePart(url=url, media_type=source.mime_type)


async def _events(
    exchange: Exchange, run: core.RunAgentInput, turn: Turn, cursor: str
) -> AsyncIterator[core.BaseEvent]:
    yield core.RunStartedEvent(
        thread_id=run.thread_id, run_id=run.run_id, protocol_version=core.PROTOCOL_VERSION
    )
    messages = ClientMessages(turn, run.messages)
    for event in messages.catch_up():
        yield event
    try:
        async for shown in follow(exchange, turn, cursor):
            for event in messages.add(shown):
                yield event
        last = _last_event(run, turn, messages)
    except GuildError as error:
        problem = problem_for(error)
        last = core.RunErrorEvent(message=problem.detail, code=problem.code)
    for event in (*messages.finish(), last):
        yield event


def _last_event(run: core.RunAgentInput, turn: Turn, messages: ClientMessages) -> core.BaseEvent:
    finished = core.RunFinishedEvent(thread_id=run.thread_id, run_id=run.run_id)
    if turn.state == "cancelled":
        finished.outcome = core.RunFinishedCancelledOutcome()
    elif isinstance(turn.ending, SystemAlert):
        return core.RunErrorEvent(message=turn.ending.content, code=turn.state)
    elif turn.ending:
        finished.outcome, finished.result = (
            core.RunFinishedSuccessOutcome(),
            turn.ending.model_dump(mode="json"),
        )
    elif turn.questions:
        interrupts = list(map(messages.interrupt, turn.questions.values()))
        finished.outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
    else:
        detail = (
            "The gateway is stopping, or your token has expired. The turn goes on: run again to follow it."
        )
        return core.RunErrorEvent(message=detail, code="disconnected")
    return finished

"""The routes under /v1. None takes a user id: each acts for the user of its `Caller`."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response, Security
from fastapi.security import HTTPBearer

from guild.core.directory import proxy_for
from guild.core.users import Question, ThreadInfo
from guild.gateway.caller import ThisCaller
from guild.gateway.problems import Problem
from guild.gateway.schemas import (
    Accepted,
    AgentCard,
    Answer,
    Chat,
    Entry,
    Me,
    Rename,
    Reply,
    ThreadView,
    UserLimits,
)
from guild.gateway.sse import EventStream

_InThread = Annotated[str | None, Query(description="A thread's id. Without one, the main thread")]
_OnlyThread = Annotated[str | None, Query(description="A thread's id. Without one, all threads")]

router = APIRouter(
    prefix="/v1",
    # This only describes the scheme. The caller checks the token.
    dependencies=[Security(HTTPBearer(bearerFormat="JWT", auto_error=False))],
    responses={
        "4XX": {"model": Problem, "description": "The request was turned away"},
        "5XX": {"model": Problem, "description": "Redis is away, or an agent failed or did not answer"},
    },
)


@router.post(
    "/chat",
    status_code=202,
    response_model=None,
    responses={
        200: {"model": Reply, "description": "The answer, with `wait=true`"},
        202: {"model": Accepted, "description": "The answer will come as an event"},
    },
)
async def chat(
    body: Chat,
    caller: ThisCaller,
    response: Response,
    thread: Annotated[str | None, Query(description="For a body that names no thread")] = None,
    wait: Annotated[bool, Query(description="Return the answer in place of a receipt")] = False,
    idempotency_key: Annotated[str | None, Header(description="A repeat starts no second turn")] = None,
) -> Accepted | Reply:
    """Start a turn."""
    if body.thread is None:
        body.thread = thread
    if not wait:
        return await caller.send(body, idempotency_key)
    response.status_code = 200
    return await caller.ask(body, idempotency_key)


@router.get("/events", response_class=EventStream)
async def events(
    caller: ThisCaller,
    thread: _OnlyThread = None,
    after: Annotated[str | None, Query(description="A cursor, or 0 for the oldest event kept")] = None,
    last_event_id: Annotated[str | None, Header(description="A cursor. It wins over `after`")] = None,
) -> EventStream:
    """Follow the user's events, from now or from a cursor. `/v1/ws` gives the same on a WebSocket."""
    return EventStream(caller, last_event_id or after, thread)


@router.get("/history")
async def history(caller: ThisCaller, thread: _InThread = None) -> list[Entry]:
    """The window that agents get, oldest first."""
    return [Entry.of(entry) for entry in await caller.thread(thread).history()]


@router.delete("/history", status_code=204)
async def forget(caller: ThisCaller, thread: _OnlyThread = None) -> None:
    """Cancel the user's turns, and remove all that the guild keeps for them, or for one thread."""
    await (caller.user.forget() if thread is None else caller.user.thread(thread).delete())


@router.get("/transcript")
async def transcript(caller: ThisCaller, thread: _InThread = None) -> ThreadView:
    """What the user has been shown, oldest first, and the cursor from which events continue it."""
    chat = caller.thread(thread)
    # The transcript first: whatever changes in between then comes as an event too.
    entries = await chat.transcript()
    turns, questions = await chat.turns(), await caller.user.questions()
    questions = [each for each in questions if each.thread_id == thread]
    # Rendering a long transcript's Markdown would hold up every other user.
    return await asyncio.to_thread(ThreadView.of, entries, turns, questions)


@router.delete("/transcript", status_code=204)
async def clear(caller: ThisCaller, thread: _InThread = None) -> None:
    """Empty a thread's transcript and history. Its turns go on."""
    await caller.thread(thread).clear()


@router.get("/threads")
async def threads(caller: ThisCaller) -> list[ThreadInfo]:
    """All but the main one, with the one that was last used first."""
    return await caller.user.threads()


@router.patch("/threads/{id:path}", status_code=204)
async def rename_thread(id: str, body: Rename, caller: ThisCaller) -> None:
    """Give a thread a title. A new id starts an empty thread."""
    await caller.user.thread(id).rename(body.title)


@router.delete("/threads/{id:path}", status_code=204)
async def delete_thread(id: str, caller: ThisCaller) -> None:
    """Cancel a thread's turns, and remove all that the guild keeps for it."""
    await caller.user.thread(id).delete()


@router.get("/questions")
async def questions(caller: ThisCaller, thread: _OnlyThread = None) -> list[Question]:
    """The open questions, oldest first."""
    return await caller.questions(thread)


@router.post("/questions/{id}", status_code=204)
async def answer(id: str, body: Answer, caller: ThisCaller) -> None:
    """Answer a question. Only the first answer that fits counts."""
    await caller.user.answer(id, body.value)


@router.post("/cancel", status_code=204)
async def cancel(caller: ThisCaller, thread: _InThread = None) -> None:
    """Cancel the open turn and those queued behind it."""
    await caller.thread(thread).cancel()


@router.get("/agents")
async def agents(caller: ThisCaller) -> list[AgentCard]:
    """The agents that this user may name as a target."""
    proxy = proxy_for(caller.directory, caller.user.id).proxy
    default = proxy.default_target if proxy else None
    return [
        AgentCard(id=agent.id, name=agent.name, description=agent.description, default=agent.id == default)
        for agent in caller.directory
        if agent.user_facing or agent.id == default
    ]


@router.get("/me")
async def me(caller: ThisCaller, thread: _InThread = None) -> Me:
    """Who the caller is, and which of their turns are unanswered."""
    turns = await caller.thread(thread).turns()
    return Me(user_id=caller.user.id, operator=caller.identity.operator, turns=turns)


@router.get("/limits")
async def limits(caller: ThisCaller) -> UserLimits:
    """What a client can check before it sends."""
    gateway = caller.gateway
    most = min(gateway.limits.max_body_bytes, gateway.access.guild.settings.max_message_bytes)
    return UserLimits(max_message_bytes=most)

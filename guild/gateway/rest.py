"""The routes under /v1. None takes a user id: each acts for the user of its `Caller`."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response, Security
from fastapi.security import HTTPBearer

from guild.core.directory import proxy_for
from guild.core.users import Question
from guild.gateway.caller import ThisCaller
from guild.gateway.problems import Problem
from guild.gateway.schemas import Accepted, AgentCard, Answer, Chat, Entry, Me, Reply
from guild.gateway.sse import EventStream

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
    wait: Annotated[bool, Query(description="Return the answer in place of a receipt")] = False,
    idempotency_key: Annotated[str | None, Header(description="A repeat starts no second turn")] = None,
) -> Accepted | Reply:
    """Start a turn."""
    if not wait:
        return await caller.send(body, idempotency_key)
    response.status_code = 200
    return await caller.ask(body, idempotency_key)


@router.get("/events", response_class=EventStream)
async def events(
    caller: ThisCaller,
    after: Annotated[str | None, Query(description="A cursor, or 0 for the oldest event kept")] = None,
    last_event_id: Annotated[str | None, Header(description="A cursor. It wins over `after`")] = None,
) -> EventStream:
    """Follow the user's events, from now or from a cursor. `/v1/ws` gives the same on a WebSocket."""
    return EventStream(caller, last_event_id or after)


@router.get("/history")
async def history(caller: ThisCaller) -> list[Entry]:
    """What was said, oldest first."""
    return [Entry.of(entry) for entry in await caller.user.history()]


@router.delete("/history", status_code=204)
async def forget(caller: ThisCaller) -> None:
    """Cancel the user's turns, and remove all that the guild keeps for them."""
    await caller.user.forget()


@router.get("/questions")
async def questions(caller: ThisCaller) -> list[Question]:
    """The open questions, oldest first."""
    return await caller.user.questions()


@router.post("/questions/{id}", status_code=204)
async def answer(id: str, body: Answer, caller: ThisCaller) -> None:
    """Answer a question. Only the first answer that fits counts."""
    await caller.user.answer(id, body.value)


@router.post("/cancel", status_code=204)
async def cancel(caller: ThisCaller) -> None:
    """Cancel the open turn and those queued behind it."""
    await caller.user.cancel()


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
async def me(caller: ThisCaller) -> Me:
    """Who the caller is, and which of their turns are unanswered."""
    return Me(user_id=caller.user.id, operator=caller.identity.operator, turns=await caller.user.turns())

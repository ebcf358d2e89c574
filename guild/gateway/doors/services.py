"""The routes by which other programs send, ask and publish, as far as their token's scopes allow."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from time import monotonic
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response, Security
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from guild.api.guild import Guild
from guild.api.operations import with_strict_keys
from guild.client.idempotency import key_within
from guild.core import errors
from guild.core.context import ASK_TIMEOUT
from guild.core.directory import Directory
from guild.core.ids import DEFAULT_KEY, AgentId, TopicId
from guild.core.messages import RawMessage, encode
from guild.core.settings import DAY
from guild.gateway.caller import ThisGateway
from guild.gateway.doors import payloads
from guild.gateway.identity import SECRET_VARIABLE, Identity, unauthorized
from guild.gateway.problems import Problem, Rejected

TYPE_HEADER = "Guild-Type"
_HOW_TO_GET_A_TOKEN = "`guild token --service NAME --allow agent:ID` makes a service's token."


class Receipt(BaseModel):
    """Redis has the message. It may not have been handled yet."""

    message_id: str
    conversation_id: str


class AgentFailed(Problem):
    """The handler raised an error."""

    error_type: str


@dataclass(frozen=True, slots=True)
class Service:
    """A service whose request has been admitted, with the directory as it was at that moment."""

    identity: Identity
    guild: Guild
    directory: Directory
    request: Request
    given_key: str | None

    def require(self, scope: str, *, by_name: bool = False) -> None:
        scopes = self.identity.scopes
        if not (scope in scopes if by_name else any(fnmatchcase(scope, each) for each in scopes)):
            raise Rejected(403, "forbidden", f"The token lacks the scope {scope[:200]!r}.")

    async def message_for(self, agent: str, verb: payloads.Verb, name: str) -> RawMessage:
        # A proxy acts in the name of any user, so no pattern opens it.
        is_proxy = agent in self.directory and self.directory[agent].proxy is not None
        self.require(f"agent:{agent}", by_name=is_proxy)
        handlers = payloads.takers(payloads.agent_named(self.directory, agent), verb, name)
        message = RawMessage(name, payloads.read_json(body := await self.request.body()))
        await payloads.check_payload(message, handlers, len(body))
        return message

    async def event_for(self, topic: str, name: str) -> RawMessage:
        self.require(f"topic:{topic}")
        message = RawMessage(name, payloads.read_json(body := await self.request.body()))
        for handlers in payloads.subscribed_handlers(self.directory, topic):
            await payloads.check_payload(message, handlers, len(body))
        return message

    @contextmanager
    def idempotency_key(self, verb: str) -> Iterator[str | None]:
        """The key to use in the guild. Each service has its own, so none is given another's answer."""
        given = self.given_key
        try:
            yield given and key_within(f"service {verb} {self.identity.user_id}", given)
        except errors.SendUncertain as error:
            error.idempotency_key = given or error.idempotency_key
            raise


async def _identity_of(request: Request, gateway: ThisGateway) -> Identity:
    if gateway.sign_in.kind == "development":
        raise unauthorized(f"This route needs a token. Set {SECRET_VARIABLE}: then {_HOW_TO_GET_A_TOKEN}")
    identity = await gateway.sign_in(request)
    if not identity.scopes:
        await gateway.admit(identity)  # This counts against the user's rate, like any request of theirs.
        raise Rejected(403, "forbidden", f"This route is for services. {_HOW_TO_GET_A_TOKEN}")
    return identity


async def _service_of(
    request: Request,
    gateway: ThisGateway,
    identity: Annotated[Identity, Depends(_identity_of)],
    idempotency_key: Annotated[
        str | None, Header(min_length=1, description="A repeat has no effect, and gets the first's result")
    ] = None,
) -> Service:
    request.app.state.service_rates.take(identity.user_id, monotonic())
    directory = await gateway.access.reach()
    return Service(identity, with_strict_keys(gateway.access.guild), directory, request, idempotency_key)


_ThisService = Annotated[Service, Depends(_service_of)]
_Key = Annotated[str, Query(min_length=1, description="The instance's key")]
_ANY_BODY: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {}}}}}

router = APIRouter(
    prefix="/v1",
    tags=["services"],
    # This only describes the scheme. `_identity_of` checks the token.
    dependencies=[Security(HTTPBearer(bearerFormat="JWT", auto_error=False))],
    responses={
        "4XX": {"model": Problem, "description": "The request was turned away"},
        "5XX": {"model": Problem, "description": "Redis is away, or the inbox is full"},
    },
)


@router.post("/agents/{agent}/send/{type}", status_code=202, openapi_extra=_ANY_BODY)
async def send(agent: str, type: str, service: _ThisService, key: _Key = DEFAULT_KEY) -> Receipt:
    """Send the body as a one-way message."""
    message = await service.message_for(agent, "send", type)
    with service.idempotency_key("send") as once:
        receipt = await service.guild.send(AgentId(agent, key), message, idempotency_key=once)
    return Receipt.model_validate(receipt, from_attributes=True)


@router.post(
    "/agents/{agent}/ask/{type}",
    openapi_extra=_ANY_BODY,
    responses={
        200: {
            "description": "The answer",
            "headers": {TYPE_HEADER: {"description": "Its name on the wire", "schema": {"type": "string"}}},
        },
        409: {"model": Problem, "description": "`cancelled`: the conversation was cancelled"},
        410: {"model": Problem, "description": "`superseded`: a newer request took this one's place"},
        422: {"model": Problem, "description": "`refused` by the agent, `invalid` or `key_reused`"},
        423: {"model": Problem, "description": "`busy`: the instance is working on another request"},
        502: {"model": AgentFailed, "description": "`agent_failed`: the handler raised an error"},
        504: {"model": Problem, "description": "`timeout`: work that had started may still finish"},
    },
)
async def ask(
    agent: str,
    type: str,
    service: _ThisService,
    key: _Key = DEFAULT_KEY,
    timeout: Annotated[float, Query(ge=1, le=DAY, description="Seconds to wait")] = ASK_TIMEOUT,
) -> Response:
    """Send the body as a request, and wait for the answer."""
    message, guild = await service.message_for(agent, "ask", type), service.guild
    with service.idempotency_key("ask") as once, _outcomes():
        asking = guild.ask(
            AgentId(agent, key), message, expect=RawMessage, timeout=timeout, idempotency_key=once
        )
        name, body = encode(await _while_connected(service.request, asking), guild.settings)
    return Response(body, headers={TYPE_HEADER: quote(name)}, media_type="application/json")


@router.post("/topics/{topic}/{type}", status_code=202, openapi_extra=_ANY_BODY)
async def publish(
    topic: str,
    type: str,
    service: _ThisService,
    source: Annotated[str, Query(min_length=1, description="What the event is about")] = DEFAULT_KEY,
) -> Receipt:
    """Publish the body as an event."""
    message = await service.event_for(topic, type)
    with service.idempotency_key("publish") as once:
        receipt = await service.guild.publish(TopicId(topic, source), message, idempotency_key=once)
    return Receipt.model_validate(receipt, from_attributes=True)


@contextmanager
def _outcomes() -> Iterator[None]:
    """Tell apart the outcomes that a user's turn does not have. `problem_for` knows the others."""
    try:
        yield
    except errors.Busy as error:
        raise Rejected(423, "busy", str(error)) from None
    except errors.Superseded as error:
        raise Rejected(410, "superseded", str(error)) from None
    except (errors.RemoteError, errors.Deadlock) as error:
        failure = error if isinstance(error, errors.RemoteError) else _as_failure(error)
        if failure.error_type == "Unhandled":  # A validator of the class, or every `match=`, turned it down.
            raise errors.InvalidMessage(str(failure).partition(": ")[2]) from None
        failed = Rejected(502, "agent_failed", str(failure))
        failed.problem = AgentFailed(**dict(failed.problem), error_type=failure.error_type)
        raise failed from None


def _as_failure(error: errors.Deadlock) -> errors.RemoteError:
    return errors.RemoteError(errors.describe(error), type(error).__name__)


async def _while_connected(request: Request, asking: Awaitable[RawMessage]) -> RawMessage:
    """Stop waiting when the caller hangs up, since the server would let this run until the timeout."""
    answer = asyncio.ensure_future(asking)
    hung_up = asyncio.ensure_future(request.receive())  # The body has been read, so nothing else can come.
    either: list[asyncio.Future[Any]] = [answer, hung_up]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise Rejected(400, "hung_up", "The caller hung up.")
        return answer.result()
    finally:
        answer.cancel()
        hung_up.cancel()

"""`RemoteAgent` stands for an agent of another guild, which it reaches through that guild's gateway.

An instance handles one message at a time, and ends only once the other guild has it, which keeps the order.
Each call carries an idempotency key that comes from the message's id, so a repeat does no harm. That is why
the calls need not be steps.
"""

import asyncio
import json
import os
import random
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, unquote, urlsplit
from weakref import WeakKeyDictionary, WeakSet

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from guild.core.agent import Agent, BaseAgentProps
from guild.core.context import Context
from guild.core.durations import Seconds
from guild.core.errors import GuildError, Refused
from guild.core.extras import install_hint
from guild.core.handlers import event, rpc
from guild.core.ids import DEFAULT_KEY, AgentId, check_name
from guild.core.messages import RawMessage, wire_name
from guild.core.outcomes import Deferred, Failure, FailureKind, Forwarded
from guild.core.settings import DAY
from guild.core.users import ChatRequest
from guild.spec.gateway import VariableName

if TYPE_CHECKING:
    import httpx

_OUTCOMES: dict[str, FailureKind] = {
    "refused": "refused",
    "busy": "busy",
    "cancelled": "cancelled",
    "superseded": "superseded",
    "timeout": "timeout",
    "agent_failed": "error",
}
_BAD_MESSAGE = ("no_handler", "invalid", "too_large", "key_reused")
_BAD_SETUP = ("unauthorized", "forbidden", "not_found")
_LONGEST_PAUSE = 2.0


class RemoteAgentProps(BaseAgentProps):
    model_config = ConfigDict(hide_input_in_errors=True)

    url: str
    """The other guild's gateway."""
    agent: str | None = None
    """The agent's id over there. The default is this agent's own."""
    token_env: VariableName
    """The variable that holds a service's token for that gateway."""
    timeout: Seconds = 30.0
    """How long the gateway may stay silent before a call is made again."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("Give the gateway's whole address, as in https://billing.example")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("Give the address alone. The token goes in the variable that token_env names")
        return url.rstrip("/")

    @field_validator("agent")
    @classmethod
    def _check_agent(cls, agent: str | None) -> str | None:
        return agent if agent is None else check_name(agent, "agent id")

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if find_spec("httpx") is None:
            raise ValueError(f"RemoteAgent needs the httpx package. Run: {install_hint('remote')}")
        return self


class NotDelivered(GuildError):
    """The other guild has not taken the message."""


class _Problem(BaseModel):
    """A gateway's error, or what stands for one when no gateway has answered."""

    code: str
    detail: str
    error_type: str = ""
    retry_after: float = 1


class RemoteAgent(Agent):
    """Passes each message to the instance of the same key in another guild, and each outcome back."""

    props: RemoteAgentProps

    @event(retries=sys.maxsize)
    async def send(self, message: RawMessage, ctx: Context) -> None:
        result = await self._post("send", message, ctx)
        while isinstance(result, _Problem) and result.code == "rate_limited":  # This is no failure.
            await asyncio.sleep(result.retry_after * random.uniform(1, 2))
            result = await self._post("send", message, ctx)
        match result:
            case _Problem(code="no_handler") if ctx.topic:
                pass  # A subscriber in this guild would pass over it too.
            case _Problem(code=code, detail=detail) if code in _BAD_MESSAGE:
                raise Refused(self._said(detail))
            case _Problem(detail=detail):
                # All that is behind this message would fail in the same way, so it keeps its place.
                raise NotDelivered(self._said(detail))

    @rpc(timeout=2 * DAY)
    async def ask(self, message: RawMessage, ctx: Context) -> RawMessage | Deferred | Forwarded:
        if message.type == wire_name(ChatRequest) and ctx.user_id and self.id.key == DEFAULT_KEY:
            # An agent that chats has an instance for each user, so users must not share one over there.
            return await ctx.forward(AgentId(self.id.type, ctx.user_id))
        left = (ctx.deadline - datetime.now(UTC)).total_seconds() if ctx.deadline else DAY
        ends, pause = monotonic() + min(left, DAY), ctx.settings.retry_delay
        while True:
            result = await self._post("ask", message, ctx, timeout=max(ends - monotonic(), 1))
            if isinstance(result, RawMessage):
                return result
            if kind := _OUTCOMES.get(result.code):
                return await _fail(
                    ctx, Failure(kind=kind, message=result.detail, error_type=result.error_type)
                )
            if result.code in _BAD_MESSAGE + _BAD_SETUP:
                raise NotDelivered(self._said(result.detail))
            await asyncio.sleep(min(pause * random.uniform(0.5, 1), max(ends - monotonic(), 0)))
            pause = min(2 * pause, _LONGEST_PAUSE)
            if monotonic() >= ends:
                ctx.logger.warning("An ask ran out of time", why=self._said(result.detail))
                return await _fail(ctx, Failure(kind="timeout", message=self._said(result.detail)))

    async def close(self) -> None:
        await _Pool.leave(self)

    async def _post(
        self, verb: str, message: RawMessage, ctx: Context, **query: Any
    ) -> RawMessage | _Problem:
        import httpx

        props = self.props
        token = os.environ.get(props.token_env, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            return _Problem(code="unauthorized", detail=f"Set {props.token_env} to a service's token for it.")
        try:
            response = await _Pool.join(self).post(
                f"{props.url}/v1/agents/{props.agent or self.id.type}/{verb}/{quote(message.type)}",
                params={"key": self.id.key, **query},
                content=json.dumps(message.payload, ensure_ascii=False, separators=(",", ":")),
                headers={
                    "Authorization": f"Bearer {token}",
                    "Content-Type": "application/json",
                    "Idempotency-Key": ctx.idempotency_key(verb),
                },
                timeout=props.timeout,
            )
        except httpx.HTTPError as error:
            return _Problem(code="unreachable", detail=f"It cannot be reached: {error!r}.")
        return _read(response, verb)

    def _said(self, detail: str) -> str:
        return f"The gateway at {self.props.url} has not taken the message. {detail}"


def _read(response: "httpx.Response", verb: str) -> RawMessage | _Problem:
    """A proxy's page is neither a receipt nor an outcome, whatever its status."""
    with suppress(ValueError, KeyError, TypeError):
        data = response.json()
        if (verb, response.status_code) == ("send", 202):
            return RawMessage("Receipt", data["message_id"])
        if (verb, response.status_code) == ("ask", 200):
            return RawMessage(unquote(response.headers["Guild-Type"]), data)
        return _Problem.model_validate(data)
    code = "too_large" if response.status_code == 413 else "unreachable"
    return _Problem(code=code, detail=f"Something else answered, with the status {response.status_code}.")


async def _fail(ctx: Context, failure: Failure) -> Deferred:
    """Raising would turn every outcome but a refusal into a `RemoteError`."""
    await ctx.reply(request := ctx.defer(), failure)
    return request


class _Pool:
    """The connections that one event loop's instances share. The last instance to leave closes them."""

    _by_loop: "WeakKeyDictionary[asyncio.AbstractEventLoop, _Pool]" = WeakKeyDictionary()

    def __init__(self) -> None:
        import httpx

        # The agent's `concurrency` bounds the connections. A bound here would queue sends behind slow asks.
        self.client = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20)
        )
        self.users: WeakSet[RemoteAgent] = WeakSet()

    @classmethod
    def join(cls, agent: RemoteAgent) -> "httpx.AsyncClient":
        loop = asyncio.get_running_loop()
        pool = cls._by_loop.get(loop) or cls._by_loop.setdefault(loop, cls())
        pool.users.add(agent)
        return pool.client

    @classmethod
    async def leave(cls, agent: RemoteAgent) -> None:
        loop = asyncio.get_running_loop()
        if pool := cls._by_loop.get(loop):
            pool.users.discard(agent)
            if not pool.users:
                await cls._by_loop.pop(loop).client.aclose()

"""Identifies and admits callers. Every route and socket reaches the guild through a `Caller`."""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from guild.client.users import User, with_strict_keys
from guild.core.directory import Directory
from guild.core.errors import InvalidValue
from guild.gateway.access import Access
from guild.gateway.identity import Identity, SignIn, unauthorized
from guild.gateway.limits import Limits, Rates, Sockets
from guild.gateway.problems import Rejected
from guild.gateway.schemas import Accepted, Chat, Reply


@dataclass(slots=True)
class Gateway:
    """The state of one gateway app. Nothing in it has to survive the process."""

    access: Access
    sign_in: SignIn
    limits: Limits
    rates: Rates
    sockets: Sockets
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    async def admit(self, identity: Identity) -> "Caller":
        """Admit one request or frame, after checking the user's rate and that Redis answers."""
        self.rates.take(identity.user_id, monotonic())
        directory = await self.access.reach()
        try:
            return Caller(
                self, identity, with_strict_keys(self.access.guild.user(identity.user_id)), directory
            )
        except InvalidValue as error:
            raise unauthorized(str(error)) from None


@dataclass(frozen=True, slots=True)
class Caller:
    """A signed-in user whose request has been admitted, with the directory as it was at that moment."""

    gateway: Gateway
    identity: Identity
    user: User
    directory: Directory

    async def send(self, chat: Chat, idempotency_key: str | None) -> Accepted:
        await self._check_queue()
        receipt = await self.user.send(chat.message(), idempotency_key=idempotency_key)
        return Accepted(message_id=receipt.message_id, conversation_id=receipt.conversation_id)

    async def ask(self, chat: Chat, idempotency_key: str | None) -> Reply:
        await self._check_queue()
        return Reply.of(await self.user.ask(chat.message(), idempotency_key=idempotency_key))

    async def _check_queue(self) -> None:
        """Refuse a turn if the user has too many queued.

        The proxy keeps the count, so the limit holds across gateways, but misses messages that the proxy has
        yet to read.
        """
        most = self.gateway.limits.max_queued_turns
        if len(await self.user.turns()) > most:
            detail = f"Too many of your messages are waiting: the limit is {most}. Wait, or cancel them."
            raise Rejected(429, "too_many_turns", detail, retry_after=1)


async def _gateway_of(connection: HTTPConnection) -> Gateway:
    gateway: Gateway = connection.app.state.gateway
    return gateway


ThisGateway = Annotated[Gateway, Depends(_gateway_of)]


async def _caller_of(connection: HTTPConnection, gateway: ThisGateway) -> Caller:
    return await gateway.admit(await gateway.sign_in(connection))


ThisCaller = Annotated[Caller, Depends(_caller_of)]


async def require_operator(connection: HTTPConnection, gateway: ThisGateway) -> Identity:
    """A dependency for routes that show more than one user's data. It does not need Redis."""
    if gateway.sign_in.kind == "development":
        return Identity("operator", operator=True)
    identity = await gateway.sign_in(connection)
    if not identity.operator:
        raise Rejected(403, "forbidden", "This is for operators. `guild token --operator` makes a token.")
    return identity

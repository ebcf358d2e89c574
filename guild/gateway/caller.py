"""Identifies and admits callers. Every route and socket reaches the guild through a `Caller`."""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends
from starlette.requests import HTTPConnection

from guild.client.users import Thread, User, with_strict_keys
from guild.core.directory import Directory
from guild.core.errors import InvalidValue
from guild.core.threads import check_thread_id
from guild.core.users import Question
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
        if identity.scopes:
            raise Rejected(403, "forbidden", "This route is for users, and the token is a service's.")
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

    def thread(self, thread_id: str | None) -> Thread | User:
        """One of the caller's own threads. The user stands for the main one."""
        return self.user if thread_id is None else self.user.thread(thread_id)

    async def questions(self, thread_id: str | None) -> list[Question]:
        """The open ones of a thread, or with None of all threads."""
        if thread_id is None:
            return await self.user.questions()
        check_thread_id(thread_id)
        return [each for each in await self.user.questions() if each.thread_id == thread_id]

    async def send(self, chat: Chat, idempotency_key: str | None) -> Accepted:
        thread = await self._with_room(chat.thread)
        receipt = await thread.send(chat.message(), idempotency_key=idempotency_key)
        return Accepted(message_id=receipt.message_id, conversation_id=receipt.conversation_id)

    async def ask(self, chat: Chat, idempotency_key: str | None) -> Reply:
        thread = await self._with_room(chat.thread)
        return Reply.of(await thread.ask(chat.message(), idempotency_key=idempotency_key))

    async def _with_room(self, thread_id: str | None) -> Thread | User:
        """The thread, unless it has too many turns queued.

        The proxy keeps the count, so the limit holds across gateways, but misses messages that the proxy has
        yet to read.
        """
        thread, most = self.thread(thread_id), self.gateway.limits.max_queued_turns
        if len(await thread.turns()) > most:
            detail = f"Too many of your messages are waiting: the limit is {most}. Wait, or cancel them."
            raise Rejected(429, "too_many_turns", detail, retry_after=1)
        return thread


async def _gateway_of(connection: HTTPConnection) -> Gateway:
    gateway: Gateway = connection.app.state.gateway
    return gateway


ThisGateway = Annotated[Gateway, Depends(_gateway_of)]


async def _caller_of(connection: HTTPConnection, gateway: ThisGateway) -> Caller:
    identity = await gateway.sign_in(connection)
    # A cookie can change under an open page, which must not then act for whoever has signed in since.
    expected = connection.headers.get("guild-user")
    if expected is not None and unquote(expected) != identity.user_id:
        raise Rejected(409, "other_user", "Somebody else has signed in, so nothing was done.")
    return await gateway.admit(identity)


ThisCaller = Annotated[Caller, Depends(_caller_of)]


async def require_operator(connection: HTTPConnection, gateway: ThisGateway) -> Identity:
    """A dependency for routes that show more than one user's data. It does not need Redis."""
    if gateway.sign_in.kind == "development":
        return Identity("operator", operator=True)
    identity = await gateway.sign_in(connection)
    if not identity.operator:
        raise Rejected(403, "forbidden", "This is for operators. `guild token --operator` makes a token.")
    return identity

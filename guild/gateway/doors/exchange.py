"""One request at a protocol's door. It holds the SDK that answers it to the gateway's limits."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any, Self, TypeVar

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guild.client.log_reader import LogReader
from guild.gateway.caller import Caller, Gateway
from guild.gateway.feed import ClientGone, deliver, until_one_ends
from guild.gateway.problems import Rejected

T = TypeVar("T")

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BYTES_PER_VALUE, _FEWEST_VALUES = 64, 1000


class Exchange:
    """A signed-in user's request, with its whole body."""

    def __init__(self, caller: Caller, request: Request, body: bytes, send: Send) -> None:
        self.caller = caller
        self.request = request
        self.body = body
        self._send = send
        self._unread = True
        self._dropped = asyncio.Event()
        self._closers: list[asyncio.Task[None]] = []
        request.scope["guild.exchange"] = self

    @classmethod
    async def begin(cls, gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> Self:
        request = Request(scope, receive)
        caller = await gateway.admit(await gateway.sign_in(request))
        try:
            body = await request.body()
        except ClientDisconnect:
            raise Rejected(400, "invalid", "The body broke off. Send the request again.") from None
        _check_values(body, gateway.limits.max_body_bytes)
        return cls(caller, request, body, send)

    @staticmethod
    def of(request: Request) -> "Exchange":
        """The exchange behind the request that an SDK hands to its callbacks."""
        exchange: Exchange = request.scope["guild.exchange"]
        return exchange

    def allow_only_post(self) -> None:
        if self.request.method != "POST":
            raise HTTPException(405, headers={"Allow": "POST"})

    def json(self) -> dict[str, Any]:
        """The body, or nothing if it is not a JSON object. What is wrong with it is for the SDK to say."""
        with suppress(ValueError):
            if isinstance(data := from_json(self.body), dict):
                return data
        return {}

    async def answer(self, app: ASGIApp) -> None:
        """Let an app answer. A client that stops reading is dropped."""
        try:
            await until_one_ends(self._run(app), self._dropped.wait())
        finally:
            for closer in self._closers:
                closer.cancel()

    async def stream(self, app: ASGIApp) -> None:
        """Like `answer`, for one that may take long. It counts as one of the user's sockets."""
        with self.caller.gateway.sockets.hold(self.caller.user.id):
            await self.answer(app)

    def while_welcome(self, reader: LogReader[T]) -> LogReader[T]:
        """Have a reader end when the gateway stops, or when the caller's token expires."""

        async def close() -> None:
            expires_at = self.caller.identity.expires_at
            with suppress(TimeoutError):
                async with asyncio.timeout(None if expires_at is None else expires_at - time.time()):
                    await self.caller.gateway.stopping.wait()
            await reader.aclose()

        self._closers.append(asyncio.create_task(close(), name="guild-gateway-exchange"))
        return reader

    async def _run(self, app: ASGIApp) -> None:
        await app(self.request.scope, self._receive, self._write)

    async def _receive(self) -> Message:
        if self._unread:
            self._unread = False
            return {"type": "http.request", "body": self.body, "more_body": False}
        return await self.request.receive()

    async def _write(self, message: Message) -> None:
        try:
            await deliver(self._send(message), self.caller)
        except ClientGone:
            # An SDK would log the error as its own fault. This way it is cancelled, as when a client leaves.
            self._dropped.set()
            await asyncio.Future()


def _check_values(body: bytes, max_body_bytes: int) -> None:
    """The SDKs make an object, or an error, of each value, which takes far more memory than its few bytes."""
    most = max(max_body_bytes // _BYTES_PER_VALUE, _FEWEST_VALUES)
    if body.count(b",") > most and _STRING.sub(b"", body).count(b",") > most:
        raise Rejected(413, "too_large", f"The body has too many JSON values: the limit is {most}.")

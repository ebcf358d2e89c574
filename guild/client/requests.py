"""A client's open request, from its send to its outcome."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from guild.client.connection import Connection
from guild.client.idempotency import MessageIdentity
from guild.client.log_reader import LogReader
from guild.core.directory import instance_key
from guild.core.envelope import Head
from guild.core.errors import AskTimeout, GuildError
from guild.core.ids import AgentId
from guild.core.messages import Expected
from guild.core.outcomes import Chunk, Reset, unwrap
from guild.outbound.batch import AGREED, Effect
from guild.outbound.gathering import notify
from guild.outbound.holdups import holdup
from guild.outbound.screens import CHUNK, RESET
from guild.streams.pipeline import settle

T = TypeVar("T")

_EXPLAIN_WITHIN = 0.1


class Request:
    """A request, which is sent as soon as it is made.

    `outcome` gets the answer's type and body, or an error that arose in this client, such as a timeout.
    """

    __slots__ = (
        "_awaited",
        "_connection",
        "_deadline",
        "_explaining",
        "_identity",
        "_ids",
        "_on_progress",
        "_repeat",
        "outcome",
    )

    def __init__(
        self,
        connection: Connection,
        identity: MessageIdentity,
        head: Head,
        deliver: Effect,
        *,
        to: object,
        timeout: float,
        on_progress: Callable[[str, bytes], None] | None = None,
    ) -> None:
        """`on_progress` receives what comes before the outcome: the agreement and streamed pieces."""
        listener, loop = connection.listener, asyncio.get_running_loop()
        listener.start()
        head["reply"] = identity.reply()
        head["reply"]["client"] = listener.id
        identity.may_expire = "ttl" in head
        self._connection = connection
        self._identity = identity
        self._ids: list[str] = []
        self._on_progress = on_progress
        self._awaited = to, head, timeout
        self._explaining: asyncio.Task[None] | None = None
        self._repeat: asyncio.Task[None] | None = None
        self.outcome: asyncio.Future[tuple[str, bytes]] = loop.create_future()
        connection.writer.submit(deliver, identity).add_done_callback(self._sent)
        self._listen(identity.message_id)
        if identity.key:
            self._listen(identity.key_id)  # Workers of the first release answer to this one.
        self._deadline = loop.call_later(timeout, self._time_out)

    async def result(self, expect: Expected) -> Any:
        try:
            return unwrap(*await self.outcome, expect)
        finally:
            self.close()

    def close(self) -> None:
        """Stop listening. The responder is not told."""
        self._deadline.cancel()
        if self._repeat:
            self._repeat.cancel()
        asks = self._connection.listener.asks
        while self._ids:
            asks[request_id := self._ids.pop()].remove(self)
            if not asks[request_id]:
                del asks[request_id]

    def receive(self, name: str, body: bytes) -> None:
        if name not in (AGREED, CHUNK, RESET):
            settle(self.outcome, (name, body))
        elif self._on_progress:
            self._on_progress(name, body)

    def fail(self, error: Exception) -> None:
        settle(self.outcome, error)

    def _listen(self, request_id: str) -> None:
        if request_id not in self._ids:
            self._ids.append(request_id)
            self._connection.listener.asks.setdefault(request_id, []).append(self)

    def _sent(self, sent: asyncio.Future[bool]) -> None:
        if isinstance(error := sent.exception(), Exception):
            self.fail(error)
        elif not sent.result() and not self.outcome.done():
            self._listen(self._identity.message_id)
            self._repeat = asyncio.create_task(self._await_kept_answer(), name="guild-repeated-ask")

    async def _await_kept_answer(self) -> None:
        kept = [self._connection.keys.kept(self._identity.key_id)]
        try:
            _, name, _, body = await anext(
                LogReader(self._connection, kept, "0", cap=2, read=lambda fields, _: fields)
            )
            self.receive(name.decode(), body)
        except GuildError as error:
            self.fail(error)

    def _time_out(self) -> None:
        self._explaining = asyncio.create_task(self._fail_with_reason(), name="guild-late-ask")

    async def _fail_with_reason(self) -> None:
        (to, head, timeout), connection = self._awaited, self._connection
        hint = "Check that a worker hosts it."
        try:
            if self._repeat:
                hint = "Its idempotency key was used before, perhaps by a send."
            elif isinstance(to, AgentId) and (agent := connection.catalog.directory.agents.get(to.type)):
                address = f"{to.type}/{instance_key(agent, to.key, head.get('user'), head.get('thread'))}"
                with suppress(GuildError, TimeoutError):
                    async with asyncio.timeout(_EXPLAIN_WITHIN):
                        hint = await holdup(connection.broker, address, head["id"]) or hint
        finally:
            self.fail(AskTimeout(f"Waited {timeout:g} s for {to} to answer {head['type']}. {hint}"))


def agreement_listener(on_agree: Callable[[], object] | None) -> Callable[[str, bytes], None] | None:
    if on_agree is None:
        return None
    return lambda name, _: notify(on_agree) if name == AGREED else None


class AnswerStream(Generic[T]):
    """Iterate over it for the pieces of an answer, and call `result` for the answer itself."""

    def __init__(
        self,
        start: Callable[[Callable[[str, bytes], None]], Request],
        expect: Expected,
        on_agree: Callable[[], object] | None,
    ) -> None:
        self._expect = expect
        self._on_agree = on_agree
        self._pieces: deque[Chunk | Reset] = deque()
        self._shown = False
        self._changed = asyncio.Event()
        self._request = start(self._receive)
        self._request.outcome.add_done_callback(self._end)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk | Reset:
        """Ends with the request, and raises its error if it has one."""
        while not self._pieces:
            if self._request.outcome.done():
                await self.result()
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._pieces.popleft()

    async def result(self) -> T:
        answer: T = unwrap(*await asyncio.shield(self._request.outcome), self._expect)
        return answer

    def _receive(self, name: str, body: bytes) -> None:
        if name == AGREED:
            notify(self._on_agree)
        elif name == CHUNK or self._shown:
            self._shown = name == CHUNK
            self._pieces.append(Chunk(body.decode()) if self._shown else Reset())
            self._changed.set()

    def _end(self, _: object) -> None:
        self._request.close()
        self._changed.set()

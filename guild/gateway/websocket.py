"""Sends a user's feed over a WebSocket, and carries out the commands that come back."""

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from guild.core.errors import GuildError, InvalidMessage
from guild.gateway.caller import Caller, ThisCaller
from guild.gateway.feed import ClientGone, Feed, deliver, error_frame, open_feed, until_one_ends
from guild.gateway.problems import Rejected, problem_for
from guild.gateway.schemas import COMMAND, AnswerCommand, CancelCommand, ChatCommand, Frame

_SUBPROTOCOL = "guild"

router = APIRouter()


@router.websocket("/v1/ws")
async def serve_socket(
    socket: WebSocket, caller: ThisCaller, after: str | None = None, thread: str | None = None
) -> None:
    async with open_feed(caller, socket.headers.get("last-event-id") or after, thread) as feed:
        await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
        connection = _Connection(socket, caller, thread)
        await until_one_ends(connection.send_events(feed), connection.run_commands())


class _Connection:
    def __init__(self, socket: WebSocket, caller: Caller, thread: str | None) -> None:
        self._socket = socket
        self._caller = caller
        self._defaults = {"thread": thread}

    async def send_events(self, feed: Feed) -> None:
        problem = await feed.write_frames(self._write)
        await self._send({"type": "websocket.close", "code": 4000 + problem.status, "reason": problem.code})

    async def run_commands(self) -> None:
        """Carry out commands one at a time, so they keep their order and a flood waits at the client."""
        while (received := await self._socket.receive())["type"] == "websocket.receive":
            await self._write(
                await self._answer(received.get("bytes") or (received.get("text") or "").encode())
            )

    async def _answer(self, data: bytes) -> Frame:
        ref = None
        try:
            sent = self._parse(data)
            if isinstance(sent, dict) and isinstance(sent.get("ref"), str | int):
                ref = sent["ref"]
            return {"kind": "ok", "ref": ref, **await self._obey(sent)}
        except (GuildError, ValidationError) as error:
            return {**error_frame(problem_for(error)), "ref": ref}

    def _parse(self, data: bytes) -> object:
        if len(data) > (most := self._caller.gateway.limits.max_body_bytes):
            raise Rejected(413, "too_large", f"The frame is too large: the limit is {most} bytes.")
        try:
            return from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidMessage(f"The frame is not JSON: {error}.") from None

    async def _obey(self, sent: object) -> Frame:
        caller = await self._caller.gateway.admit(self._caller.identity)
        command = COMMAND.validate_python(self._defaults | sent if isinstance(sent, dict) else sent)
        if isinstance(command, ChatCommand):
            return dict(await caller.send(command, command.idempotency_key))
        if isinstance(command, AnswerCommand):
            await caller.user.answer(command.question_id, command.value)
        elif isinstance(command, CancelCommand):
            await caller.thread(command.thread).cancel()
        return {}

    async def _write(self, frame: Frame) -> None:
        await self._send({"type": "websocket.send", "text": to_json(frame).decode()})

    async def _send(self, message: Frame) -> None:
        try:
            await deliver(self._socket.send(message), self._caller)
        except (WebSocketDisconnect, RuntimeError):  # The second is how a socket says that it is closed.
            raise ClientGone from None

"""Sends a user's feed as server-sent events."""

import asyncio
from contextlib import suppress

from pydantic_core import to_json
from starlette.requests import HTTPConnection
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from guild.gateway.caller import Caller
from guild.gateway.feed import ClientGone, deliver, error_frame, open_feed, until_one_ends
from guild.gateway.problems import Problem
from guild.gateway.schemas import Frame


class EventStream(StreamingResponse):
    """A streaming response that drops a client that has stopped reading. Starlette's would wait for ever."""

    media_type = "text/event-stream"

    def __init__(self, caller: Caller, after: str | None, thread: str | None, status_code: int = 200) -> None:
        super().__init__((), status_code, {"X-Accel-Buffering": "no"})
        self._caller = caller
        self._after = after
        self._thread = thread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, dropped = self._caller, False

        async def write(body: bytes) -> None:
            nonlocal dropped
            try:
                await deliver(
                    send({"type": "http.response.body", "body": body, "more_body": bool(body)}), caller
                )
            except ClientGone:
                dropped = True
                raise

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(caller.gateway.limits.keepalive)
                await write(b":\n\n")

        async with open_feed(caller, self._after, self._thread) as feed:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await until_one_ends(
                feed.write_frames(lambda frame: write(_encode(frame))),
                keep_alive(),
                self.listen_for_disconnect(receive),
                caller.gateway.stopping.wait(),
            )
        # The server closes the connection of a response that is left unfinished.
        if not dropped:
            with suppress(ClientGone):
                await write(b"")


def is_event_source(connection: HTTPConnection) -> bool:
    """Whether the request asks for the event stream in the way that a browser's `EventSource` does."""
    accepted = connection.headers.get("accept", "")
    return connection.scope["path"].endswith("/v1/events") and EventStream.media_type in accepted


def reconnect_later(connection: HTTPConnection, problem: Problem) -> Response:
    """A stream of one error, after which an `EventSource` tries again. It never does after a 503 or 429."""
    fields = f"retry: {(problem.retry_after or 1) * 1000}\n"
    # By the standard, each new stream starts with an empty id, which its first event would make the cursor.
    if cursor := connection.headers.get("last-event-id"):
        fields += f"id: {cursor}\n"
    body = fields.encode("latin-1") + _encode(error_frame(problem))
    return Response(body, media_type=EventStream.media_type)


def _encode(frame: Frame) -> bytes:
    """Encode a frame as an event. Events have no name, so that `onmessage` gets them all."""
    data = b"data: %s\n\n" % to_json(frame)
    if "cursor" in frame:
        return b"id: %s\n%s" % (frame["cursor"].encode(), data)
    # An empty id makes an EventSource forget the cursor, which it would otherwise offer for ever.
    return b"id:\n" + data if frame.get("code") == "cursor_expired" else data

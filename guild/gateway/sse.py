"""Sends a user's feed as server-sent events."""

import asyncio
from contextlib import suppress

from pydantic_core import to_json
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from guild.gateway.caller import Caller
from guild.gateway.feed import ClientGone, deliver, open_feed, until_one_ends
from guild.gateway.schemas import Frame


class EventStream(StreamingResponse):
    """A streaming response that drops a client that has stopped reading. Starlette's would wait for ever."""

    media_type = "text/event-stream"

    def __init__(self, caller: Caller, after: str | None, status_code: int = 200) -> None:
        super().__init__((), status_code, {"X-Accel-Buffering": "no"})
        self._caller = caller
        self._after = after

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

        async with open_feed(caller, self._after) as feed:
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


def _encode(frame: Frame) -> bytes:
    """Encode a frame as an event. Events have no name, so that `onmessage` gets them all."""
    data = b"data: %s\n\n" % to_json(frame)
    if "cursor" in frame:
        return b"id: %s\n%s" % (frame["cursor"].encode(), data)
    # An empty id makes an EventSource forget the cursor, which it would otherwise offer for ever.
    return b"id:\n" + data if frame.get("code") == "cursor_expired" else data

"""A socket to Redis that carries one round trip at a time. hiredis writes and reads the protocol.

redis-py's connection is not used here. It reconnects by itself, to a server whose identity nobody has
checked, and its layers add about a third to the time of an ask.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import hiredis

Command = tuple[Any, ...]

_GRACE_PERIOD, _LARGE = 0.02, 4096
_INCOMPLETE: Any = object()


class ReplyError(Exception):
    """An error that Redis gave in place of a reply."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class Dismissed(ConnectionError):
    """The server gave an error and hung up, as it does when it will not serve a client."""

    def __init__(self, reply: ReplyError) -> None:
        super().__init__(str(reply))
        self.reply = reply


class Wire(Protocol):
    def exchange(self, commands: Sequence[Command], timeout: float) -> Awaitable[list[Any]]:
        """Raises `OSError` if the connection ends, or nothing moves on it for `timeout` seconds.

        If the call raises before anything is awaited, nothing was written.
        """

    def close(self) -> None: ...


def pack(commands: Sequence[Command]) -> bytes:
    """Encode commands in Redis's protocol.

    hiredis copies each argument three times. So a large last one, which is the bulk of a batch, passes it by.
    """
    pieces: list[bytes] = []
    for command in commands:
        if type(last := command[-1]) is bytes and len(last) > _LARGE:
            emptied: Command = (*command[:-1], b"")
            start = hiredis.pack_command(emptied).removesuffix(b"0\r\n\r\n")
            pieces += (start, b"%d\r\n" % len(last), last, b"\r\n")
        else:
            pieces.append(hiredis.pack_command(command))
    return b"".join(pieces)


class SocketWire(asyncio.Protocol):
    def __init__(self) -> None:
        self.on_push: Callable[[], None] | None = None
        """Called for each message of a subscription, on a connection that speaks RESP3."""
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(replyError=ReplyError, notEnoughData=_INCOMPLETE)
        self._transport: asyncio.Transport | None = None
        self._replies: list[Any] = []
        self._wanted = self._unsent = 0
        self._result: asyncio.Future[list[Any]] | None = None
        self._timeout = 0.0
        self._deadline = self._timer_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._ended: OSError | None = None

    def exchange(self, commands: Sequence[Command], timeout: float) -> asyncio.Future[list[Any]]:
        if self._ended or self._transport is None or self._transport.is_closing():
            raise self._ended or self._why_closed(None)
        self._transport.write(pack(commands))
        self._replies, self._wanted, self._timeout = [], len(commands), timeout
        self._unsent = self._transport.get_write_buffer_size()
        self._deadline = self._loop.time() + timeout
        # One timer serves many round trips: it is moved only when it would fire too late.
        if self._deadline < self._timer_at:
            self._set_timer(self._deadline)
        self._result = self._loop.create_future()
        return self._result

    def close(self) -> None:
        if self._transport:
            self._transport.abort()
        self.connection_lost(None)

    def revoke(self, reason: OSError) -> None:
        """End the connection from any thread. From now on it writes no command and believes no reply."""
        self._ended = reason
        with suppress(RuntimeError):  # Its loop has closed.
            self._loop.call_soon_threadsafe(self.close)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._ended:
            return self.close()
        self._reader.feed(data)
        self._deadline = self._loop.time() + self._timeout
        try:
            while self.on_push and (reply := self._reader.gets()) is not _INCOMPLETE:
                if isinstance(reply, hiredis.PushNotification) and reply[0] == b"message":
                    self.on_push()
                else:
                    self._replies.append(reply)
            while len(self._replies) < self._wanted and (reply := self._reader.gets()) is not _INCOMPLETE:
                self._replies.append(reply)
        except hiredis.ProtocolError:
            return self._fail(ConnectionError("what answers there does not speak Redis's protocol"))
        if len(self._replies) == self._wanted and self._result:
            result, replies, self._result, self._replies, self._wanted = (
                self._result,
                self._replies,
                None,
                [],
                0,
            )
            if not result.done():
                result.set_result(replies)
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if self._timer:
            self._timer.cancel()
        self._ended = self._ended or self._why_closed(exc)
        self._fail(self._ended)

    def _why_closed(self, error: Exception | None) -> OSError:
        with suppress(hiredis.ProtocolError):
            if isinstance(last := self._replies[-1] if self._replies else self._reader.gets(), ReplyError):
                return Dismissed(last)
        return error if isinstance(error, OSError) else ConnectionError("the connection was closed")

    def _fail(self, error: OSError) -> None:
        result, self._result = self._result, None
        if result and not result.done():
            result.set_exception(error)

    def _set_timer(self, at: float, *, last: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at, self._timer = at, self._loop.call_at(at, self._check_deadline, last)

    def _check_deadline(self, last: bool) -> None:
        self._timer_at, now = math.inf, self._loop.time()
        if self._result is None or self._transport is None:
            return
        if (unsent := self._transport.get_write_buffer_size()) < self._unsent:
            self._unsent, self._deadline = unsent, now + self._timeout
        if now < self._deadline:
            self._set_timer(self._deadline)
        elif not last:
            # If the loop was blocked, the reply may be waiting to be read.
            self._set_timer(now + _GRACE_PERIOD, last=True)
        else:
            self._fail(TimeoutError(f"no reply within {self._timeout:g} s"))

"""Serves a gateway on uvicorn."""

import asyncio
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import ceil

import uvicorn
from fastapi import FastAPI

from guild.core.durations import milliseconds
from guild.core.errors import GuildError, InvalidValue, Unavailable
from guild.core.log import get_logger
from guild.gateway.caller import Gateway
from guild.gateway.guard import is_loopback
from guild.gateway.identity import SECRET_VARIABLE

GRACE = 5
"""Seconds that a stopping gateway lets requests finish."""


class Server(uvicorn.Server):
    """A gateway's HTTP server. It listens as soon as it is made, and leaves signals to its owner."""

    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        self._gateway: Gateway = app.state.gateway
        limits = self._gateway.limits
        if self._gateway.sign_in.kind == "development" and not is_loopback(host):
            raise InvalidValue(
                f"Without {SECRET_VARIABLE} anybody can be any user, so the gateway will not listen on "
                f"{host!r}. Set it (`openssl rand -hex 32` makes one), or listen on 127.0.0.1."
            )
        self._socket = _listen(host, port, limits.slow_client_timeout)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            app,
            log_config=None,
            # Below this level uvicorn logs URLs and WebSocket headers, where a token may be.
            log_level=logging.WARNING,
            access_log=False,
            server_header=False,
            # A frame a little over the limit is told so. Only a far larger one costs the socket.
            ws_max_size=2 * limits.max_body_bytes,
            ws_ping_interval=limits.keepalive,
            ws_ping_timeout=limits.slow_client_timeout,
            # A compressor would hold more memory than all the rest of a socket.
            ws_per_message_deflate=False,
            timeout_keep_alive=ceil(limits.idle_timeout),
            timeout_graceful_shutdown=GRACE,
        )
        super().__init__(config)

    async def serve_until_cancelled(self) -> None:
        """Serve requests until this task is cancelled.

        A guild that cannot be found is an error. An unreachable Redis is not, because it may come back.
        """
        with self._socket:
            try:
                await self._gateway.access.open()
            except Unavailable as error:
                get_logger().warning("The gateway starts without Redis", why=str(error))
            get_logger().info("The gateway is listening", url=self.url, sign_in=self._gateway.sign_in.kind)
            serving = asyncio.create_task(self.serve([self._socket]))
            try:
                await asyncio.shield(serving)
            finally:
                self.should_exit = True
                # uvicorn closes WebSockets itself, but would wait for event streams to end.
                self._gateway.stopping.set()
                await serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def allow_many_sockets() -> None:
    """Raise the limit on open files, since the usual 1,024 is below what one gateway can serve."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(host: str, port: int, slow_client_timeout: float) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise GuildError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another.") from None
    # Connections inherit both. asyncio sets the first only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its unsent bytes, which a dropped client never takes.
        patience = min(milliseconds(2 * slow_client_timeout), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    return listener

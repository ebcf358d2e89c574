"""A worker's `/healthz`, `/readyz` and `/metrics`.

They are served from threads. A handler may block the event loop for up to `blocked_loop_limit`, and a
liveness probe that went unanswered meanwhile would get the worker killed for it.
"""

import asyncio
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from time import monotonic
from typing import NamedTuple

from guild.admin.status import Status
from guild.core.errors import GuildError, InvalidValue
from guild.core.extras import install_hint
from guild.worker.worker import Worker

# Together they stay under the 10 s that Prometheus gives a scrape.
_REDIS_TIMEOUT = 3.0
_LOOP_TIMEOUT = 5.0


class ProbeTarget(NamedTuple):
    """What the probes report on. Two parts are functions, since the probes start before the guild does."""

    guild_id: str
    blocked_loop_limit: float
    worker: Callable[[], Worker | None]
    status: Callable[[], Awaitable[Status]]


class _Answer(NamedTuple):
    code: int
    text: str
    content_type: str = "text/plain; charset=utf-8"


@asynccontextmanager
async def serving_probes(target: ProbeTarget, host: str, port: int) -> AsyncIterator[None]:
    """Enter it before the guild, so that it answers during the start and the drain."""
    probes = _Probes(target)
    try:
        server = _Server(host, port, probes)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise InvalidValue(
            f"Cannot serve probes at {host}:{port}: {error}. Choose another --probe-port or --probe-host."
        ) from None
    watcher = asyncio.create_task(probes.watch_loop(), name="guild-loop-watch")
    threading.Thread(target=server.serve_forever, args=[0.1], name="guild-probes", daemon=True).start()
    try:
        yield
    finally:
        watcher.cancel()
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _Probes:
    def __init__(self, target: ProbeTarget) -> None:
        self._target = target
        self._loop = asyncio.get_running_loop()
        self._limit = target.blocked_loop_limit
        self._loop_ran_at = monotonic()

    async def watch_loop(self) -> None:
        while True:
            self._loop_ran_at = monotonic()
            await asyncio.sleep(min(self._limit / 4, 1.0))

    def answer(self, path: str) -> _Answer:
        """Called in a request's thread."""
        match path:
            case "/healthz":
                # Redis is not asked, because a restart would not bring it back.
                if monotonic() - self._loop_ran_at > self._limit:
                    return _Answer(503, "The event loop is blocked for over settings.blocked_loop_limit.\n")
                return _Answer(200, "ok\n")
            case "/readyz":
                if (worker := self._target.worker()) and worker.healthy:
                    return _Answer(200, "ok\n")
                return _Answer(503, "The worker is starting, draining, or out of touch with Redis.\n")
            case "/metrics" | "/metrics/worker":
                scrape = asyncio.run_coroutine_threadsafe(self._scrape(path == "/metrics"), self._loop)
                try:
                    return scrape.result(_REDIS_TIMEOUT + _LOOP_TIMEOUT)
                except (TimeoutError, CancelledError):
                    scrape.cancel()
                    return _Answer(503, "The event loop is blocked, or has ended.\n")
        return _Answer(404, "There are /healthz, /readyz, /metrics and /metrics/worker.\n")

    async def _scrape(self, whole_guild: bool) -> _Answer:
        try:
            from guild.telemetry import metrics
        except ModuleNotFoundError as error:
            return _Answer(501, f"Metrics need {error.name}. Install it with: {install_hint('otel')}\n")
        target, status = self._target, None
        found = list(metrics.of_worker(target.guild_id, target.worker()))
        if whole_guild:
            with suppress(GuildError, TimeoutError):
                async with asyncio.timeout(_REDIS_TIMEOUT):
                    status = await target.status()
            found += metrics.of_guild(target.guild_id, status)
        return _Answer(200, metrics.render(found).decode(), metrics.CONTENT_TYPE)


class _Server(ThreadingTCPServer):
    """Not `HTTPServer`, which looks its own name up in DNS before it listens."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, probes: _Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probes = probes
        super().__init__((host, port), _Request)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # The client has closed the connection.
            super().handle()

    def do_GET(self) -> None:
        answer = self.server.probes.answer(self.path.partition("?")[0])
        body = answer.text.encode()
        self.send_response(answer.code)
        self.send_header("Content-Type", answer.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A line for each probe would drown the worker's log."""

"""Keeps a worker alive in Redis from a thread, so that a handler that blocks the loop keeps its lease."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from guild.core.settings import Settings
from guild.streams.broker import Beat, Broker
from guild.streams.link import ServerChanged

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_REPORT_BLOCKING_AFTER = 1.0


class Heartbeat:
    def __init__(
        self,
        broker: Broker,
        beat: Callable[[Broker], Awaitable[Beat]],
        on_beat: Callable[[Beat, float], None],
        settings: Settings,
        log: "FilteringBoundLogger",
    ) -> None:
        """`beat` runs in the thread, on a twin of `broker`. `on_beat` runs on the caller's loop."""
        self._broker = broker
        self._beat = beat
        self._on_beat = on_beat
        self._settings = settings
        self._log = log
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._unheard_since: float | None = None

    async def run(self) -> None:
        """Raises what ended the heartbeat. Cancelling it ends the thread."""
        loop = asyncio.new_event_loop()
        beating = loop.create_task(self._keep_beating(), name="guild-heartbeat")
        ended = asyncio.Event()

        def main() -> None:
            try:
                loop.run_until_complete(asyncio.wait([beating]))
                loop.run_until_complete(loop.shutdown_default_executor())
            finally:
                loop.close()
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(ended.set)

        threading.Thread(target=main, name="guild-heartbeat", daemon=True).start()
        try:
            await ended.wait()
        except asyncio.CancelledError:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(beating.cancel)
            await ended.wait()
            if not beating.cancelled():
                beating.exception()
            raise
        beating.result()

    async def _keep_beating(self) -> None:
        settings, reported = self._settings, None
        interval = min(settings.lease / 5, 1.0)
        # A silent link must be noticed, and replaced, well within the lease.
        broker = self._broker.twin(timeout=min(settings.redis_timeout, max(settings.lease / 3, 0.5)))
        try:
            while True:
                await asyncio.sleep(interval)
                since = self._unheard_since
                blocked = 0.0 if since is None else monotonic() - since
                if blocked > _REPORT_BLOCKING_AFTER and since != reported:
                    reported = since
                    self._log.warning(
                        "Something blocks the event loop; move it into ctx.step", stack=self._stack()
                    )
                if blocked > settings.blocked_loop_limit:
                    self._log.error("The event loop is stuck; giving up the leases", stack=self._stack())
                    raise ServerChanged(
                        "The event loop was blocked for longer than settings.blocked_loop_limit."
                    )
                beat = await self._beat(broker)
                if self._unheard_since is None:
                    self._unheard_since = monotonic()
                    self._loop.call_soon_threadsafe(self._hear, beat, self._unheard_since)
        finally:
            await broker.close()

    def _hear(self, beat: Beat, heard_at: float) -> None:
        self._unheard_since = None
        self._on_beat(beat, heard_at)

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._loop_thread), limit=8))

"""A worker's entry on the guild's roster, which its heartbeats keep alive."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from guild.core.directory import WorkerInfo
from guild.core.durations import milliseconds
from guild.core.envelope import FORMAT
from guild.spec.models import GuildSpec
from guild.streams.broker import Beat, Broker
from guild.streams.writer import Writer
from guild.worker.heartbeat import Heartbeat
from guild.worker.tasks import TaskScope

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class RosterEntry:
    def __init__(
        self,
        worker_id: str,
        spec: GuildSpec,
        generation: str,
        broker: Broker,
        writer: Writer,
        tasks: TaskScope,
        log: "FilteringBoundLogger",
        on_beat: Callable[[Beat, float], None],
    ) -> None:
        """`on_beat` gets Redis's reply to each heartbeat, and the `monotonic()` time at which it came."""
        self.worker_id = worker_id
        self.tenure_id = secrets.token_hex(4)
        self.revision = spec.revision
        self.start_id = ""
        """Changes each time the guild comes up from having no live worker."""
        self._settings = spec.settings
        self._generation = generation
        self._broker = broker
        self._writer = writer
        self._tasks = tasks
        self._log = log
        self._on_beat = on_beat
        self._beat_at = 0.0

    @property
    def alive(self) -> bool:
        return monotonic() - self._beat_at < self._settings.lease

    async def announce(self, agents: tuple[str, ...]) -> None:
        """Join the roster, or say that this worker now hosts other agents."""
        first = not self._beat_at
        info = WorkerInfo(
            id=self.worker_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            revision=self.revision,
            agents=agents,
            format=FORMAT,
            tenure=self.tenure_id,
        )
        self._hear(await self._beat(self._broker, (info.model_dump_json(), self.worker_id)), monotonic())
        if first:
            self._tasks.spawn(
                Heartbeat(self._broker, self._beat, self._hear, self._settings, self._log).run()
            )

    async def _beat(self, broker: Broker, join: Sequence[str] = ()) -> Beat:
        return await broker.heartbeat(
            worker=self.worker_id,
            lease_ms=milliseconds(self._settings.lease),
            generation=self._generation,
            writer=self._writer.key,
            writer_ttl_ms=self._writer.ttl_ms,
            join=join,
        )

    def _hear(self, beat: Beat, heard_at: float) -> None:
        self._beat_at, self.start_id = heard_at, beat.start
        self._on_beat(beat, heard_at)

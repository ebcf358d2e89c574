"""Keeps child processes running: restarts those that die, and drains them all at the end."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Protocol, Self

from guild.core.errors import GuildError, describe
from guild.outbound.catalog import Catalog
from guild.streams.broker import Broker

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_STEADY_AFTER = 60.0
_ROSTER_PATIENCE = 2.0
_MISUSED = 2


class GuildAccess(Protocol):
    """What it takes to read a shard's roster, and to remove a dead worker from it."""

    broker: Broker
    catalog: Catalog


@dataclass(frozen=True, slots=True)
class Child:
    name: str
    command: Sequence[str]
    essential: bool = False
    """An error at its very first start ends the others too. After that it is always restarted."""


class Supervisor:
    """Entering starts the children, leaving drains them, and cancelling that exit kills them."""

    def __init__(
        self,
        children: Sequence[Child],
        shards: Sequence[GuildAccess],
        log: "FilteringBoundLogger",
        *,
        env: Mapping[str, str],
        pass_fds: Sequence[int],
        patience: float,
    ) -> None:
        """A child has `patience` seconds to drain. With no `shards`, there is no roster to keep."""
        self._children = children
        self._shards = shards
        self._log = log
        self._env = env
        self._pass_fds = pass_fds
        self._patience = patience
        self._running: dict[str, asyncio.subprocess.Process] = {}
        self._watchers: dict[asyncio.Task[int], Child] = {}
        self._stopping = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._watchers = {asyncio.create_task(self._watch(child)): child for child in self._children}
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        try:
            for process in self._running.values():
                with suppress(ProcessLookupError):
                    process.terminate()
            await asyncio.wait(self._watchers, timeout=self._patience)
        finally:
            for process in self._running.values():
                with suppress(ProcessLookupError):
                    process.kill()
            await asyncio.wait(self._watchers)

    async def wait(self) -> int:
        """The exit code of the child whose loss has left nothing worth running."""
        left = set(self._watchers)
        while True:
            ended, left = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            code = max(watcher.result() for watcher in ended)
            if any(self._watchers[watcher].essential for watcher in ended) or all(
                self._watchers[watcher].essential for watcher in left
            ):
                return code

    async def _watch(self, child: Child) -> int:
        """Returns the child's last exit code, once it is not to be started again."""
        log, pause, first, code = self._log.bind(child=child.name), _FIRST_PAUSE, True, 0
        while not self._stopping.is_set():
            started = monotonic()
            try:
                code, was_on_roster = await self._run_once(child, log)
            except OSError as error:
                code, was_on_roster = 1, False
                log.error("Cannot start a process", error=describe(error))
            if self._stopping.is_set():
                break
            steady = monotonic() - started > _STEADY_AFTER
            if child.essential:
                hopeless = first and not steady and code > 0
            else:
                # A handler can end its worker with any code, but leaves it on the roster.
                hopeless = code == _MISUSED and not was_on_roster
            if hopeless:
                log.error("A process cannot start, and is given up", exit_code=code)
                break
            pause = _FIRST_PAUSE if steady or first else min(pause * 2, _LONGEST_PAUSE)
            first = False
            log.warning("A process died", exit_code=code, restart_in=pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
        return code

    async def _run_once(self, child: Child, log: "FilteringBoundLogger") -> tuple[int, bool]:
        process = self._running[child.name] = await asyncio.create_subprocess_exec(
            *child.command,
            stdin=asyncio.subprocess.DEVNULL,
            env=self._env,
            pass_fds=self._pass_fds,
            start_new_session=True,  # The terminal's Ctrl-C is for the supervisor alone.
        )
        log.info("Started a process", pid=process.pid)
        if self._stopping.is_set():
            with suppress(ProcessLookupError):
                process.kill()
        code = await process.wait()
        del self._running[child.name]
        return code, await self._take_off_roster(process.pid)

    async def _take_off_roster(self, pid: int) -> bool:
        """Frees a dead worker's partitions now, and not when its leases run out."""
        return any(await asyncio.gather(*(self._leave(shard, pid) for shard in self._shards)))

    async def _leave(self, shard: GuildAccess, pid: int) -> bool:
        dead = []
        try:
            async with asyncio.timeout(_ROSTER_PATIENCE):
                workers = (await shard.catalog.with_workers()).workers
                dead = [each for each in workers if (each.host, each.pid) == (socket.gethostname(), pid)]
                for worker in dead:
                    await shard.broker.leave(worker.id)
        except (GuildError, TimeoutError) as error:
            self._log.warning("Cannot reach the roster; any leases will run out", error=describe(error))
        return bool(dead)

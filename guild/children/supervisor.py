"""Keeps an agent's child running, and finds the message that kills it without blaming any other.

A death counts against each run that the child was working on. After two, a message is a suspect. Suspects
run in a second process, one at a time, while the first goes on serving everybody else. So a death there
has one cause, and costs the other messages nothing.

The counts are kept in memory, since the worker outlives its children.
"""

import asyncio
import contextvars
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Self

from guild.children.process import Process
from guild.children.program import Program
from guild.core.errors import DefinitionError
from guild.core.log import get_logger
from guild.core.settings import Settings

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

SHARED_CRASHES = 2
_MOST_COUNTED = 100_000


class Crashes(NamedTuple):
    times: int = 0
    turn: int = 0
    """The furthest turn at which the child died. A message that gets past it did not cause those deaths."""


class Restarter:
    """Keeps one process running, from `start` to `stop`."""

    def __init__(self, program: Program, settings: Settings, log: "FilteringBoundLogger") -> None:
        self.process: Process | None = None
        """The latest one that has started. It may have died since."""
        self._program = program
        self._settings = settings
        self._log = log
        self._started = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self, *, must_succeed: bool = False) -> asyncio.Task[None]:
        self._task = asyncio.create_task(
            self._keep_running(must_succeed), name="guild-child", context=contextvars.Context()
        )
        return self._task

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def running(self) -> Process:
        while self.process is None or self.process.died.done():
            self._started.clear()
            await self._started.wait()
        return self.process

    async def _keep_running(self, must_succeed: bool) -> None:
        pause = self._settings.retry_delay
        while True:
            process = Process(self._program, self._log_line)
            try:
                await process.start()
                self.process, pause, must_succeed = process, self._settings.retry_delay, False
                self._started.set()
                await asyncio.wait([process.died])
                self._log.error("The child process died", why=f"It {await process.stop()}.", restart_in=pause)
            except DefinitionError as error:
                if must_succeed:
                    raise
                pause = min(2 * pause, self._settings.retry_max_delay)
                self._log.error("The child process cannot start", why=str(error), restart_in=pause)
            finally:
                await process.stop()
            await asyncio.sleep(pause)

    def _log_line(self, stream: str, line: str) -> None:
        (self._log.info if stream == "stdout" else self._log.warning)("Child output", **{stream: line})


class Quarantine(Restarter):
    """The process for suspects. It works for one of them at a time, and any number may wait in it."""

    def __init__(self, program: Program, settings: Settings, log: "FilteringBoundLogger") -> None:
        super().__init__(program, settings, log)
        self.suspects = 0
        self._holder: object = None
        self._freed = asyncio.Event()

    async def acquire(self, run: object) -> None:
        while self._holder not in (None, run):
            self._freed.clear()
            await self._freed.wait()
        self._holder = run

    def release(self, run: object) -> None:
        if self._holder is run:
            self._holder = None
            self._freed.set()


class Supervisor:
    """One agent's child processes in one worker. Entering it raises `DefinitionError` if none can start."""

    def __init__(self, program: Program, guild_id: str, settings: Settings) -> None:
        log = get_logger(guild=guild_id, agent=program.agent)
        self.seed = f"{guild_id}\n{program.agent}"
        self.settings = settings
        self.main = Restarter(program, settings, log)
        self.crashes: dict[Hashable, Crashes] = {}
        """By message."""
        self.most_crashes = SHARED_CRASHES + settings.max_crashes
        self._parts = program, settings, log
        self._quarantine: Quarantine | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        task, running = self.main.start(must_succeed=True), asyncio.create_task(self.main.running())
        self._tasks.add(task)
        try:
            await asyncio.wait([task, running], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        except BaseException:
            running.cancel()
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def blame(self, message: Hashable, turn: int) -> None:
        before = self.crashes.pop(message, Crashes())
        self.crashes[message] = Crashes(1 if turn > before.turn else before.times + 1, max(turn, before.turn))
        if len(self.crashes) > _MOST_COUNTED:  # Messages that moved to another worker leave theirs behind.
            del self.crashes[next(iter(self.crashes))]

    def enter_quarantine(self) -> Quarantine:
        if self._quarantine is None:
            self._quarantine = Quarantine(*self._parts)
            self._tasks.add(task := self._quarantine.start())
            task.add_done_callback(self._tasks.discard)
        self._quarantine.suspects += 1
        return self._quarantine

    def leave_quarantine(self, quarantine: Quarantine) -> None:
        quarantine.suspects -= 1
        if not quarantine.suspects:
            quarantine.stop()
            self._quarantine = None

"""Shuts down a long-running command. The first signal drains it, and a second stops it at once."""

import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from guild.cli.exit_codes import FAILED

if TYPE_CHECKING:
    from guild.core.settings import Settings

LIFELINE = "GUILD_SUPERVISOR_FD"
"""Names the reading end of a pipe whose writing end only the supervisor has."""

_LAST_SECONDS = 3.0
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_supervised = threading.Event()


def time_to_drain(settings: "Settings") -> float:
    return settings.grace + settings.redis_timeout


@contextmanager
def lifeline() -> Iterator[int]:
    """Yield the file descriptor by which children notice that their supervisor has died.

    The supervisor passes it to each child, and names it in the variable `LIFELINE`.
    """
    reading, writing = os.pipe()
    try:
        yield reading
    finally:
        os.close(reading)
        os.close(writing)


def follow_supervisor() -> None:
    """If a supervisor started this process, treat the supervisor's death as a SIGTERM."""
    if not (written := os.environ.pop(LIFELINE, None)):
        return
    os.set_inheritable(reading := int(written), False)
    _supervised.set()

    def watch() -> None:
        os.read(reading, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="guild-lifeline", daemon=True).start()


async def serve_until_signalled(work: Callable[[], Coroutine[Any, Any, None]], *, patience: float) -> None:
    """Run `work`, and cancel it at each SIGTERM or Ctrl-C. It has `patience` seconds after the first.

    So the first signal leaves an `async with` block, and the second cuts that block's exit short.
    """
    import asyncio

    loop, task = asyncio.get_running_loop(), asyncio.create_task(work())
    signalled = False

    def stop(_number: int, _frame: object) -> None:
        nonlocal signalled
        # Before anything else, because the next signal can interrupt this very function.
        again, signalled = signalled, True
        # systemd signals a supervisor and its children together, and the supervisor passes its own on.
        if again and _supervised.is_set():
            return
        _exit_after(_LAST_SECONDS if again else patience + _LAST_SECONDS, FAILED)
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)

    # Not the loop's own signal handlers, which cannot run while an agent blocks the loop.
    _give_forks_default_signals()
    for number in _DEFAULT_HANDLERS:
        signal.signal(number, stop)
    await asyncio.wait([task])
    if task.cancelled() or not task.exception():
        _exit_after(_LAST_SECONDS, 0)
    else:
        _exit_after(_LAST_SECONDS, FAILED)
        task.result()


@cache
def _give_forks_default_signals() -> None:
    """Keep a child that an agent forks from taking its own signals for a request to drain the command."""
    forking, inherited = threading.local(), True

    # Until the child has its own handlers, a signal to it would be lost or reach the parent's event loop.
    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULT_HANDLERS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        nonlocal inherited
        # A child's own children keep whatever handlers it has set by then.
        if inherited:
            inherited = False
            signal.set_wakeup_fd(-1)
            for number, handler in _DEFAULT_HANDLERS.items():
                signal.signal(number, handler)
        release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)


def _exit_after(seconds: float, code: int) -> None:
    """End the process after a delay, even if the loop is blocked or an agent has left a thread running."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()

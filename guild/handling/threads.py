"""The pool of threads in which plain steps run.

`ThreadPoolExecutor` will not do: a stuck call stops the process's exit, and its idle threads never end.
"""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

_SPARE_THREADS = 256
"""For handlers that run several steps at once, and for steps that run on after a timeout."""
_IDLE_SECONDS = 60.0


@dataclass(slots=True)
class _Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    context: contextvars.Context
    future: Future[Any]

    def run(self, finished: Callable[[], None]) -> None:
        """Call `finished` before the caller hears the outcome, so that its next step finds a free thread."""
        if not self.future.set_running_or_notify_cancel():
            finished()
            return
        try:
            result = self.context.run(self.fn, *self.args)
        except BaseException as error:
            finished()
            # An asyncio future refuses StopIteration, and its caller would wait for ever.
            stops = isinstance(error, StopIteration)
            self.future.set_exception(RuntimeError(f"The step raised {error!r}.") if stops else error)
        else:
            finished()
            self.future.set_result(result)


class _Pool:
    """Starts a thread when none is idle, up to its allowances and `spare` more. Further calls wait."""

    def __init__(self, spare: int) -> None:
        self.allowances: dict[tuple[str, str], int] = {}
        self._spare = spare
        self.reset()

    def reset(self) -> None:
        """Forget all threads, as a forked child must, since it has none of them."""
        self._lock = threading.Lock()
        self._threads = 0
        self._idle: list[SimpleQueue[_Call]] = []
        self._waiting: deque[_Call] = deque()

    def submit(self, call: _Call) -> None:
        with self._lock:
            if self._idle:
                # The most recent goes first, so that those which only a peak needed can end.
                self._idle.pop().put(call)
            elif self._threads < self._spare + sum(self.allowances.values()):
                inbox: SimpleQueue[_Call] = SimpleQueue()
                inbox.put(call)
                threading.Thread(target=self._serve, args=[inbox], name="guild-step", daemon=True).start()
                self._threads += 1
            else:
                self._waiting.append(call)

    def _serve(self, inbox: SimpleQueue[_Call]) -> None:
        def finished() -> None:
            with self._lock:
                if self._waiting:
                    inbox.put(self._waiting.popleft())
                else:
                    self._idle.append(inbox)

        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS).run(finished)
            except Empty:
                with self._lock:
                    if inbox.empty():
                        self._idle.remove(inbox)
                        self._threads -= 1
                        return


_pool = _Pool(_SPARE_THREADS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def start_in_thread(fn: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
    """Call a function in a daemon thread, with a copy of the caller's context variables."""
    call = _Call(fn, args, contextvars.copy_context(), Future())
    _pool.submit(call)
    return call.future


def allow_threads(guild_id: str, agent_id: str, concurrency: int) -> None:
    """Allow a thread for each handler that an agent may run at once, so that their steps need not queue."""
    _pool.allowances[guild_id, agent_id] = concurrency

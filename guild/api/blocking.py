"""`BlockingGuild`: the client without `await`.

Every call runs `Guild`'s own method on an event loop in a thread, and waits for it. Each process has
its own thread, loop and connections, from its first call on. Those that a forked child inherits are
the parent's: the child never uses, closes or frees them.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from guild.api.guild import Guild
from guild.client.locator import GuildSource, read_source
from guild.client.log_reader import LogReader
from guild.client.requests import AnswerStream
from guild.client.topics import TopicEvent
from guild.client.users import Thread, User
from guild.core.context import ASK_TIMEOUT
from guild.core.durations import Duration, seconds
from guild.core.errors import AskTimeout, BrokerError, DefinitionError, InvalidValue
from guild.core.ids import AgentId, TopicId
from guild.core.messages import Expected
from guild.core.outcomes import Chunk, Reset
from guild.core.settings import Settings
from guild.core.threads import check_thread_id, check_user_id
from guild.core.users import UserEvent
from guild.core.workflows.requests import Request
from guild.spec.models import GuildSpec

T = TypeVar("T")
P = ParamSpec("P")

_CLOSED = "The guild is closed. Call BlockingGuild.connect() again for a new one."


class _ShutdownSafeExecutor(ThreadPoolExecutor):
    """An executor that runs a function in the caller's thread once the pool refuses work.

    Pools do that when the main thread has ended, but other threads and `atexit` may still make calls.
    """

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


class _LoopThread:
    """A thread whose event loop runs one process's `Guild`. Both start at the first call."""

    def __init__(self, make: Callable[[], Guild]) -> None:
        self._make = make
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A signal handler may close the guild.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="guild-client", daemon=True)
        self._opening: asyncio.Task[Guild] | None = None
        self._stopped = False
        self._stop = asyncio.Event()

    def call(self, work: Callable[[Guild], Awaitable[T]]) -> T:
        if os.getpid() != self._pid:
            raise BrokerError("This stream was opened before the process forked. Open it again here.")
        if threading.current_thread() is self._thread:
            raise DefinitionError("on_agree cannot call the guild that calls it. Leave that to a thread.")
        with self._lock:
            if self._stopped:
                raise BrokerError(_CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(_ShutdownSafeExecutor(thread_name_prefix="guild-client"))
                self._thread.start()
                atexit.register(self.close)
            future = asyncio.run_coroutine_threadsafe(self._with_guild(work), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise BrokerError(_CLOSED) from None
        finally:
            future.cancel()  # After Ctrl-C, nobody is waiting for it.

    def stop(self) -> None:
        """Begin to close, without waiting."""
        if os.getpid() == self._pid:
            with self._lock:
                if self._loop and not self._stopped:
                    self._loop.call_soon_threadsafe(self._stop.set)
                self._stopped = True

    def close(self) -> None:
        if os.getpid() != self._pid:
            import ctypes

            # The finalisers of these sockets would take them out of a selector that the parent shares.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self.stop()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    async def _with_guild(self, work: Callable[[Guild], Awaitable[T]]) -> T:
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = asyncio.create_task(self._make().__aenter__(), name="guild-opening")
        return await work(await asyncio.shield(self._opening))

    def _serve(self) -> None:
        assert self._loop
        loop = self._loop
        try:
            loop.run_until_complete(self._until_closed())
        finally:
            loop.close()
            atexit.unregister(self.close)

    async def _until_closed(self) -> None:
        await self._stop.wait()
        try:
            if opening := self._opening:
                opening.cancel()
                await asyncio.wait([opening])
                if not opening.cancelled() and not opening.exception():
                    await opening.result().__aexit__()
        finally:
            calls = asyncio.all_tasks() - {asyncio.current_task()}
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """The same method without `await`, for a class whose `_call` supplies the object to call it on."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._call(lambda target: method(target, *args, **kwargs))
        return result

    return call


class BlockingGuild:
    """A client for code that is not async. Make one with `connect`, and share it between threads.

    It connects at each process's first call, so it can be made at import time and before a fork.
    """

    def __init__(self, guild: GuildSpec | str, url: str | None) -> None:
        self.id = guild if isinstance(guild, str) else guild.id
        self._make = partial(Guild.connect, guild, url)
        self._loop_threads: dict[int, _LoopThread] = {}
        self._closed = False

    @classmethod
    def connect(cls, spec_path_or_id: GuildSource, url: str | None = None) -> Self:
        """Reads the guild file now, but contacts Redis only at the first call, or on entering `with`."""
        return cls(read_source(spec_path_or_id, hosting=False), url)

    def __enter__(self) -> Self:
        self._get(lambda guild: guild)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close this process's connections, as its exit would. Calls that still wait raise `BrokerError`."""
        loop_thread, self._closed = self._loop_thread, True
        loop_thread.close()

    @property
    def name(self) -> str:
        return self._get(lambda guild: guild.name)

    @property
    def settings(self) -> Settings:
        return self._get(lambda guild: guild.settings)

    send = _blocking(Guild.send)
    publish = _blocking(Guild.publish)
    broadcast = _blocking(Guild.broadcast)
    gather = _blocking(Guild.gather)
    set_state = _blocking(Guild.set_state)
    delete = _blocking(Guild.delete)
    wait_idle = _blocking(Guild.wait_idle)
    directory = _blocking(Guild.directory)
    cancel = _blocking(Guild.cancel)
    dead_letters = _blocking(Guild.dead_letters)
    retry_dead = _blocking(Guild.retry_dead)
    discard_dead = _blocking(Guild.discard_dead)
    subscribe = _blocking(Guild.subscribe)
    unsubscribe = _blocking(Guild.unsubscribe)
    remove = _blocking(Guild.remove)

    @overload
    def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: type[T],
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> T: ...

    @overload
    def ask(
        self,
        to: AgentId | str,
        message: Request[T],
        *,
        expect: None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> T: ...

    # Without this, an answer that is assigned to the wrong type would fall through to `Any`.
    @overload
    def ask(  # type: ignore[overload-cannot-match]
        self,
        to: AgentId | str,
        message: Request[object],
        *,
        expect: None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> object: ...

    @overload
    def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: tuple[type, ...] | None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Any: ...

    @wraps(Guild.ask)
    def ask(self, to: AgentId | str, message: object, **options: Any) -> Any:
        return self._call(lambda guild: guild.ask(to, message, **options))

    def ask_stream(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> "BlockingAnswerStream":
        """Ask at once, and follow what the responder streams."""
        stream = self._get(
            lambda guild: guild.ask_stream(
                to,
                message,
                expect=expect,
                timeout=timeout,
                on_agree=on_agree,
                idempotency_key=idempotency_key,
            )
        )
        return BlockingAnswerStream(self, stream)

    def listen(
        self, topic: TopicId | str, *, after: str | None = None, timeout: Duration | None = None
    ) -> "BlockingLogReader[TopicEvent]":
        """As `Guild.listen`. A wait of over `timeout` for the next event raises `AskTimeout`."""
        return BlockingLogReader(self, self._get(lambda guild: guild.listen(topic, after=after)), timeout)

    @overload
    def state(self, agent_id: AgentId | str, *, expect: None = None) -> dict[str, Any] | None: ...

    @overload
    def state(self, agent_id: AgentId | str, *, expect: type[T]) -> T | None: ...

    @wraps(Guild.state)
    def state(self, agent_id: AgentId | str, **options: Any) -> Any:
        return self._call(lambda guild: guild.state(agent_id, **options))

    def instances(self, agent: str, *, prefix: str = "") -> Iterator[AgentId]:
        """As `Guild.instances`."""
        return _Stream(self, self._get(lambda guild: guild.instances(agent, prefix=prefix)))

    def user(self, user_id: str) -> "BlockingUser":
        return BlockingUser(self, user_id)

    @property
    def _loop_thread(self) -> _LoopThread:
        # No lock here: another thread could be holding it when the process forks.
        if (pid := os.getpid()) not in self._loop_threads:
            loop_thread = self._loop_threads.setdefault(pid, _LoopThread(self._make))
            weakref.finalize(self, loop_thread.stop).atexit = False
        return self._loop_threads[pid]

    def _call(self, work: Callable[[Guild], Awaitable[T]]) -> T:
        if self._closed:
            raise BrokerError(_CLOSED)
        return self._loop_thread.call(work)

    def _get(self, read: Callable[[Guild], T]) -> T:
        async def work(guild: Guild) -> T:
            return read(guild)

        return self._call(work)


class BlockingThread:
    """Get one from `user.thread(id)`."""

    def __init__(self, user: "BlockingUser", thread_id: str) -> None:
        self.id = check_thread_id(thread_id)
        self._user = user

    send = _blocking(Thread.send)
    ask = _blocking(Thread.ask)
    history = _blocking(Thread.history)
    transcript = _blocking(Thread.transcript)
    turns = _blocking(Thread.turns)
    cancel = _blocking(Thread.cancel)
    clear = _blocking(Thread.clear)
    rename = _blocking(Thread.rename)
    delete = _blocking(Thread.delete)

    def _call(self, work: Callable[[Thread], Awaitable[T]]) -> T:
        return self._user._call(lambda user: work(user.thread(self.id)))


class BlockingUser:
    """Get one from `guild.user(id)`. Like its guild, it works in any thread and after a fork."""

    def __init__(self, guild: BlockingGuild, user_id: str) -> None:
        self.id = check_user_id(user_id)
        self._guild = guild

    send = _blocking(User.send)
    ask = _blocking(User.ask)
    history = _blocking(User.history)
    transcript = _blocking(User.transcript)
    turns = _blocking(User.turns)
    threads = _blocking(User.threads)
    questions = _blocking(User.questions)
    answer = _blocking(User.answer)
    cancel = _blocking(User.cancel)
    clear = _blocking(User.clear)
    forget = _blocking(User.forget)

    def thread(self, thread_id: str) -> BlockingThread:
        return BlockingThread(self, thread_id)

    def events(
        self, after: str | None = None, *, timeout: Duration | None = None
    ) -> "BlockingLogReader[UserEvent]":
        """As `User.events`. A wait of over `timeout` for the next event raises `AskTimeout`."""
        reader = self._guild._get(lambda guild: guild.user(self.id).events(after))
        return BlockingLogReader(self._guild, reader, timeout)

    def _call(self, work: Callable[[User], Awaitable[T]]) -> T:
        return self._guild._call(lambda guild: work(guild.user(self.id)))


class _Stream(Generic[T]):
    """Wraps an async iterator as a blocking one. Only the process that opened it can use it."""

    def __init__(self, guild: BlockingGuild, source: AsyncIterator[T]) -> None:
        self._guild = guild  # A guild that nothing refers to closes.
        self._loop_thread = guild._loop_thread
        self._source = source

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            item: T = self._call(self._next)
        except StopAsyncIteration:
            raise StopIteration from None
        return item

    async def _next(self, source: Any) -> Any:
        return await anext(source)

    def _call(self, work: Callable[[Any], Awaitable[Any]]) -> Any:
        return self._loop_thread.call(lambda _: work(self._source))


class BlockingAnswerStream(_Stream[Chunk | Reset]):
    """Iterate over it for the pieces of an answer, and call `result` for the answer itself."""

    result = _blocking(AnswerStream[Any].result)


class BlockingLogReader(_Stream[T]):
    """An iterator that ends only when closed, which any thread may do. A timeout loses no event."""

    def __init__(self, guild: BlockingGuild, reader: LogReader[T], timeout: Duration | None) -> None:
        super().__init__(guild, reader)
        self._timeout = None if timeout is None else seconds(timeout)
        if self._timeout == 0:
            raise InvalidValue("timeout=0 leaves no time to read from Redis. Give it a little longer.")

    start = _blocking(LogReader[Any].start)
    close = _blocking(LogReader[Any].aclose)

    async def _next(self, source: Any) -> Any:
        try:
            return await asyncio.wait_for(anext(source), self._timeout)
        except TimeoutError:
            raise AskTimeout(f"No event came within {self._timeout:g} s. Iterate again to go on.") from None

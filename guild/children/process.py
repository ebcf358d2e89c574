"""One child process, and the JSON-RPC connection to it.

The child's standard input is a socket, which carries both directions. So all that it prints is only ever
logged. Its process group is led by a shell that kills the group when a pipe from this process closes, which
works even if this process is killed while the child hangs.
"""

import asyncio
import contextvars
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, Protocol, cast

from pydantic import TypeAdapter, ValidationError

from guild.children.lines import dump, load
from guild.children.program import Program
from guild.children.protocol import VERSION, Declaration, Initialize
from guild.core.codec import explain
from guild.core.errors import DefinitionError, GuildError
from guild.core.settings import KIB, MIB

_GUARD = "/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"
_LONGEST_MESSAGE = 512 * MIB
_LONGEST_LOG_LINE = 16 * KIB
_LINES_QUOTED = 20
_PINGS_PER_TIMEOUT = 4
_EXIT_SECONDS = 1.0

_DECLARATION = TypeAdapter(Declaration)


class RequestFailed(GuildError):
    """The child answered a request with a JSON-RPC error."""


class Listener(Protocol):
    def receive(self, message: dict[str, Any]) -> None:
        """The child has sent a request or a notification about this run."""

    def process_died(self) -> None: ...


class Process(asyncio.Protocol):
    def __init__(self, program: Program, log_line: Callable[[str, str], None] | None = None) -> None:
        """`log_line` gets the name of a stream, and a line that the child has printed there."""
        self.runs: dict[int, Listener] = {}
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[str] = self._loop.create_future()
        """Its result says what the child did wrong. It is empty if the child only hung up."""
        self._program = program
        self._log_line = log_line
        self._printed: deque[str] = deque(maxlen=_LINES_QUOTED)
        self._popen: subprocess.Popen[bytes] | None = None
        self._exits = ExitStack()
        self._outside = contextvars.Context()
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unwritten: list[bytes] = []
        self._ids = count(1)
        self._requests: dict[int, asyncio.Future[Any]] = {}
        self._silent = 0

    # Starting and stopping

    async def start(self) -> Declaration:
        """Raises `DefinitionError` if the child cannot be used. Call `stop` in any case."""
        program = self._program
        try:
            await self._spawn()
        except OSError as error:
            raise DefinitionError(
                f"{program} cannot be run: {error.strerror}: {str(error.filename)!r}. Install the program, "
                "or correct the command, which is a list as in [node, pricing.mjs]."
            ) from None
        hello = Initialize(protocol=VERSION, agent=program.agent, properties=program.properties)
        answer = self.request("initialize", hello)
        self._watch()
        await asyncio.wait([answer, self.died], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            why, printed = await self.stop(), "\n".join(self._printed)
            raise DefinitionError(
                f"{program} {why} before it had declared its handlers. "
                + (f"It printed:\n{printed}" if printed else "Does it call serve()?")
            )
        if refusal := answer.exception():
            raise DefinitionError(f"{program} cannot serve {program.agent!r}: {refusal}")
        return _read_declaration(program, answer.result())

    async def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._launch(theirs.fileno())
            await self._loop.create_unix_connection(lambda: self, sock=ours.dup())

    def _launch(self, stdin: int) -> None:
        """It uses `Popen`, because uvloop's own subprocesses cannot join a process group."""
        exits, pipe, program = self._exits, subprocess.PIPE, self._program
        guard = subprocess.Popen(_GUARD, stdin=pipe, stdout=subprocess.DEVNULL, process_group=0)
        exits.enter_context(guard)
        child = self._popen = subprocess.Popen(
            program.command,
            cwd=program.folder,
            stdin=stdin,
            stdout=pipe,
            stderr=pipe,
            process_group=guard.pid,
        )
        exits.enter_context(child)
        exits.callback(child.kill)  # It may have left the group.
        exits.callback(_kill_group, guard.pid)
        for name, stream in ("stdout", child.stdout), ("stderr", child.stderr):
            assert stream
            exits.callback(_Output(stream.fileno(), name, self._print).close)

    async def stop(self) -> str:
        """End the child and all that it has started, and say how it ended."""
        self._die("")
        why, status = self.died.result(), None
        try:
            if self._popen and not why:
                with suppress(subprocess.TimeoutExpired):
                    status = await asyncio.to_thread(self._popen.wait, _EXIT_SECONDS)
        finally:
            self._exits.close()
        if status is None:
            return why or "closed its standard input"
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"

    def _die(self, why: str) -> None:
        if not self.died.done():
            self.died.set_result(why)
            if self._transport:
                self._transport.abort()
            for run in list(self.runs.values()):
                run.process_died()

    def _watch(self) -> None:
        """It counts its own visits and not the time, so a worker that was held up blames no child."""
        if self._silent >= _PINGS_PER_TIMEOUT:
            self._die(f"did not answer within settings.child_timeout ({self._program.timeout:g} s)")
        if not self.died.done():
            self._silent += 1
            if self._silent == 2:
                self._write({"jsonrpc": "2.0", "id": next(self._ids), "method": "ping", "params": {}})
            pause = self._program.timeout / _PINGS_PER_TIMEOUT
            self._loop.call_later(pause, self._watch, context=self._outside)

    def _print(self, stream: str, line: str) -> None:
        self._printed.append(line[:500])
        if self._log_line:
            self._log_line(stream, line)

    # Writing

    def request(self, method: str, params: object) -> asyncio.Future[Any]:
        """If the child dies, the future stays pending, and its run hears of it."""
        number = next(self._ids)
        future = self._requests[number] = self._loop.create_future()
        self._write({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        return future

    def notify(self, method: str, params: object) -> None:
        self._write({"jsonrpc": "2.0", "method": method, "params": params})

    def respond(self, request: dict[str, Any], error: str = "") -> None:
        outcome = {"error": {"code": 1, "message": error}} if error else {"result": None}
        if "id" in request:
            self._write({"jsonrpc": "2.0", "id": request["id"], **outcome})

    def _write(self, message: object) -> None:
        """All that the handlers say in one turn of the event loop leaves in one write."""
        if not self._unwritten:
            self._loop.call_soon(self._flush, context=self._outside)
        self._unwritten.append(dump(message))

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        if self._transport and not self._transport.is_closing():
            self._transport.write(b"\n".join(lines) + b"\n")

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._die("")

    def data_received(self, data: bytes) -> None:
        self._silent = 0
        *lines, rest = data.split(b"\n")
        if lines and self._unread:
            lines[0] = b"".join((self._unread, lines[0]))
            self._unread.clear()
        self._unread += rest
        if len(self._unread) > _LONGEST_MESSAGE:
            self._die(f"wrote a line of over {_LONGEST_MESSAGE // MIB} MiB")
        try:
            for line in lines:
                self._dispatch(load(line))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            self._die(f"wrote a line that is not a message of the protocol ({error!r})")

    def _dispatch(self, message: dict[str, Any]) -> None:
        if "method" in message:
            if run := self.runs.get(message["params"]["run"]):
                run.receive(message)
            else:
                self.respond(message, "The run is over.")
        elif (future := self._requests.pop(message["id"], None)) and not future.done():
            if "error" in message:
                future.set_exception(RequestFailed(message["error"]["message"]))
            else:
                future.set_result(message["result"])


class _Output:
    """Reads a stream that the child prints to, line by line."""

    def __init__(self, descriptor: int, name: str, on_line: Callable[[str, str], None]) -> None:
        self._descriptor, self._name, self._on_line, self._rest = descriptor, name, on_line, b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(descriptor, False)
        self._loop.add_reader(descriptor, self._read)

    def close(self) -> None:
        """A child's last words say why it died, so what is left in the pipe is read first."""
        self._read()
        self._loop.remove_reader(self._descriptor)
        self._emit([self._rest])

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._descriptor, MIB)):
                self._loop.remove_reader(self._descriptor)
            *lines, rest = (self._rest + data).split(b"\n")
            self._rest = rest[: _LONGEST_LOG_LINE + 1]
            self._emit(lines)

    def _emit(self, lines: list[bytes]) -> None:
        for line in filter(bytes.strip, lines):
            text = line[:_LONGEST_LOG_LINE].decode(errors="replace").rstrip()
            self._on_line(self._name, f"{text} […]" if len(line) > _LONGEST_LOG_LINE else text)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _read_declaration(program: Program, result: Any) -> Declaration:
    if (version := result.get("protocol") if isinstance(result, dict) else None) != VERSION:
        raise DefinitionError(
            f"{program} speaks version {version!r} of the protocol, and this Guild speaks version {VERSION}. "
            "Install the same release of guild-agents for both languages."
        )
    try:
        return _DECLARATION.validate_python(result)
    except ValidationError as error:
        raise DefinitionError(f"{program} declared its handlers wrongly: {explain(error)}.") from None

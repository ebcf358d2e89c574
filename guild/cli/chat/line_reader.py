"""Reads the user's lines, from a prompt on a terminal or from a pipe."""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from guild.cli import output
from guild.cli.options import as_typed


class LineReader(Protocol):
    interactive: bool

    async def read(self, prompt: Callable[[], str]) -> str | None:
        """Return the next line, or None at the end of the input. Cancelling this loses no whole line."""

    def refresh(self) -> None:
        """Draw the prompt again, because its text may have changed."""


def open_line_reader(on_interrupt: Callable[[], None]) -> LineReader:
    return _Prompt(on_interrupt) if sys.stdin.isatty() and sys.stdout.isatty() else _Pipe()


class _Prompt:
    interactive = True

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

        keys = KeyBindings()

        @keys.add("c-c")
        def _(pressed: KeyPressEvent) -> None:
            if pressed.current_buffer.text:
                pressed.current_buffer.reset()
            else:
                on_interrupt()

        self._session: PromptSession[str] = PromptSession(key_bindings=keys)

    async def read(self, prompt: Callable[[], str]) -> str | None:
        from prompt_toolkit.patch_stdout import patch_stdout

        try:
            # What is printed meanwhile goes above the line that is being typed.
            with patch_stdout(raw=True):
                return await self._session.prompt_async(
                    lambda: [("bold", f"{output.safe(prompt())}> ")],
                    handle_sigint=False,
                    set_exception_handler=False,
                )
        except EOFError:
            return None

    def refresh(self) -> None:
        self._session.app.invalidate()


class _Pipe:
    interactive = False

    def __init__(self) -> None:
        self._next: asyncio.Future[bytes] | None = None

    async def read(self, prompt: Callable[[], str]) -> str | None:
        if self._next is None:
            line: Future[bytes] = Future()
            # A pool's thread would keep the process from ending while it waits for input.
            threading.Thread(target=_read_line, args=[line], daemon=True).start()
            self._next = asyncio.wrap_future(line)
        written = await asyncio.shield(self._next)
        self._next = None
        text = as_typed(written.decode(sys.stdin.encoding, "surrogateescape"))
        return text.removeprefix("\ufeff").rstrip("\r\n") if written else None

    def refresh(self) -> None:
        pass


def _read_line(line: Future[bytes]) -> None:
    try:
        # Unbuffered, because the interpreter cannot exit while a thread holds the buffer's lock.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            line.set_result(stdin.readline())
    except OSError:
        line.set_result(b"")

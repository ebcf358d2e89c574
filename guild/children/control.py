"""What the stand-in for a child's handler needs from its run, beyond `Context`."""

from contextlib import AbstractContextManager
from typing import Protocol

from guild.core.envelope import Head


class RunControl(Protocol):
    """`guild.handling.control` implements it."""

    head: Head

    @property
    def stopped_for(self) -> str | None:
        """Why the handler is being stopped from outside, if it is."""

    def now_ms(self) -> int: ...

    def hold_turns(self) -> None:
        """Until `release_turns`, the handler counts as running, and so gets no result."""

    def release_turns(self) -> None: ...

    def off_the_clock(self) -> AbstractContextManager[None]:
        """The time within does not count against the handler's timeout."""

    def start_over(self) -> None:
        """Stop this run as a crash of the worker would. The next one replays it, and uses up no attempt."""

    def invalid(self, why: str) -> Exception:
        """The error for a message that does not fit its handler."""

    def poison(self, why: str) -> Exception:
        """The error for a message that kills its process."""

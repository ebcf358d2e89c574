"""Whether a run may go on: its time limit, and the reasons for which it is stopped."""

import asyncio
import math
from time import monotonic
from typing import Literal

from guild.core.errors import ReplayMismatch
from guild.journal.activity import Activity

Interruption = Literal["timeout", "superseded", "overruled", "abandoned", "mismatch"]
"""Why a handler is stopped from outside.

It is `overruled` when its message is ended for it, as by a cancel. It is `abandoned` when its message
stays in the inbox for another run, as in a handover. It has a `mismatch` when it departs from its journal.
"""


class Lifecycle:
    __slots__ = (
        "_time_left",
        "activity",
        "deadline",
        "failing",
        "interruption",
        "mismatch",
        "over",
        "running_steps",
        "timed_out",
    )

    def __init__(self, activity: Activity | None) -> None:
        """`activity` is None for a run that only looks at its message."""
        self.activity = activity
        self.interruption: Interruption | None = None
        self.mismatch: ReplayMismatch | None = None
        self.deadline = math.inf
        """The `monotonic()` time at which the handler times out."""
        self.failing = False
        """Whether the handler has raised. Its other tasks may still be running."""
        self.over = self.timed_out = False
        self.running_steps = 0
        self._time_left: float | None = None

    def check_alive(self) -> None:
        """A handler that swallows its interruption, or outlives its run, can still commit nothing."""
        if self.over or self.failing or (self.interruption and not self._spared()):
            raise asyncio.CancelledError

    def interrupt(self, why: Interruption) -> None:
        if why == "timeout" and self.interruption == "superseded":
            self.interruption = "overruled"  # Its step has had all the time that it can get.
        elif self.interruption != "abandoned" and not (why == "timeout" and self.interruption):
            self.interruption = why
        if why == "timeout":
            self.deadline, self.timed_out = math.inf, True
        if self.activity and not self._spared():
            self.activity.interrupt()

    def diverge(self, mismatch: ReplayMismatch) -> None:
        """Stop the handler, unless it is being stopped already. A caller within it must raise by itself."""
        if not (self.interruption or self.failing):
            self.interruption, self.mismatch = "mismatch", mismatch
            if self.activity and self.activity.root is not asyncio.current_task():
                self.activity.interrupt()

    def _spared(self) -> bool:
        """A superseded handler goes on until its running steps have ended."""
        return self.interruption == "superseded" and self.running_steps > 0

    def stop_clock(self) -> bool:
        """Time spent waiting does not count against the limit. Returns whether the clock was running."""
        if self._time_left is not None:
            return False
        self._time_left, self.deadline = self.deadline - monotonic(), math.inf
        return True

    def start_clock(self) -> bool:
        """Returns whether the clock had been stopped."""
        if self._time_left is None:
            return False
        self.deadline, self._time_left = monotonic() + self._time_left, None
        return True

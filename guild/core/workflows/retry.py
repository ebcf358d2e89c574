"""`Retry`, the policy by which one step is tried again."""

import random
from dataclasses import KW_ONLY, dataclass

from guild.core.durations import Duration, seconds
from guild.core.errors import DefinitionError, InvalidMessage, LimitExceeded, Refused

# Trying again cannot cure these. The last two mean that the step ran, and its result could not be stored.
_FINAL = (Refused, DefinitionError, InvalidMessage, LimitExceeded)


@dataclass(frozen=True, slots=True)
class Retry:
    """Repeats a step in place, while its handler waits. The count and the pauses survive a restart."""

    attempts: int
    """How many times the step may run in all."""
    _: KW_ONLY
    delay: Duration = 1.0
    """The longest first pause. It doubles each time, and a random part of up to half is left out."""
    max_delay: Duration | None = None
    """The longest pause. The default is a minute, or `delay` if that is longer."""
    on: type[Exception] | tuple[type[Exception], ...] | None = None
    """The errors worth another attempt. The default is all but a refusal or a mistake in the code."""

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise DefinitionError(f"Retry takes a whole number of attempts from 1 up, not {self.attempts!r}.")
        if seconds(self.delay) > self._longest():
            raise DefinitionError("Retry's max_delay is shorter than its delay. Raise it.")
        classes = () if self.on is None else self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
            raise DefinitionError(f"Retry's on= is an exception class or a tuple of them, not {self.on!r}.")

    def _longest(self) -> float:
        return max(seconds(self.delay), 60) if self.max_delay is None else seconds(self.max_delay)


def pause_after(retry: Retry, attempt: int, error: Exception) -> float | None:
    """Seconds until the next attempt, or None if there is to be none."""
    wanted = not isinstance(error, _FINAL) if retry.on is None else isinstance(error, retry.on)
    if not wanted or attempt >= retry.attempts:
        return None
    return min(seconds(retry.delay) * 2.0 ** min(attempt - 1, 60), retry._longest()) * random.uniform(0.5, 1)

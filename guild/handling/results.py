"""How a run can end. A run only returns one of these, and its `Instance` in the worker acts on it."""

from dataclasses import dataclass
from typing import Any

from guild.outbound.batch import Effect

FORGOTTEN = b""
"""In place of a state, this removes the stored one."""


@dataclass(slots=True)
class Finished:
    """The message leaves its inbox, in one commit with these effects and this state."""

    outcome: str
    """Its word in the handled log, such as `ok`, `failed` or `dead`."""
    effects: list[Effect]
    state: bytes | None = None
    """None leaves the stored state as it is."""
    error: str = ""
    overruled: bool = False
    """Whether it was ended from outside. That is committed even if its conversation is cancelled."""


@dataclass(slots=True)
class Retry:
    """The handler failed. The message stays first in line, and runs again after a pause."""

    pause: float
    effects: list[Effect]
    error: str
    setback: bool = False
    """It failed in a replay, before it was back where it had been."""


@dataclass(slots=True)
class Parked:
    """The handler cannot go on from its journal. The message keeps its place, until other code can."""

    error: BaseException
    record: dict[str, Any]
    """For the list of waiting handlers."""


class NeedsNewerCode:
    """The message stays first in line, because only a newer worker has its handler."""


class Abandoned:
    """The run was stopped with nothing decided. Whoever stopped it sees to what follows."""


Result = Finished | Retry | Parked | NeedsNewerCode | Abandoned

"""When to try again, and when a conversation has run away. No I/O."""

from collections import deque

from guild.core.envelope import Head
from guild.core.errors import DefinitionError, LimitExceeded, ProtocolError, Refused, ReplayMismatch
from guild.core.settings import Settings

_CONVERSATIONS_COUNTED = 50_000


def retry_pause(
    error: BaseException, attempt: int, retries: int | None, request: bool, settings: Settings
) -> float | None:
    """Seconds until the next attempt, or None if there is to be none.

    A request's failure goes straight back to its asker, unless the handler asks for `retries=`.
    """
    if isinstance(error, Refused | ReplayMismatch | DefinitionError | ProtocolError):
        return None
    if retries is None:
        retries = 0 if request else settings.attempts - 1
    if attempt > retries:
        return None
    return min(settings.retry_delay * 2.0 ** min(attempt - 1, 60), settings.retry_max_delay)


class Budget:
    """Counts messages per conversation, in this worker alone, which keeps the count out of every commit.

    Only recently active conversations are remembered. One that runs away is always among them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recent: dict[str, int] = {}
        self._older: dict[str, int] = {}
        self._reported: deque[str] = deque(maxlen=16)

    def reported(self, head: Head) -> bool:
        """Whether this runaway was among the last to be asked about. It may have thousands of messages."""
        if head["conv"] in self._reported:
            return True
        self._reported.append(head["conv"])
        return False

    def spend(self, head: Head) -> LimitExceeded | None:
        """Count a message that another one caused, and say which limit it passes, if any."""
        settings, spell = self._settings, head.get("spell") or head["conv"]
        spent = self._recent[spell] = (self._recent.get(spell) or self._older.get(spell, 0)) + 1
        if len(self._recent) > _CONVERSATIONS_COUNTED:
            self._recent, self._older = {}, self._recent
        if head["hops"] > settings.max_hops:
            limit, excess = "max_hops", f"a chain of over {settings.max_hops} hops"
        elif spent > settings.message_budget:
            limit, excess = "message_budget", f"over its budget of {settings.message_budget} messages"
        else:
            return None
        return LimitExceeded(
            limit, f"The conversation has run away, with {excess}. End the loop, or put a delay in it."
        )

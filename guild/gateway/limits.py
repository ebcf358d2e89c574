"""The limits on each user's requests and sockets at one gateway. Nothing here does I/O."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, Field

from guild.core.durations import Seconds
from guild.core.settings import MIB
from guild.gateway.problems import Rejected


class Limits(BaseModel):
    """A gateway's limits and timings. Each gateway counts rates and sockets by itself."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_body_bytes: int = Field(default=2 * MIB, ge=1)
    """Size of a request's body, or of a WebSocket frame."""
    rate: float = Field(default=10.0, gt=0)
    """Requests and frames per user and second."""
    burst: int = Field(default=50, ge=1)
    """Requests and frames that a user who has been quiet may send at once."""
    max_queued_turns: int = Field(default=20, ge=0)
    """Turns that may wait behind the open one, in each of a user's threads."""
    max_sockets: int = Field(default=10, ge=1)
    """WebSockets and event streams per user."""
    tool_timeout: Seconds = 120.0
    """How long an MCP tool may take. The clock stops while it asks its own user."""
    slow_client_timeout: Seconds = 30.0
    """How long a client may leave an event unread before it is dropped."""
    ready_timeout: Seconds = 2.0
    """How long Redis may stay silent before requests get 503."""
    keepalive: Seconds = 15.0
    """The longest silence on a socket, so that proxies keep it open."""
    idle_timeout: Seconds = 75.0
    """How long a connection stays open between requests. A load balancer must be the first to close it."""


class Rates:
    """Limits each user's request rate with a token bucket.

    A bucket is stored as the time at which it will be full again, so full buckets need no memory.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._full_at: dict[str, float] = {}
        self._prune_at = 1024

    def __len__(self) -> int:
        return len(self._full_at)

    def take(self, user_id: str, now: float) -> None:
        rate, burst = self._limits.rate, self._limits.burst
        owed = max(self._full_at.get(user_id, now) - now, 0)
        if (wait := owed - (burst - 1) / rate) > 1e-6:
            detail = f"Too many requests: the limit is {rate:g} a second, or {burst} at once."
            raise Rejected(429, "rate_limited", detail, retry_after=wait)
        self._full_at[user_id] = now + owed + 1 / rate
        if len(self._full_at) > self._prune_at:
            self._full_at = {user: at for user, at in self._full_at.items() if at > now}
            self._prune_at = 2 * len(self._full_at) + 1024


class Sockets:
    """Counts each user's open WebSockets and event streams."""

    def __init__(self, limits: Limits) -> None:
        self._most = limits.max_sockets
        self._open: Counter[str] = Counter()

    def __len__(self) -> int:
        return self._open.total()

    @contextmanager
    def hold(self, user_id: str) -> Iterator[None]:
        if self._open[user_id] >= self._most:
            detail = f"Too many of your tabs or programs are connected: the limit is {self._most}. Close one."
            raise Rejected(429, "too_many_sockets", detail, retry_after=5)
        self._open[user_id] += 1
        try:
            yield
        finally:
            self._open[user_id] -= 1
            if not self._open[user_id]:
                del self._open[user_id]

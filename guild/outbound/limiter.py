"""Makes steps wait their turn at a limit that all workers share.

A worker's steps queue in its own memory, and only the first of them stands in the line in Redis. That one
asks again when it is notified, so nothing polls. A permit belongs to a worker's tenure, and lapses with it.
Limits are kept in the first shard, so it is the tenure there that counts, for the steps of every shard.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from guild.core.errors import BrokerError, DefinitionError, did_you_mean
from guild.core.ids import derive_id
from guild.core.workflows.limits import Limit, LimitName, parse_rate
from guild.outbound.clock import Clock
from guild.streams.broker import Broker
from guild.streams.commands.limits import PAUSED, Bounds, change_permit
from guild.streams.link import ServerChanged

_PAUSE_POLL_SECONDS = 0.05


@dataclass(slots=True)
class _Line:
    first: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    length: int = 0
    stands_still: bool = False

    async def wait(self) -> None:
        self.stands_still = True
        try:
            await self.changed.wait()
        finally:
            self.stands_still = False
        self.changed.clear()


@dataclass(frozen=True, slots=True)
class Holder:
    """The tenure that holds a worker's permits."""

    broker: Broker
    name: str
    """The worker's id and the tenure's, with a space between them."""
    clock: Clock
    fail: Callable[[BaseException], None]


class Limiter:
    def __init__(self, limits: Mapping[str, Limit]) -> None:
        self._holder: Holder | None = None
        self._bounds = {
            name: Bounds(limit.concurrency or 0, *(parse_rate(limit.rate) if limit.rate else (0, 0)))
            for name, limit in limits.items()
        }
        self._numbers = count()
        self._lines: dict[str, _Line] = {}

    def hold_as(self, holder: Holder | None) -> None:
        """Steps wait for as long as there is no holder."""
        self._holder = holder
        self.look_again()

    @property
    def at_rest(self) -> bool:
        """Whether every step that waits here has been told by Redis that it must."""
        return all(line.stands_still and not line.changed.is_set() for line in self._lines.values())

    def resolve(self, limit: LimitName) -> str:
        """The name that this limit and key have in Redis."""
        name, key = limit if isinstance(limit, tuple) and len(limit) == 2 else (limit, None)
        if not isinstance(name, str) or name not in self._bounds:
            hint = did_you_mean(str(name), self._bounds) or " Add it under `limits` in the guild file."
            raise DefinitionError(f"The guild has no limit {name!r}.{hint}")
        return f"{name}:{'' if key is None else derive_id(str(key))}"

    async def acquire(self, limit: str, on_wait: Callable[[], None]) -> Callable[[], None]:
        """Wait for a permit, and return the function that releases it. `on_wait` may be called many times."""
        since_ms = self._holder.clock.now_ms() if self._holder else 0
        line = self._lines.setdefault(limit, _Line())
        line.length += 1
        try:
            if line.length > 1:
                on_wait()
            async with line.first:
                while True:
                    line.changed.clear()
                    if self._holder is None:
                        on_wait()
                        await line.wait()
                    elif release := await self._take(self._holder, limit, line, since_ms, on_wait):
                        return release
        finally:
            line.length -= 1
            if not line.length:
                del self._lines[limit]

    async def _take(
        self, holder: Holder, limit: str, line: _Line, since_ms: int, on_wait: Callable[[], None]
    ) -> Callable[[], None] | None:
        """None if the holder's tenure ends first."""
        change = partial(
            change_permit,
            holder.broker,
            limit=limit,
            bounds=self._bounds[limit.partition(":")[0]],
            permit=f"{holder.name} {next(self._numbers):012d}",
            since_ms=since_ms,
        )

        def release() -> None:
            with suppress(BrokerError):  # The tenure is over, and the permit with it.
                change("release").add_done_callback(repeat_if_paused)
            self.look_again(limit)

        def repeat_if_paused(reply: asyncio.Future[int]) -> None:
            if not (reply.cancelled() or reply.exception()) and reply.result() == PAUSED:
                reply.get_loop().call_later(_PAUSE_POLL_SECONDS, release)

        try:
            while (taken := await change("take")) != 1:
                on_wait()
                await (asyncio.sleep(_PAUSE_POLL_SECONDS) if taken == PAUSED else line.wait())
                if holder is not self._holder:
                    return None
        except BaseException as error:
            release()
            if isinstance(error, ServerChanged):
                holder.fail(error)
            if isinstance(error, BrokerError) and holder is not self._holder:
                return None
            raise
        return release

    def look_again(self, limit: str | None = None) -> None:
        """There may be room at this limit now, or at any."""
        for line in self._lines.values() if limit is None else filter(None, [self._lines.get(limit)]):
            line.changed.set()

"""Makes steps wait their turn at a limit that all workers share.

A worker's steps queue in its own memory, and only the first of them stands in the line in Redis. That one
asks again when it is notified, so nothing polls. A permit belongs to a worker's tenure, and lapses with it.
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

_PAUSE_POLL_SECONDS = 0.05


@dataclass(slots=True)
class _Line:
    first: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    length: int = 0
    stands_still: bool = False


class Limiter:
    def __init__(self, broker: Broker, limits: Mapping[str, Limit], owner: str, clock: Clock) -> None:
        """`owner` is the worker's id and its tenure's, with a space between them."""
        self._broker = broker
        self._bounds = {
            name: Bounds(limit.concurrency or 0, *(parse_rate(limit.rate) if limit.rate else (0, 0)))
            for name, limit in limits.items()
        }
        self._owner = owner
        self._clock = clock
        self._numbers = count()
        self._lines: dict[str, _Line] = {}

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
        permit, bounds = f"{self._owner} {next(self._numbers):012d}", self._bounds[limit.partition(":")[0]]
        change = partial(
            change_permit,
            self._broker,
            limit=limit,
            bounds=bounds,
            permit=permit,
            since_ms=self._clock.now_ms(),
        )

        def release() -> None:
            with suppress(BrokerError):  # The tenure is over, and the permit with it.
                change("release").add_done_callback(repeat_if_paused)
            self.look_again(limit)

        def repeat_if_paused(reply: asyncio.Future[int]) -> None:
            if not (reply.cancelled() or reply.exception()) and reply.result() == PAUSED:
                reply.get_loop().call_later(_PAUSE_POLL_SECONDS, release)

        line = self._lines.setdefault(limit, _Line())
        line.length += 1
        try:
            if line.length > 1:
                on_wait()
            async with line.first:
                try:
                    await self._take(line, partial(change, "take"), on_wait)
                except BaseException:
                    release()
                    raise
        finally:
            line.length -= 1
            if not line.length:
                del self._lines[limit]
        return release

    async def _take(
        self, line: _Line, take: Callable[[], asyncio.Future[int]], on_wait: Callable[[], None]
    ) -> None:
        line.changed.clear()
        while (taken := await take()) != 1:
            on_wait()
            if taken == PAUSED:
                await asyncio.sleep(_PAUSE_POLL_SECONDS)
                continue
            line.stands_still = True
            try:
                await line.changed.wait()
            finally:
                line.stands_still = False
            line.changed.clear()

    def look_again(self, limit: str | None = None) -> None:
        """There may be room at this limit now, or at any."""
        for line in self._lines.values() if limit is None else filter(None, [self._lines.get(limit)]):
            line.changed.set()

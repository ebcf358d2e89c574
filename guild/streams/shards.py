"""A broker for each shard of a guild."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from guild.core.errors import Unavailable
from guild.core.shards import shard_of
from guild.streams.broker import Broker
from guild.streams.keys import Keys

T = TypeVar("T")


class Shards(list[Broker]):
    """By shard number. A broker opens no connection until it is used."""

    @classmethod
    def around(cls, first: Broker, count: int) -> Self:
        """Make `first` the broker of shard 0, whose keys do not depend on the count, and add the others."""
        keys = [Keys(first.keys.guild_id, shard, count) for shard in range(count)]
        first.keys = keys[0]
        return cls([first, *map(first.for_shard, keys[1:])])

    def at(self, key: str) -> Broker:
        return self[shard_of(key, len(self))]

    def twin(self, **options: Any) -> "Shards":
        return Shards(broker.twin(**options) for broker in self)

    def using(self, own: Broker) -> "Shards":
        """The same brokers, with this one for its shard."""
        return Shards(own if broker.keys.shard == own.keys.shard else broker for broker in self)

    async def close(self) -> None:
        for broker in self:
            await broker.close()


async def if_reachable(broker: Broker, read: Callable[[Broker], Awaitable[T]], within: float) -> T | None:
    """For what is not worth being held up by a shard that is down."""
    if not broker.seems_down:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(within):
                return await read(broker)
    return None

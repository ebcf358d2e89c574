"""A part of a long list, and the cursor that leads to the next part."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from guild.client.connection import Connection
from guild.core.errors import InvalidValue
from guild.streams.broker import Broker

T = TypeVar("T")

MOST_STEPS = 200
"""The most round trips that one page takes. A filter that few items match may so give a short page."""


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """Opaque. It is None on the last page, which is the only sign that the list has ended."""


async def shard_by_shard(
    connection: Connection,
    cursor: str | None,
    most: int,
    read: Callable[[Broker, str | None, int], Awaitable[Page[T]]],
) -> Page[T]:
    """A page of a list that each shard has a part of. After the first, a cursor starts with the shard."""
    prefix, _, within = (cursor or "").rpartition(".")
    (shard,), items = numbers_in(prefix or "0", 1), list[T]()
    while shard < len(connection.shards) and len(items) < most:
        page = await read(connection.shards[shard].broker, within or None, most - len(items))
        items += page.items
        if page.next:
            return Page(items, f"{shard}.{page.next}" if shard else page.next)
        shard, within = shard + 1, ""
    return Page(items, f"{shard}." if shard < len(connection.shards) else None)


def numbers_in(cursor: str, count: int) -> list[int]:
    """Every cursor is some numbers with dashes between them."""
    if re.fullmatch("-".join(["[0-9]{1,19}"] * count), cursor):
        return [int(part) for part in cursor.split("-")]
    raise InvalidValue(f"{cursor[:80]!r} is not a cursor of this list. Start again from its first page.")

"""The handled log, which has a row for each attempt at a message, and the counts of their outcomes.

An entry holds the rows of one commit, and its id is the number of its last row.
"""

from guild.streams.broker import Broker, Entry, as_dict

LOG_COLUMNS = (
    "agent",
    "outcome",
    "key",
    "type",
    "id",
    "parent",
    "conversation",
    "at",
    "ms",
    "attempt",
    "error",
    "sender",
)
"""The columns of a row. They are part of the storage format."""


async def last_number(broker: Broker) -> int:
    """The number of the newest row, or 0 if nothing was ever handled."""
    return int(await broker.call("HGET", broker.keys.meta, "logged") or 0)


async def oldest_first(broker: Broker, first: int, last: int) -> list[Entry]:
    """The entries whose last row has a number from `first` to `last`."""
    return list(await broker.call("XRANGE", broker.keys.handled, first, last))


async def newest_first(broker: Broker, first: int, last: int) -> list[Entry]:
    """The same entries as `oldest_first` gives, in reverse."""
    return list(await broker.call("XREVRANGE", broker.keys.handled, last, first))


async def first_from(broker: Broker, number: int) -> list[Entry]:
    """The first entry that ends at this row or later, as a list that is empty if there is none."""
    return list(await broker.call("XRANGE", broker.keys.handled, number, "+", "COUNT", 1))


async def outcome_counts(broker: Broker) -> dict[bytes, bytes]:
    """How often each outcome has occurred, by `agent:outcome`."""
    return as_dict(await broker.call("HGETALL", broker.keys.counts))

"""Which shard an instance belongs to. Part of the storage format.

A key's *place* is a number that follows from the key alone, and a thread's from its user. The shards divide
the places evenly. So a user's proxy, their own instances and their logs are always in one shard.
"""

from collections.abc import Sequence
from functools import lru_cache

from guild.core.ids import derive_id
from guild.core.threads import split_key

MOST_SHARDS = 256
_PLACE_DIGITS = 8


@lru_cache(maxsize=4096)
def key_digest(key: str) -> str:
    """Stands for a user's or an instance's key in the names of Redis keys. It begins with the place."""
    digest, (user, thread) = derive_id(key), split_key(key)
    return derive_id(user)[:_PLACE_DIGITS] + digest[_PLACE_DIGITS:] if thread else digest


def shard_of_digest(digest: str, shards: int) -> int:
    return int(digest[:_PLACE_DIGITS], 16) * shards >> 4 * _PLACE_DIGITS


def shard_of(key: str, shards: int) -> int:
    return shard_of_digest(key_digest(key), shards) if shards > 1 else 0


def shard_of_address(address: str, shards: int) -> int:
    """For an instance that is written `type/key`."""
    return shard_of(address.partition("/")[2], shards)


def home_of(shard: int, shards: int) -> str:
    """Names the shard that decides a request or a question. A guild of one shard needs no name for it."""
    return f"{shard}/{shards}" if shards > 1 else ""


def shards_named(home: str | None, shards: int) -> Sequence[int]:
    """The shard that `home_of` named, or all of them if the guild had another number of shards then."""
    shard, _, count = (home or "").partition("/")
    return [int(shard)] if count == str(shards) and int(shard) < shards else range(shards)

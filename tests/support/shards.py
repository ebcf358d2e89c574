"""Keys for a given shard, and `pytest --shards 3`, which runs the behaviour tests on three shards."""

from itertools import count, islice

import pytest

from guild import GuildSpec
from guild.core.shards import shard_of


def key_in(shard, shards=3, *, skip=0):
    """A key that belongs to this shard."""
    return next(islice((f"k{n}" for n in count() if shard_of(f"k{n}", shards) == shard), skip, None))


class Sharded:
    def __init__(self, shards):
        GuildSpec.model_fields["shards"].default = shards
        GuildSpec.model_rebuild(force=True)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if item.get_closest_marker("one_shard"):
                item.add_marker(pytest.mark.skip(reason="It holds only for a guild of one shard."))

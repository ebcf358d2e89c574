"""How commands and batches of effects are written for Redis."""

import hiredis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guild import Guild, UserProxyAgent
from guild.streams.effects import Effects
from guild.streams.wire import pack
from guild.streams.writer import Writer
from tests.support.guilds import spec_of

values = st.binary(max_size=20) | st.sampled_from([b"", b"\r\n", b"$2\r\n", b"x" * 5000])
commands = st.lists(values | st.text(max_size=5) | st.integers(), max_size=4).map(lambda rest: ("DO", *rest))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(commands, st.lists(values, max_size=12), commands)
def test_a_list_at_the_end_of_a_command_is_written_as_further_arguments(command, more, following):
    expected = hiredis.pack_command((*command, *more)) + hiredis.pack_command(following)
    assert pack([(*command, more), following]) == expected


async def test_a_batch_that_lacks_a_value_writes_nothing(redis_url, redis_server):
    async with Guild.run(spec_of(proxy=UserProxyAgent), redis_url) as guild:
        broker, version = guild._open.broker, guild._open.catalog.version
        effects, key = Effects(broker.keys), broker.keys.prefix + "notes"
        effects.put(key, "first", b"1")
        effects.put(key, "second", None, "third", b"3")
        with pytest.raises(Exception, match="lacks a value"):
            await Writer(broker, broker.link(), 60_000).amend(effects, version, replicas=0)
    with redis_server.client() as client:
        assert not client.exists(key)

"""How batches of effects are written for Redis."""

import pytest

from guild import Guild, UserProxyAgent
from guild.streams.effects import Effects
from guild.streams.writer import Writer
from tests.support.guilds import spec_of


async def test_any_bytes_arrive_as_they_are(redis_url, redis_server):
    values = [b"", b"\r\n", b"\0\xff", b"", b"$2\r\n", b"x" * 5000, b""]
    async with Guild.run(spec_of(proxy=UserProxyAgent), redis_url) as guild:
        broker, version = guild._open.broker, guild._open.catalog.version
        effects, key = Effects(broker.keys), broker.keys.prefix + "notes"
        effects.put_fields(key, {str(number): value for number, value in enumerate(values)})
        await Writer(broker, broker.link(), 60_000).amend(effects, version, replicas=0)
    with redis_server.client(decode_responses=False) as client:
        assert client.hmget(key, range(len(values))) == values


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

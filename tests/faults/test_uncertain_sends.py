"""A send whose fate is unknown says so, and gives the key under which it is safe to repeat."""

import asyncio

import pytest

from guild import Guild, SendUncertain, Unavailable
from tests.faults.agents.relay import Numbered
from tests.faults.scenes import (
    KEYS,
    PATIENCE,
    assert_each_arrived_once_in_order,
    call_of,
    relay_spec,
    send_numbers,
)
from tests.support.relay import Relay
from tests.support.servers import RedisServer
from tests.support.waiting import eventually


async def uncertain_keys(guild, number, **options):
    """Send a number to every key in one batch, and return the idempotency key that each error gives."""
    errors = await asyncio.gather(
        *(guild.send(f"first/{key}", Numbered(number=number), **options) for key in KEYS),
        return_exceptions=True,
    )
    assert [type(error) for error in errors] == [SendUncertain] * len(KEYS)
    assert all(repr(error.idempotency_key) in str(error) for error in errors)
    return [error.idempotency_key for error in errors]


async def repeat(guild, number, idempotency_keys):
    for key, idempotency_key in zip(KEYS, idempotency_keys, strict=True):
        await guild.send(f"first/{key}", Numbered(number=number), idempotency_key=idempotency_key)


@pytest.mark.parametrize("own_key", [None, "order-7"])
@pytest.mark.parametrize("fault", ["drop_reply", "drop_command"])
async def test_repeating_an_uncertain_send_under_its_key_delivers_it_once(
    redis_url, redis_server, fault, own_key
):
    with Relay(redis_server) as relay:
        async with (
            Guild.run(relay_spec(), redis_url) as guild,
            Guild.connect(relay_spec(send_timeout=0.2), relay.url) as client,
        ):
            await send_numbers(client, [0])
            relay.refuse()
            getattr(relay, fault)(call_of("send"))
            keys = await uncertain_keys(client, 1, idempotency_key=own_key)
            assert own_key in (None, *keys)
            await assert_each_arrived_once_in_order(guild, 2 if fault == "drop_reply" else 1)

            # Any client may repeat it, any number of times.
            relay.resume()
            for sender in (guild, client):
                await repeat(sender, 1, keys)
            await assert_each_arrived_once_in_order(guild, 2)


async def test_an_uncertain_send_that_arrives_after_its_repeat_is_ignored(redis_url, redis_server):
    with Relay(redis_server) as relay:
        async with (
            Guild.run(relay_spec(), redis_url) as guild,
            Guild.connect(relay_spec(send_timeout=0.2, redis_timeout=1), relay.url) as client,
        ):
            await send_numbers(client, [0])
            connections = relay.connections
            relay.go_silent()
            await repeat(guild, 1, await uncertain_keys(client, 1))
            relay.resume()
            await eventually(lambda: relay.connections < connections, PATIENCE)
            await assert_each_arrived_once_in_order(guild, 2)


async def test_a_lost_reply_doubles_nothing_however_short_idempotency_ttl_is(redis_url, redis_server):
    spec = relay_spec(idempotency_ttl=0.05, send_timeout=PATIENCE)
    with Relay(redis_server) as relay:
        async with Guild.run(spec, redis_url) as guild, Guild.connect(spec, relay.url) as client:
            await send_numbers(client, [0])
            relay.refuse()
            relay.drop_reply(call_of("send"))
            sending = asyncio.create_task(send_numbers(client, [1]))
            await eventually(lambda: redis_server.call("HGET", "guild:{test}:counts", "last:ok") == "20")

            await guild.publish("clock", Numbered(number=0), idempotency_key="expires after that send")
            await eventually(lambda: not redis_server.call("KEYS", "*:once:*"))
            relay.resume()
            await sending
            await assert_each_arrived_once_in_order(guild, 2)


async def test_a_send_that_never_left_is_plainly_unavailable(redis_url, redis_server):
    with Relay(redis_server) as relay:
        async with Guild.connect(relay_spec(send_timeout=0.2), relay.url) as client:
            relay.refuse()
            with pytest.raises(Unavailable, match="cannot be reached") as raised:
                await client.send("first", Numbered(number=0))
            assert not isinstance(raised.value, SendUncertain)


async def test_with_wait_replicas_a_send_returns_only_once_it_would_survive_the_primary():
    with (
        RedisServer(repl_diskless_sync_delay=0) as primary,
        Relay(primary) as replication,
        RedisServer(replicaof=(replication.host, replication.port)) as replica,
    ):
        async with Guild.connect(relay_spec(wait_replicas=1, redis_timeout=30), primary.url) as client:
            await send_numbers(client, [0])

            replication.go_silent()
            async with Guild.connect(relay_spec(wait_replicas=1, redis_timeout=0.5), primary.url) as hasty:
                keys = await uncertain_keys(hasty, 1)
                with pytest.raises(SendUncertain, match=r"settings\.wait_replicas is 1"):
                    await repeat(hasty, 1, keys)
        primary.kill()
        replica.call("REPLICAOF", "NO", "ONE")

        async with Guild.run(relay_spec(), replica.url) as guild:
            await assert_each_arrived_once_in_order(guild, 1)
            await repeat(guild, 1, keys)
            await assert_each_arrived_once_in_order(guild, 2)

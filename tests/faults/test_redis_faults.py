"""Redis loses its data, its scripts, its role, its memory or its connections under a running guild."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import Agent, Guild, Overloaded, event
from tests.faults.scenes import (
    PATIENCE,
    Traffic,
    assert_each_arrived_once_in_order,
    call_of,
    relay_spec,
    send_numbers,
)
from tests.support.guilds import spec_of
from tests.support.relay import Relay
from tests.support.servers import RedisServer
from tests.support.topologies import SentinelSet
from tests.support.waiting import eventually


class Parcel(BaseModel):
    filling: str


class Received(BaseModel):
    parcels: int = 0


class Depot(Agent):
    state: Received

    @event
    async def take(self, message: Parcel, ctx):
        self.state.parcels += 1


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def relay(redis_url, redis_server):
    with Relay(redis_server) as relay:
        yield relay


def calls(server, command):
    stats = server.call("INFO", "commandstats").partition(f"cmdstat_{command}:calls=")[2]
    return int(stats.partition(",")[0] or 0)


@pytest.mark.parametrize("loss", ["flush", "restart"])
async def test_a_guild_that_redis_has_lost_is_declared_again_and_starts_from_nothing(server, caplog, loss):
    spec = relay_spec(lease=1)
    async with Guild.run(spec, server.url) as guild:
        await send_numbers(guild, range(5))
        await assert_each_arrived_once_in_order(guild, 5)

        await asyncio.to_thread(server.restart if loss == "restart" else lambda: server.call("FLUSHALL"))
        await eventually(lambda: "declaring it again" in caplog.text and guild._worker.healthy, PATIENCE)

        # A cached state would go on from 5.
        await send_numbers(guild, range(3))
        await assert_each_arrived_once_in_order(guild, 3)
        assert caplog.text.count("Redis has lost this guild's messages and state") == 1

        # An idle worker sends heartbeats, and little else.
        server.call("CONFIG", "RESETSTAT")
        await eventually(lambda: calls(server, "zadd") >= 3, PATIENCE)
        others = sum(calls(server, command) for command in ("evalsha", "xread", "hget"))
        assert others < 20 * calls(server, "zadd")


async def test_a_send_straight_after_a_flush_is_handled(server):
    async with Guild.run(relay_spec(lease=1), server.url) as guild:
        await send_numbers(guild, range(5))
        await guild.wait_idle(PATIENCE)
        server.call("FLUSHALL")
        await send_numbers(guild, range(3))
        await assert_each_arrived_once_in_order(guild, 3)


async def test_a_worker_whose_connections_are_cut_again_and_again_is_unready_and_then_goes_on(
    relay, redis_url
):
    spec = relay_spec(lease=30)
    async with Guild.run(spec, relay.url) as host, Guild.connect(spec, redis_url) as client:
        tenure = host._worker.tenures[0]
        async with Traffic(client) as traffic:
            for _ in range(5):
                relay.refuse()
                relay.cut()
                await eventually(lambda: not host._worker.healthy, PATIENCE)
                relay.resume()
                await traffic.flows()
        await eventually(lambda: host._worker.healthy, PATIENCE)
        assert host._worker.tenures[0] is tenure, "It is the same server, so no handler had to start again."


async def test_a_worker_follows_the_primary_that_becomes_a_replica_during_a_blocked_read():
    with SentinelSet() as servers:
        async with Guild.run(relay_spec(wait_replicas=1), servers.url) as guild:
            await send_numbers(guild, range(5))
            await guild.wait_idle(PATIENCE)
            old = servers.primary
            await eventually(lambda: "blocked_clients:0" not in old.call("INFO", "clients"))

            new = await asyncio.to_thread(servers.failover)

            await send_numbers(guild, range(5, 10))
            await assert_each_arrived_once_in_order(guild, 10)
            assert new is not old
            assert new.call("HGET", "guild:{test}:counts", "last:ok") == "100"


async def test_a_silent_link_is_given_up_after_redis_timeout_and_its_late_commands_change_nothing(
    relay, redis_url, caplog
):
    spec = relay_spec(lease=1, redis_timeout=0.5)
    async with (
        Guild.run(spec, relay.url) as host,
        Guild.connect(relay_spec(), redis_url) as client,
        Traffic(client) as traffic,
    ):
        accepted = relay.accepted
        relay.go_silent()
        await eventually(lambda: not host._worker.healthy and relay.accepted > accepted + 3, PATIENCE)
        assert "no reply within 0.5 s" in caplog.text
        relay.resume()
        await traffic.flows()
        await eventually(lambda: host._worker.healthy, PATIENCE)


@pytest.mark.parametrize("script", ["send", "commit"])
@pytest.mark.parametrize("fault", ["drop_reply", "drop_command"])
async def test_a_write_that_gets_no_reply_happens_once(relay, script, fault):
    async with Guild.run(relay_spec(), relay.url) as guild, Traffic(guild) as traffic:
        for _ in range(5):
            await traffic.flows()
            await eventually(getattr(relay, fault)(call_of(script)).is_set, PATIENCE)


async def test_nothing_notices_a_script_flush(server, caplog):
    async with Guild.run(relay_spec(), server.url) as guild, Traffic(guild) as traffic:
        for _ in range(10):
            server.call("SCRIPT", "FLUSH")
            await traffic.flows()
    assert calls(server, "eval") >= 20
    assert caplog.text == ""


async def test_a_full_redis_refuses_sends_from_outside_and_the_backlog_still_drains(server):
    spec, parcel = spec_of(depot=Depot), Parcel(filling="x" * 10_000)
    async with Guild.connect(spec, server.url) as client:
        await asyncio.gather(*(client.send(f"depot/{n % 5}", parcel) for n in range(1000)))
        used = int(server.call("INFO", "memory").partition("used_memory:")[2].split()[0])
        # So low that the worker has to start, claim and commit while Redis is full.
        server.call("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(Overloaded, match="maxmemory"):
            await client.send("depot/0", parcel)

        async with Guild.run(spec, server.url):
            await client.wait_idle(PATIENCE)
            server.call("CONFIG", "SET", "maxmemory", used - 2_000_000)
            await client.send("depot/late", parcel)
            await client.wait_idle(PATIENCE)
        assert [await client.state(f"depot/{n}") for n in range(5)] == [{"parcels": 200}] * 5
        assert await client.state("depot/late") == {"parcels": 1}

"""A change of primary, under Sentinel and in a Cluster. `Traffic` checks that no send is lost."""

import asyncio
import os
import signal
import threading
from contextlib import contextmanager

import pytest

from guild import Guild
from tests.faults.scenes import Traffic, assert_each_arrived_once_in_order, relay_spec, send_numbers
from tests.streams.workout import passes_messages
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster, Sentinel, SentinelSet
from tests.support.waiting import eventually, wait_until


def spec(**settings):
    return relay_spec(send_timeout=60, lease=2, **settings)


@contextmanager
def frozen(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def subscribers(sentinel):
    return sentinel.call("CLIENT", "LIST", "TYPE", "pubsub").count("id=")


@pytest.mark.parametrize(("replicas", "wait_replicas"), [(1, 0), (2, 1)])
async def test_a_planned_failover_loses_no_send_though_the_url_omits_its_leader(replicas, wait_replicas):
    with SentinelSet(replicas) as servers:
        listed, down, leader = servers.sentinels
        down.kill()
        url = f"redis+sentinel://{down.address},{listed.address}/{servers.name}"
        async with Guild.run(spec(wait_replicas=wait_replicas), url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            await asyncio.to_thread(servers.failover, leader)
            await traffic.flows()


async def test_a_client_whose_loop_was_blocked_sends_nothing_to_the_old_primary():
    with SentinelSet() as servers:
        old, leader = servers.primary, servers.sentinels[0]
        old.call("ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # So it stays a primary.
        async with Guild.connect(spec(), servers.url) as client:
            await send_numbers(client, [0])
            leader.call("SENTINEL", "FAILOVER", servers.name)
            wait_until(lambda: servers.primary is not old, 30)
            await send_numbers(client, [1])
        assert old.call("ROLE")[0] == "master"
        async with Guild.run(spec(), servers.url) as guild:
            await assert_each_arrived_once_in_order(guild, 2)


async def test_a_sentinel_that_is_behind_is_overruled_even_after_the_others_have_gone():
    with RedisServer() as old, RedisServer() as new:
        monitor = "sentinel monitor main {0.host} {0.port} 2\nsentinel config-epoch main {1}"
        with Sentinel(monitor.format(old, 1)) as behind, Sentinel(monitor.format(new, 2)) as ahead:
            url = f"redis+sentinel://{behind.address},{ahead.address}/main"
            async with Guild.run(spec(), url) as guild, Traffic(guild) as traffic:
                await traffic.flows()
                ahead.kill()
                new.call("CLIENT", "KILL", "TYPE", "normal")
                await traffic.flows()
        assert old.call("DBSIZE") == 0


async def test_a_guild_has_one_connection_to_each_sentinel_and_outlasts_them_all():
    threads = set(threading.enumerate())
    with SentinelSet() as servers:
        async with Guild.run(spec(), servers.url.replace("127.0.0.1", "localhost")) as guild:
            async with Traffic(guild) as traffic:
                await eventually(lambda: list(map(subscribers, servers.sentinels)) == [1, 1, 1])
                for sentinel in servers.sentinels:
                    sentinel.kill()
                servers.servers[0].call("CLIENT", "KILL", "TYPE", "normal")
                await traffic.flows()
            servers.sentinels[0].start()
            await eventually(lambda: subscribers(servers.sentinels[0]) == 1)
        await eventually(lambda: subscribers(servers.sentinels[0]) == 0)
    assert "guild-sentinels" not in {thread.name for thread in set(threading.enumerate()) - threads}


async def test_a_frozen_primary_is_left_without_waiting_for_redis_timeout():
    with SentinelSet(replicas=2, down_after_ms=1000) as servers:
        patient = spec(wait_replicas=1, redis_timeout=3600)
        async with Guild.run(patient, servers.url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            with frozen(servers.primary):
                await traffic.flows()


async def test_a_frozen_sentinel_does_not_hold_up_the_start():
    with SentinelSet() as servers, frozen(servers.sentinels[0]):
        await passes_messages(servers.url)


@pytest.mark.parametrize(("how", "wait_replicas"), [((), 0), (("TAKEOVER",), 1)])
async def test_a_planned_failover_of_a_shard_loses_no_send(how, wait_replicas):
    with Cluster() as cluster:
        cluster.add_replica("{test}")
        async with (
            Guild.run(spec(wait_replicas=wait_replicas), cluster.url) as guild,
            # After a TAKEOVER, the old primary may take a write that no replica will ever acknowledge.
            Traffic(guild, repeats="TAKEOVER" in how) as traffic,
        ):
            await traffic.flows()
            await asyncio.to_thread(cluster.failover, "{test}", *how)
            await traffic.flows()


async def test_a_shard_fails_over_when_the_only_node_in_the_url_dies():
    with Cluster(cluster_node_timeout=1000) as cluster:
        old = cluster.owner("{test}")
        for _ in range(2):
            cluster.add_replica("{test}")
        url = f"redis+cluster://{old.address}"
        async with Guild.run(spec(wait_replicas=1), url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            await asyncio.to_thread(old.kill)
            await traffic.flows()
        assert cluster.owner("{test}") is not old

"""A server that answers and refuses is not said to be out of reach. The error gives cause and remedy."""

import asyncio
import shutil

import pytest

from guild import BrokerError, Guild, SendUncertain, Unavailable
from guild.admin.doctor import examine
from tests.faults.scenes import Traffic, relay_spec, send_numbers
from tests.streams.workout import refusal
from tests.support.ports import HOST
from tests.support.servers import RedisServer
from tests.support.topologies import Sentinel, TlsServer
from tests.support.waiting import eventually, wait_until


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("guild.api.guild._CONNECT_TIMEOUT", 0.5)


async def assert_says(url, *phrases):
    text = await refusal(url)
    assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert "cannot be reached" not in text and "hunter2" not in text


@pytest.mark.parametrize("options", [{}, {"requirepass": "hunter2"}])
async def test_too_many_clients(options):
    with RedisServer(maxclients=1, **options) as server, server.client() as only:
        only.ping()
        await assert_says(server.url, "too many clients", "maxclients")


async def test_protected_mode():
    """Redis says this only to a client on another machine, so a stand-in says it."""

    def deny(_, writer):
        writer.write(b"-DENIED Redis is running in protected mode because protected mode is enabled\r\n")
        writer.close()

    async with await asyncio.start_server(deny, HOST, 0) as server:
        await assert_says(f"redis://{HOST}:{server.sockets[0].getsockname()[1]}", "protected", "requirepass")


@pytest.mark.parametrize(
    ("config", "url", "phrases"),
    [
        ('rename-command EVAL ""\nrename-command EVALSHA ""', "redis://{}", ["Lua scripts", "Turn EVAL"]),
        ('rename-command AUTH ""', "redis://:hunter2@{}", ["no AUTH command"]),
        ("user default on nopass ~* +@all -ping", "redis://{}", ["NOPERM", "ACL SETUSER"]),
        ("databases 2", "redis://{}/2", ["database 2", "such as 0"]),
        ("", "rediss://{}", ["TLS handshake", "use redis://"]),
        ("", "redis+cluster://{}", ["no Cluster", "redis://"]),
        ("", "redis+sentinel://{}/main", ["no sentinel", "redis://"]),
    ],
)
async def test_a_server_that_is_set_up_otherwise(config, url, phrases):
    with RedisServer(config) as server:
        await assert_says(url.format(server.address), *phrases)


async def test_a_tls_port_without_tls():
    with TlsServer() as server:
        await assert_says(f"redis://{server.address}", "use rediss://")


async def test_a_sentinel_or_a_replica_in_place_of_the_primary():
    with RedisServer() as primary, RedisServer(f"replicaof {HOST} {primary.port}") as replica:
        await assert_says(replica.url, "replica", "primary's address")
        with Sentinel(f"sentinel monitor main {HOST} {primary.port} 1") as sentinel:
            await assert_says(sentinel.url, "is a sentinel", "redis+sentinel://")


async def test_a_disk_that_takes_no_snapshot(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with RedisServer("save 3600 1", dir=folder) as server:
        shutil.rmtree(folder)
        server.call("BGSAVE")
        wait_until(lambda: "rdb_last_bgsave_status:err" in server.call("INFO", "persistence"))
        await assert_says(server.url, "cannot save to its disk", "Free some space")


async def test_a_server_that_is_loading():
    slowly = {
        "key_load_delay": 20_000,
        "loading_process_events_interval_bytes": 1024,
        "rdbcompression": False,
    }
    with RedisServer(enable_debug_command="local", **slowly) as server, server.client() as client:
        server.call("DEBUG", "POPULATE", 5000, "key", 2000)
        client.connection_pool.get_connection().send_command("DEBUG", "RELOAD")
        wait_until(lambda: "\nloading:1" in server.call("INFO", "persistence"))
        await assert_says(server.url, "still loading")


async def test_a_server_that_is_busy_with_a_script():
    with RedisServer(busy_reply_threshold=1) as server, server.client() as client:
        client.connection_pool.get_connection().send_command("EVAL", "while true do end", 0)
        await assert_says(server.url, "busy with a script", "SCRIPT KILL")


@pytest.mark.parametrize("config", ['rename-command WAIT ""', "user default on nopass ~* +@all -wait"])
async def test_no_wait(config):
    spec, remedy = relay_spec(wait_replicas=1), "Allow WAIT, or set settings.wait_replicas to 0"
    with RedisServer(config) as server:
        async with Guild.connect(spec, server.url) as client:
            with pytest.raises(BrokerError, match=remedy):
                await send_numbers(client, [0], ["a"])
        assert [each.level for each in await examine(spec, server.url) if remedy in each.detail] == ["failed"]


async def test_a_send_that_was_refused_outright_is_not_uncertain():
    with RedisServer() as server, RedisServer() as other:
        async with Guild.connect(relay_spec(send_timeout=0.3), server.url) as client:
            await send_numbers(client, [0], ["a"])
            server.call("REPLICAOF", other.host, other.port)
            with pytest.raises(Unavailable, match="Use the primary's address") as raised:
                await send_numbers(client, [1], ["a"])
            assert not isinstance(raised.value, SendUncertain)


async def test_a_running_worker_waits_out_a_refusal_and_logs_its_cause(caplog):
    with RedisServer() as server:
        async with Guild.run(relay_spec(send_timeout=60), server.url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            server.call("CONFIG", "SET", "min-replicas-to-write", 1)
            await eventually(lambda: "too few replicas" in caplog.text)
            assert "lower min-replicas-to-write" in caplog.text and "cannot be reached" not in caplog.text
            server.call("CONFIG", "SET", "min-replicas-to-write", 0)
            await traffic.flows()

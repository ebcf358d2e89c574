"""Guild on the servers that production has, started from the files in broker/."""

import asyncio
import re
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

import pytest

import guild
from guild import Guild, Unavailable
from guild.streams.rights import NEEDED
from tests.faults.scenes import Traffic, relay_spec
from tests.streams.workout import refusal, work_out
from tests.support.ports import HOST
from tests.support.servers import PROJECT, RedisServer
from tests.support.topologies import Cluster, SentinelSet, TlsServer, broker_config
from tests.support.waiting import eventually

PASSWORD = "p@ss/w:rd?%"
OPTIONAL = {"info", "wait", "select", "cluster|slots", "client|setname", "config|get"}


def rules_of_guild():
    """The user in broker/acl.conf, confined to one guild as that file describes."""
    (line,) = re.findall(r"(?m)^user guild (.*)$", broker_config("acl.conf"))
    line = line.replace("GUILD_SHA256", sha256(PASSWORD.encode()).hexdigest())
    return line.replace("~guild:*", "~guild:{test}:*").split()


def as_guild(url):
    return re.sub(r"//(.*@)?", f"//guild:{quote(PASSWORD, safe='')}@", url)


@pytest.fixture
def server():
    config = broker_config("redis.conf", "acl.conf")
    for name, password in (("OPERATOR", "operator"), ("GUILD", PASSWORD)):
        config = config.replace(f"{name}_SHA256", sha256(password.encode()).hexdigest())
    with RedisServer(config, requirepass="operator") as server:
        yield server


# Passwords and rights


async def test_a_password_and_a_database_number():
    with RedisServer(broker_config("redis.conf"), requirepass=PASSWORD) as server:
        await work_out(f"{server.url}/3")
        assert re.findall(r"db\d+", server.call("INFO", "keyspace")) == ["db3"]


@pytest.mark.parametrize("login", ["", ":hunter2@", "guild:hunter2@", "nobody:hunter2@"])
async def test_a_wrong_login_is_named_without_its_password(server, login):
    text = await refusal(f"redis://{login}{server.address}")
    assert "refused the login" in text and "hunter2" not in text


async def test_the_least_rights_are_enough_for_every_feature_and_each_is_used(server):
    await work_out(as_guild(server.url))

    assert server.call("ACL", "LOG") == []
    used = re.findall(r"cmdstat_([\w|]+):", server.call("INFO", "commandstats"))
    assert set(NEEDED) - set(used) == set()


def test_the_rights_cover_every_command_in_the_source(redis_server):
    """The workout cannot reach every branch."""
    package, named, for_backups = Path(guild.__file__).parent, set(), set()
    for file in package.glob("streams/**/*.*"):
        if file.suffix in (".py", ".lua") and file.name not in ("private.py", "sentinels.py"):
            words = {word.lower() for word in re.findall(r"""["']([A-Z]+)["']""", file.read_text())}
            is_backup = file.parent.name == "backup" or file.name == "export.lua"
            (for_backups if is_backup else named).update(words)
    granted = {rule[1:] for rule in rules_of_guild() if rule.startswith("+")}

    assert granted == {*NEEDED, *OPTIONAL}
    # INCR is an option of ZADD here, and only the test kit, which deletes its guilds, uses SCAN.
    commands = named & set(redis_server.call("COMMAND", "LIST")) - {"incr", "scan"}
    assert commands - {right.partition("|")[0] for right in granted} == {"auth"}  # which needs no right
    # Workers need none of these, so the manual names them for whoever runs a backup or a restore.
    more = for_backups & set(redis_server.call("COMMAND", "LIST")) - granted
    assert more == set(re.findall(r"[` ]\+([a-z]+)", (PROJECT / "docs/operating.md").read_text()))


def test_the_docs_list_every_right():
    page = (PROJECT / "docs/redis.md").read_text().replace("\\|", "|")
    assert [right for right in (*NEEDED, *OPTIONAL) if f"`{right}`" not in page] == []


async def test_a_missing_right_is_named_at_start_and_nothing_is_written(server):
    for command in NEEDED:
        server.call("ACL", "SETUSER", "guild", "reset", *rules_of_guild(), f"-{command}")
        server.call("SCRIPT", "FLUSH")
        text = await refusal(as_guild(server.url))
        assert "'ping'" in text if command == "ping" else text.endswith(f"ACL SETUSER guild +{command}")

    server.call("ACL", "SETUSER", "guild", "reset", *rules_of_guild(), "resetkeys", "~guild:{other}:*")
    assert (await refusal(as_guild(server.url))).endswith("ACL SETUSER guild ~guild:{test}:*")
    assert server.call("DBSIZE") == 0


async def test_the_optional_rights_can_be_left_out(server):
    server.call("ACL", "SETUSER", "guild", *(f"-{right}" for right in OPTIONAL))
    async with Guild.run(relay_spec(), as_guild(server.url)) as running, Traffic(running) as traffic:
        await traffic.flows()


def test_the_acl_file_starts_no_server_until_it_has_passwords():
    with pytest.raises(RuntimeError, match="password hash"), RedisServer(broker_config("acl.conf")):
        pass


# TLS


async def test_tls_with_a_client_certificate():
    with TlsServer(tls_auth_clients=True, requirepass=PASSWORD) as server:
        await work_out(f"{server.url}&ssl_certfile={server.certificate}&ssl_keyfile={server.key}")
        assert "ssl_certfile" in await refusal(server.url, Unavailable)


async def test_tls_refuses_a_server_that_it_cannot_verify():
    with TlsServer() as server:
        untrusted, misnamed = await asyncio.gather(
            refusal(f"rediss://{server.address}"), refusal(server.url.replace(HOST, "localhost"))
        )
        assert "CERTIFICATE_VERIFY_FAILED" in untrusted
        assert "Hostname mismatch" in misnamed


# Sentinel and Cluster


async def test_a_guild_follows_the_sentinels_to_a_new_primary_when_the_old_one_dies():
    with SentinelSet(replicas=2, requirepass=PASSWORD) as servers:
        for server in servers.servers:
            server.call("ACL", "SETUSER", "guild", *rules_of_guild())
        url = as_guild(servers.url)
        assert "no service named 'other'" in await refusal(url.removesuffix(servers.name) + "other")

        spec = relay_spec(wait_replicas=1, send_timeout=60)
        async with Guild.run(spec, url) as running, Traffic(running) as traffic:
            await traffic.flows()
            old = servers.primary
            await asyncio.to_thread(old.kill)
            await traffic.flows()
            assert servers.primary is not old


async def test_a_guild_lives_on_one_shard_of_a_cluster_and_follows_its_slot():
    with Cluster(requirepass=PASSWORD) as cluster:
        for node in cluster.nodes:
            node.call("ACL", "SETUSER", "guild", *rules_of_guild())
        url, home = as_guild(cluster.url), cluster.owner("{test}")
        await work_out(url)
        assert [node for node in cluster.nodes if node.call("DBSIZE")] == [home]
        elsewhere = next(node for node in cluster.nodes if node is not home)
        assert "Use a redis+cluster:// URL" in await refusal(elsewhere.url)
        home.call("FLUSHALL")

        async with Guild.run(relay_spec(send_timeout=60), url) as running, Traffic(running) as traffic:
            await traffic.flows()
            move = cluster.begin_move("{test}")
            move.move_keys(3)
            await eventually(lambda: "errorstat_TRYAGAIN" in home.call("INFO", "errorstats"), 60)
            await asyncio.to_thread(move.finish)
            await traffic.flows()
        assert [node for node in cluster.nodes if node.call("DBSIZE")] == [move.target]


# Servers that will not do


async def test_a_server_that_is_too_old_is_named_at_start():
    async def answer_as_redis_6(reader, writer):
        info = b"redis_version:6.2.14\r\nrun_id:1\r\nrole:master\r\n"
        while command := await reader.read(1024):
            writer.write(b"$%d\r\n%s\r\n" % (len(info), info) * command.count(b"INFO") or b"+PONG\r\n")
        writer.close()

    async with await asyncio.start_server(answer_as_redis_6, HOST, 0) as old:
        text = await refusal(f"redis://{HOST}:{old.sockets[0].getsockname()[1]}")
    assert "is Redis 6.2.14. Guild needs Redis 7.0" in text


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl", "noeviction"])
async def test_a_server_that_would_evict_keys_is_named_at_start_even_with_config_off(policy, caplog):
    with RedisServer('rename-command CONFIG ""', maxmemory_policy=policy) as server:
        async with Guild.run(relay_spec(), server.url):
            pass
    assert caplog.text.count(f"maxmemory-policy {policy}, so it may evict") == (policy != "noeviction")

"""A URL that works with redis-py works here, and so do logins that change."""

import inspect

import pytest
import redis
from redis.connection import URL_QUERY_ARGUMENT_PARSERS
from redis.credentials import CredentialProvider

from guild import Guild, GuildError, InvalidValue
from guild.streams.connect.urls import parse_url
from tests.faults.scenes import Traffic, relay_spec
from tests.streams.workout import passes_messages, refusal
from tests.support.servers import RedisServer
from tests.support.topologies import Sentinel
from tests.support.waiting import eventually

# These take a Python object, which no URL can give.
OBJECTS = {
    "self", "kwargs", "parser_class", "driver_info", "retry", "redis_connect_func", "command_packer",
    "event_dispatcher", "himport_registry", "ssl_ocsp_context",
}  # fmt: skip


def test_every_option_of_redis_py_is_known():
    classes = (redis.connection.AbstractConnection, redis.Connection, redis.SSLConnection)
    names = {name for each in classes for name in inspect.signature(each.__init__).parameters}
    for name in {*names, *URL_QUERY_ARGUMENT_PARSERS} - OBJECTS:
        if "maint" not in name:
            assert parse_url(f"rediss://host?{name}=").addresses == (("host", 6379),)


@pytest.mark.parametrize(
    "url",
    [
        "redis://",
        "redis://:6380/2",
        "REDIS://host:/",
        "redis://:p%40ss@/3",
        "redis://?host=cache&port=7000&db=4&username=ann&password=a%2Bb",
        "redis://[::1]:7000/1?db=5&password=",
        "redis://my_host/1?socket_timeout=5&decode_responses=true&protocol=3",
    ],
)
def test_a_url_means_what_it_means_to_redis_py(url):
    theirs = {"host": "localhost", "port": 6379, "db": 0, "username": "", "password": ""}
    theirs |= redis.connection.parse_url(url)
    ours = parse_url(url)
    assert (ours.addresses, ours.db) == (((theirs["host"], int(theirs["port"])),), theirs["db"])
    assert (ours.access.login.username, ours.access.login.password) == (
        theirs["username"],
        theirs["password"],
    )


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://host?socket_timout=5", "Did you mean 'socket_timeout'"),
        ("redis://host?ssl_cert_reqs=none", "need rediss"),
        ("redis://host?sentinel_password=x", "needs redis+sentinel"),
        ("redis://host?socket_connect_timeout=soon", "number of seconds"),
        ("redis://:x@host?password_file=/run/x", "only one of"),
        ("rediss://host?ssl_validate_ocsp=true", "OCSP"),
        ("rediss://host?ssl_exclude_verify_flags=STRICT", "VERIFY_X509_STRICT"),
        ("rediss://host?ssl_min_version=1.2", "771"),
    ],
)
def test_a_mistake_is_named(url, advice):
    with pytest.raises(InvalidValue) as raised:
        parse_url(url)
    assert advice in str(raised.value)


async def test_an_applications_url_works_as_it_is(redis_server, redis_url):
    url = f"redis://:unasked@{redis_server.address}/0?socket_timeout=0.001&decode_responses=true&protocol=3"
    url += "&health_check_interval=30&max_connections=1&socket_connect_timeout=5&client_name=shop"
    async with Guild.run(relay_spec(), url) as guild, Traffic(guild) as traffic:
        await traffic.flows()
        assert " name=shop " in redis_server.call("CLIENT", "LIST")


@pytest.mark.parametrize("rights", ["+@all", "+sentinel|get-master-addr-by-name"])
async def test_the_sentinels_have_a_login_of_their_own(rights, tmp_path):
    with RedisServer(requirepass="data") as server:
        config = f"sentinel monitor main {server.host} {server.port} 1\nsentinel auth-pass main data"
        with Sentinel(config, requirepass="watch") as sentinel:
            sentinel.call("ACL", "SETUSER", "ann", "on", ">hers", "&*", rights)
            url = f"redis+sentinel://:data@{sentinel.address}/main"
            for wrong in ("", "?sentinel_password=hunter2"):
                text = await refusal(url + wrong)
                assert "refused the login" in text and "sentinel_password" in text and "hunter2" not in text
            await passes_messages(f"{url}/1?sentinel_password=watch")
            (file := tmp_path / "password").write_text("hers\n")
            await passes_messages(f"{url}/2?sentinel_username=ann&sentinel_password_file={file}")


class Vault(CredentialProvider):
    file = None

    def get_credentials(self):
        return "ann", self.file.read_text().strip()


class AsyncVault(CredentialProvider):
    async def get_credentials_async(self):
        return Vault().get_credentials()


async_vault = AsyncVault()


@pytest.mark.parametrize(
    "login",
    [
        "username=ann&password_file={file}",
        f"credential_provider={__name__}:Vault",
        f"credential_provider={__name__}.async_vault",
    ],
)
async def test_a_running_guild_outlasts_a_change_of_password(login, tmp_path, monkeypatch, caplog):
    (file := tmp_path / "password").write_text("first\n")
    monkeypatch.setattr(Vault, "file", file)
    with RedisServer(requirepass="operator") as server:
        server.call("ACL", "SETUSER", "ann", "on", ">first", "~*", "+@all")
        url = f"redis://{server.address}?{login.format(file=file)}"
        async with Guild.run(relay_spec(send_timeout=60), url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            server.call("ACL", "SETUSER", "ann", "resetpass", ">second")
            server.call("CLIENT", "KILL", "USER", "ann")
            await eventually(lambda: "refused the login" in caplog.text)
            file.write_text("second\n")
            await traffic.flows()


@pytest.mark.parametrize(
    ("login", "advice"),
    [
        ("password_file=/no/such/file", "'/no/such/file', which cannot be read"),
        ("credential_provider=no_such_module:vault", "No module named 'no_such_module'"),
        (f"credential_provider={__name__}:Vault", "Vault gave none: AttributeError"),
    ],
)
async def test_a_source_of_credentials_that_fails_is_named(redis_url, login, advice):
    assert advice in await refusal(f"{redis_url}?{login}", GuildError)

"""TLS with a private authority, on one server, under Sentinel and in a Cluster."""

import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import quote

import pytest
import redis

from guild import Guild, InvalidValue
from tests.faults.scenes import Traffic, relay_spec
from tests.streams.workout import passes_messages, refusal
from tests.support.servers import RedisServer
from tests.support.topologies import Sentinel
from tests.support.waiting import eventually, wait_until


class Authority:
    """Issues one certificate, for `localhost`. Without `key_usage`, strict checks refuse the authority."""

    def __init__(self, folder, key_usage=True):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.ca, self.certificate, self.key = (folder / name for name in ("ca.pem", "leaf.pem", "leaf.key"))
        new = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        usage = "-addext keyUsage=keyCertSign" if key_usage else ""
        self.openssl(f"{new} -subj /CN={folder.name} -keyout ca.key -out ca.pem {usage}")
        self.openssl(
            f"{new} -subj /CN=leaf -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
        )
        self.query = f"ssl_ca_certs={self.ca}&ssl_certfile={self.certificate}&ssl_keyfile={self.key}"

    def openssl(self, command):
        subprocess.run(["openssl", *command.split()], cwd=self.folder, check=True, capture_output=True)

    @property
    def files(self):
        return {"tls_cert_file": self.certificate, "tls_key_file": self.key, "tls_ca_cert_file": self.ca}

    @contextmanager
    def serving(self, server):
        """Start the server with a TLS port beside its plain one, which is left to the test."""
        server.tls_port = server.reserve_port()
        server.tls_address = f"localhost:{server.tls_port}"
        server.options |= {"tls_port": server.tls_port, **self.files}
        with server:
            yield server


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "first")


async def test_strict_checks_name_their_remedy_and_it_works(tmp_path):
    lax = Authority(tmp_path / "lax", key_usage=False)
    with lax.serving(RedisServer()) as server:
        url = f"rediss://{server.tls_address}?{lax.query}"
        strict = url if sys.version_info >= (3, 13) else f"{url}&ssl_include_verify_flags=VERIFY_X509_STRICT"
        remedy = "ssl_exclude_verify_flags=VERIFY_X509_STRICT"
        assert remedy in await refusal(strict)
        await passes_messages(f"{strict}&{remedy}")


async def test_each_tls_option_of_redis_py_takes_effect(authority):
    authority.openssl("rehash .")
    authority.openssl("pkey -in leaf.key -aes128 -passout pass:sesame -out locked.key")
    with authority.serving(RedisServer(tls_protocols="TLSv1.2")) as server:
        url = f"rediss://{server.tls_address}?ssl_certfile={authority.certificate}"
        url += f"&ssl_keyfile={authority.folder}/locked.key"
        assert "cannot be read" in await refusal(url, InvalidValue)
        url += "&ssl_password=sesame"
        for working in (
            f"{url}&ssl_ca_path={authority.folder}",
            f"{url}&ssl_ca_data={quote(authority.ca.read_text())}&ssl_include_verify_flags=[VERIFY_X509_STRICT]",
            f"{url}&ssl_cert_reqs=CERT_NONE&ssl_ciphers=ECDHE-ECDSA-AES128-GCM-SHA256",
            f"{url}&ssl_ca_certs={authority.ca}&ssl_check_hostname=0".replace("localhost", server.host),
        ):
            server.call("FLUSHALL")
            await passes_messages(working)
        for option in (f"ssl_min_version={ssl.TLSVersion.TLSv1_3.value}", "ssl_ciphers=AES128-SHA"):
            assert "TLS handshake" in await refusal(f"{url}&ssl_cert_reqs=none&{option}")


async def test_renewed_certificates_are_used_without_a_restart(authority, tmp_path):
    renewed = Authority(tmp_path / "second")
    with authority.serving(RedisServer()) as server:
        url = f"rediss://{server.tls_address}?{authority.query}"
        async with Guild.run(relay_spec(), url) as guild, Traffic(guild) as traffic:
            await traffic.flows()
            shutil.copytree(renewed.folder, authority.folder, dirs_exist_ok=True)
            settings = [(name.replace("_", "-"), str(file)) for name, file in renewed.files.items()]
            server.call("CONFIG", "SET", *(part for setting in settings for part in setting))
            server.call("CLIENT", "KILL", "TYPE", "normal")
            await traffic.flows()


async def test_tls_with_sentinel_through_a_failover(authority):
    options = {"tls_replication": True, "replica_announce_ip": "localhost", "repl_diskless_sync_delay": 0}
    with (
        authority.serving(RedisServer(**options)) as old,
        authority.serving(RedisServer(f"replicaof localhost {old.tls_port}", **options)) as new,
    ):
        wait_until(lambda: new.call("ROLE")[3] == "connected")
        config = "sentinel resolve-hostnames yes\nsentinel announce-hostnames yes\n"
        config += f"sentinel monitor main localhost {old.tls_port} 1"
        with authority.serving(Sentinel(config, tls_replication=True, requirepass="watch")) as sentinel:
            query = f"{authority.query}&sentinel_password=watch"
            await passes_messages(f"rediss+sentinel://{sentinel.address}/main/1?{query}&sentinel_ssl=false")
            url = f"rediss+sentinel://{sentinel.tls_address}/main?{query}"
            async with Guild.run(relay_spec(send_timeout=60), url) as guild, Traffic(guild) as traffic:
                await traffic.flows()
                await eventually(
                    lambda: sentinel.call("SENTINEL", "FAILOVER", "main"), 30, ignoring=redis.ResponseError
                )
                await eventually(lambda: "+promoted-slave" in sentinel.log(), 30)
                await traffic.flows()


@pytest.mark.parametrize("endpoint", ["hostname", "ip", "unknown-endpoint"])
async def test_tls_with_a_cluster_node_that_announces_a_host_name(authority, endpoint):
    node = RedisServer(
        cluster_enabled=True,
        tls_cluster=True,
        cluster_announce_ip="127.0.0.1",
        cluster_announce_hostname="localhost",
        cluster_preferred_endpoint_type=endpoint,
    )
    node.options["cluster_port"] = node.reserve_port()
    with authority.serving(node):
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await eventually(lambda: "cluster_state:ok" in node.call("CLUSTER", "INFO"), 30)
        await passes_messages(f"rediss+cluster://{node.tls_address}?{authority.query}")

"""Sentinel, Cluster and TLS set-ups of real servers, started from the files in broker/."""

import math
import re
import subprocess
from contextlib import ExitStack
from itertools import combinations
from time import monotonic
from urllib.parse import quote

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.ports import HOST
from tests.support.servers import PROJECT, RedisServer
from tests.support.waiting import wait_until

_SETTLE_SECONDS = 60
_MANUAL_FAILOVER_SECONDS = 5  # Fixed in Redis.


def broker_config(*names):
    return "\n".join((PROJECT / "broker" / name).read_text() for name in names)


class TlsServer(RedisServer):
    """Speaks only TLS. `certificate` is self-signed for 127.0.0.1, and `url` trusts it."""

    def __init__(self, **options):
        super().__init__(broker_config("redis.conf"))
        self.certificate = self.folder / "certificate.pem"
        self.key = self.folder / "key.pem"
        request = (
            "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
            f" -subj /CN=guild-test -addext subjectAltName=IP:{HOST}"
        )
        files = ["-keyout", self.key, "-out", self.certificate]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        self.options |= {
            "port": 0,
            "tls_port": self.port,
            "tls_cert_file": self.certificate,
            "tls_key_file": self.key,
            "tls_ca_cert_file": self.certificate,
            "tls_auth_clients": False,
            **options,
        }

    @property
    def url(self):
        return f"{super().url.replace('redis', 'rediss', 1)}?ssl_ca_certs={quote(str(self.certificate))}"


class _Topology:
    """Servers that start on entry and all end on exit. Keywords are options for those that hold data."""

    def __init__(self, **options):
        self._password = options.get("requirepass")
        self._options = {"masterauth": self._password, **options} if self._password else options

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def hold_back(self, primary):
        """Let a replica of this primary catch up, then cut it off from later writes, and return it.

        The other servers still reach it, and can promote it. Only its login to the primary is spoilt.
        """
        replica, written = self._replica_of(primary), primary.call("ROLE")[1]
        _wait(lambda: replica.call("ROLE")[4] >= written)
        replica.call("CONFIG", "SET", "masterauth", "not the password")
        replica.call("CLIENT", "KILL", "TYPE", "master")
        return replica

    def let_follow(self, replica):
        """Undo `hold_back()`, in the server's file too, which a promotion rewrites."""
        replica.call("CONFIG", "SET", "masterauth", self._password or "")
        replica.call("CONFIG", "REWRITE")

    def _replica_of(self, primary):
        follows = ["slave", primary.host, primary.port]
        return next(server for server in _running(self.servers) if server.call("ROLE")[:3] == follows)

    def _url(self, scheme, servers):
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        return f"{scheme}://{login}{','.join(server.address for server in servers)}"


class Sentinel(RedisServer):
    # In milliseconds. By default, sentinels take ten seconds to notice a change, and pause for thirty
    # after a stall of two, which a busy test machine can cause. In a failover they poll once a second
    # regardless, so two periods cannot be much shorter: news of a replica is stale after five pings, and
    # a promotion that is not announced within four publish periods is undone.
    _PERIODS = {"INFO-PERIOD": 100, "PING-PERIOD": 500, "ASK-PERIOD": 100, "PUBLISH-PERIOD": 500}
    _TILT = {"TILT-TRIGGER": 600_000}

    def start(self):
        super().start()
        for setting in (self._PERIODS | self._TILT).items():
            self.call("SENTINEL", "DEBUG", *setting)
        return self

    def _arguments(self):
        return ["--sentinel", *super()._arguments()]


class SentinelSet(_Topology):
    """A primary, its replicas and three sentinels.

    `failover()` forces a change of primary. For an unplanned one, kill `primary` and wait for that
    property to change; after starting the old one again, `settle()` waits for it to become a replica.
    After `hold_back()`, a failover loses what was written since.
    """

    name = "guild"

    def __init__(self, replicas=1, down_after_ms=2000, **options):
        super().__init__(**options)
        self._replicas = replicas
        self._down_after_ms = down_after_ms

    @property
    def url(self):
        return f"{self._url('redis+sentinel', self.sentinels)}/{self.name}"

    @property
    def primary(self):
        """The server that the first running sentinel names."""
        return self._primary_for(_running(self.sentinels)[0])

    @property
    def replicas(self):
        primary = self.primary
        return [server for server in self.servers if server is not primary]

    def failover(self, leader=None):
        """Promote a replica, wait until the old primary follows it, and return the new one."""
        old = self.primary
        sentinel = leader or _running(self.sentinels)[0]

        def is_replaced():
            if self._primary_for(sentinel) is not old:
                return True
            # Refused while one is under way, so this repeats only an attempt that was given up.
            sentinel.call("SENTINEL", "FAILOVER", self.name)
            return False

        _wait(is_replaced, ignoring=redis.ResponseError)
        _wait(lambda: self.primary is not old)
        self.settle()
        return self.primary

    def settle(self):
        """Wait until all that is running agrees on the primary, and could fail over again."""
        _wait(self._is_settled, ignoring=(redis.ConnectionError, redis.ResponseError))

    def _start(self):
        config = broker_config("redis.conf", "sentinel/server.conf")
        first = self._stack.enter_context(RedisServer(config, **self._options))
        # In the file and not on the command line, so that a restart keeps the role that Sentinel wrote.
        config += f"\nreplicaof {first.host} {first.port}"
        replicas = [
            self._stack.enter_context(RedisServer(config, **self._options)) for _ in range(self._replicas)
        ]
        self.servers = [first, *replicas]

        config = broker_config("sentinel/sentinel.conf").replace(f"{HOST} 6379", f"{HOST} {first.port}")
        assert f"monitor {self.name} {HOST} {first.port} " in config
        config += f"sentinel down-after-milliseconds {self.name} {self._down_after_ms}\n"
        config += f"sentinel failover-timeout {self.name} 3000\n"
        if self._password:
            config += f'sentinel auth-pass {self.name} "{self._password}"\n'
        self.sentinels = [self._stack.enter_context(Sentinel(config)) for _ in range(3)]
        self.settle()

    def _primary_for(self, sentinel):
        _, port = sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.name)
        return next(server for server in self.servers if server.port == int(port))

    def _is_settled(self):
        primary = self.primary
        replicas = [server for server in _running(self.servers) if server is not primary]
        assert primary.call("ROLE")[0] == "master"
        for replica in replicas:
            assert replica.call("ROLE")[:4] == ["slave", primary.host, primary.port, "connected"]
        assert _writes_reach(primary, len(replicas))
        for sentinel in _running(self.sentinels):
            view = sentinel.call("SENTINEL", "MASTER", self.name)
            assert (int(view["port"]), view["flags"]) == (primary.port, "master")
            assert int(view["num-other-sentinels"]) == len(self.sentinels) - 1
            known = sentinel.call("SENTINEL", "REPLICAS", self.name)
            linked = {int(each["port"]) for each in known if each["master-link-status"] == "ok"}
            assert linked >= {replica.port for replica in replicas}
        return True


class Cluster(_Topology):
    """Primaries that share the slots evenly.

    A shard can fail over once `add_replica()` has given it a replica. `failover()` is the planned way. For
    an unplanned one, kill the `owner()`; after starting it again, `settle()` waits for it to follow.
    """

    def __init__(self, shards=3, **options):
        super().__init__(**options)
        self._shards = shards

    @property
    def url(self):
        return self._url("redis+cluster", self.nodes)

    def client(self, **options):
        return redis.RedisCluster(HOST, self.nodes[0].port, password=self._password, **options)

    def owner(self, key):
        """The node that serves this key's slot."""
        return self._owner_for(_running(self.nodes)[0], key_slot(key.encode()))

    def begin_move(self, key, target=None):
        """Start moving this key's slot, with all its keys still on the old node."""
        source = self.owner(key)
        target = target or next(node for node in self.primaries if node is not source)
        return SlotMove(self, key_slot(key.encode()), source, target)

    @property
    def primaries(self):
        return [node for node in _running(self.nodes) if node.call("ROLE")[0] == "master"]

    def add_replica(self, key):
        """Start a replica of the node that serves this key, and return it once it could take over."""
        primary, others = self.owner(key), _running(self.nodes)
        replica = self._add_node()
        for other in others:
            replica.call("CLUSTER", "MEET", other.host, other.port, other.options["cluster_port"])
        primary_id = primary.call("CLUSTER", "MYID")
        _wait(lambda: replica.call("CLUSTER", "REPLICATE", primary_id), ignoring=redis.ResponseError)
        self.settle()
        return replica

    def failover(self, key, *how):
        """Have a replica take this key's shard over, as with FORCE or TAKEOVER if given, and return it."""
        replica, slot = self._replica_of(self.owner(key)), key_slot(key.encode())
        asked_at = -math.inf

        def is_promoted():
            nonlocal asked_at
            if replica.call("ROLE")[0] == "master":
                return True
            # A replica that gets no votes, as happens soon after another election, gives up in silence.
            if monotonic() - asked_at > _MANUAL_FAILOVER_SECONDS:
                replica.call("CLUSTER", "FAILOVER", *how)
                asked_at = monotonic()
            return False

        _wait(is_promoted, ignoring=redis.ResponseError)
        # A replica that won an election a moment ago can win again by the old votes, with an old epoch.
        replica.call("CLUSTER", "BUMPEPOCH")
        _wait(lambda: all(self._owner_for(node, slot) is replica for node in _running(self.nodes)))
        self.settle()
        return replica

    def settle(self):
        """Wait until every running replica is in step, and is known as a replica to every node."""
        _wait(self._is_settled, ignoring=(redis.ConnectionError, redis.ResponseError))

    def _is_settled(self):
        nodes = _running(self.nodes)
        for replica in nodes:
            role = replica.call("ROLE")
            if role[0] == "master":
                continue
            assert role[3] == "connected"
            primary = next(node for node in self.nodes if node.port == role[2])
            assert _writes_reach(primary, 1)
            ids = [node.call("CLUSTER", "MYID") for node in (replica, primary)]
            known = re.compile(r"{} \S+ (myself,)?slave\S* {} .* connected".format(*ids))
            assert all(known.search(node.call("CLUSTER", "NODES")) for node in nodes)
        # A node that takes a slot or a shard without a vote must know the latest epoch, to outbid it.
        epochs = {re.search(r"current_epoch:(\d+)", node.call("CLUSTER", "INFO"))[1] for node in nodes}
        return len(epochs) == 1 and all(map(self._is_ready, nodes))

    def _add_node(self):
        node = RedisServer(broker_config("redis.conf", "cluster/node.conf"), **self._options)
        node.options["cluster_port"] = node.reserve_port()
        self.nodes.append(self._stack.enter_context(node))
        return node

    def _start(self):
        self.nodes = self.servers = []
        for index in range(self._shards):
            node = self._add_node()
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // self._shards for n in (index, index + 1))
            node.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node, other in combinations(self.nodes, 2):
            node.call("CLUSTER", "MEET", other.host, other.port, other.options["cluster_port"])
        _wait(lambda: all(self._is_ready(node) for node in self.nodes))

    def _is_ready(self, node):
        wanted = {"cluster_state:ok", f"cluster_slots_ok:{REDIS_CLUSTER_HASH_SLOTS}"}
        return wanted <= set(node.call("CLUSTER", "INFO").split())

    def _owner_for(self, node, slot):
        ranges = node.call("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)


class SlotMove:
    """A slot on its way. Between `move_keys()` and `finish()`, clients meet ASK and TRYAGAIN."""

    def __init__(self, cluster, slot, source, target):
        self._cluster = cluster
        self.slot, self.source, self.target = slot, source, target
        self._ids = {node: node.call("CLUSTER", "MYID") for node in (source, target)}
        self.begin()

    def begin(self):
        """Start the move, or start it again after `abandon()`."""
        self.target.call("CLUSTER", "SETSLOT", self.slot, "IMPORTING", self._ids[self.source])
        self.source.call("CLUSTER", "SETSLOT", self.slot, "MIGRATING", self._ids[self.target])

    def move_keys(self, count=1):
        """Move up to `count` keys, and return their names."""
        keys = self.source.call("CLUSTER", "GETKEYSINSLOT", self.slot, count)
        if keys:
            password = self.target.options.get("requirepass")
            login = ("AUTH", password) if password else ()
            self.source.call("MIGRATE", HOST, self.target.port, "", 0, 30_000, *login, "KEYS", *keys)
        return keys

    def abandon(self):
        """Call off a move that has moved no key yet."""
        for node in (self.source, self.target):
            node.call("CLUSTER", "SETSLOT", self.slot, "STABLE")

    def finish(self):
        """Move the remaining keys, hand the slot over, and wait until every node knows."""
        while self.move_keys(1000):
            pass
        nodes = _running(self._cluster.nodes)
        # The target goes first, or the two would redirect clients to each other.
        for node in dict.fromkeys([self.target, self.source, *self._cluster.primaries]):
            node.call("CLUSTER", "SETSLOT", self.slot, "NODE", self._ids[self.target])
        _wait(lambda: all(self._cluster._owner_for(node, self.slot) is self.target for node in nodes))


def _writes_reach(primary, replicas):
    """After a full copy, a replica calls itself connected for up to a second before writes reach it."""
    with primary.client(single_connection_client=True) as client:
        client.function_flush()  # A write that needs no key, so any node of a Cluster takes it.
        return client.wait(replicas, 100) >= replicas


def _running(servers):
    return [server for server in servers if server.running]


def _wait(condition, ignoring=()):
    return wait_until(condition, _SETTLE_SECONDS, ignoring=ignoring, interval=0.05)

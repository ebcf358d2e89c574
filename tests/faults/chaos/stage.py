"""The servers, links and worker processes of one run."""

import asyncio
import io
import itertools
import json
from contextlib import ExitStack, contextmanager, redirect_stderr

from guild.streams.keys import Keys
from tests.support.processes import GuildProcess
from tests.support.relay import Relay
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster, SentinelSet, broker_config
from tests.support.waiting import eventually

KEYS = Keys("chaos")
LEASE = 0.6
WORKERS = ("worker-1", "worker-2", "worker-3")
VISITOR, CLIENT = "visitor", "client"

_SETTINGS = {
    "lease": LEASE,
    "grace": 2,
    "redis_timeout": 1,
    "send_timeout": 1,
    "retry_delay": 0.01,
    "partitions": 6,
    "max_loaded_waiting": 1,  # Most handlers that wait leave memory, and some stay.
    "idempotency_ttl": 120,  # Or each slot move and restart would have more keys to carry than the last.
}

# Only the run starts failovers, here and under Sentinel, so that it knows which sends they may lose.
# The node timeout is short because a replica stands for election only once in four of them.
_CLUSTER = {
    "cluster_replica_no_failover": True,
    "cluster_allow_replica_migration": False,
    "cluster_node_timeout": 1000,
}


def _brief(line):
    """A log line with only the end of its traceback, which names the error."""
    return {**line, "exception": line.get("exception", "")[-600:]}


class Stage(ExitStack):
    """With a single server, each worker and the client reach it through a relay of their own."""

    def __init__(self, plan, folder):
        super().__init__()
        self.plan = plan
        self.file = folder / "chaos.json"
        self.servers = None
        self.workers = {}
        self.relays = {}
        self.problems = []
        self.failovers = 0
        """Rises as one to a lagging replica begins and as it ends, so it is odd during one."""
        self.serving = set()
        """The seats whose workers are ready, and have not been told to go."""
        count = 3 if plan.family == "shards" else 1
        self.shards = [Keys("chaos", shard, count) for shard in range(count)]
        self.aim = self.shards[0]
        """The keys of the shard whose server the faults strike."""
        self._folder = folder

    def open(self):
        family, account = self.plan.family, {"class_name": "tests.faults.chaos.accounts.Account"}
        settings = {
            "wait_replicas": int(self.plan.waits_for_replicas),
            # Elsewhere workers die all the time, and no message is to blame.
            "max_crashes": 1 if family == "restarts" else 1000,
        }
        guild = {
            "id": "chaos",
            "shards": len(self.shards),
            "settings": _SETTINGS | settings,
            "agents": [{"id": "account", **account}, {"id": "savings", "topics": ["deposits"], **account}],
        }
        self.file.write_text(json.dumps(guild))
        if family in ("single", "restarts"):
            self.servers = self.enter_context(RedisServer(broker_config("redis.conf")))
            self.relays = {
                seat: self.enter_context(Relay(self.servers)) for seat in (*WORKERS, VISITOR, CLIENT)
            }
        elif family == "cluster":
            self.servers = cluster = self.enter_context(Cluster(**_CLUSTER))
            # The slot moves between two shards that each have a replica. The third is there to vote.
            home = cluster.add_replica(KEYS.prefix).call("ROLE")[2]
            cluster.add_replica(
                next(key for key in map(str, itertools.count()) if cluster.owner(key).port != home)
            )
        elif family == "shards":
            self.servers = cluster = self.enter_context(Cluster(**_CLUSTER))
            for keys in self.shards:
                cluster.add_replica(keys.prefix)
        else:
            self.servers = self.enter_context(SentinelSet(down_after_ms=60_000))
        self.callback(self.dismiss_all)

    def url(self, seat):
        return self.relays.get(seat, self.servers).url

    @property
    def primary(self):
        return self._primary_of(self.aim)

    @property
    def is_cluster(self):
        return isinstance(self.servers, Cluster)

    def _primary_of(self, keys):
        if self.is_cluster:
            return self.servers.owner(keys.prefix)
        return self.servers.primary if isinstance(self.servers, SentinelSet) else self.servers

    @property
    def other_shard(self):
        """The primary that has a replica and does not serve the shard that is aimed at."""
        owner = self.primary
        return next(node for node in self.servers.primaries if node is not owner and node.call("ROLE")[2])

    @contextmanager
    def failing_over(self):
        self.failovers += 1
        yield
        self.failovers += 1

    def may_have_lost_writes(self, since):
        """`since` is an earlier value of `failovers`."""
        return not self.plan.waits_for_replicas and (since % 2 == 1 or since != self.failovers)

    async def start(self, seat):
        """Return once a new worker is ready. One that cannot reach Redis at its start ends, as it should."""
        while True:
            self.workers[seat] = worker = GuildProcess.worker(
                self.file, url=self.url(seat), cwd=self.plan.product, ready=False
            )
            await eventually(lambda w=worker: not w.alive or w.logs("Worker ready"), 120, interval=0.05)
            if worker.logs("Worker ready"):
                self.serving.add(seat)
                return
            assert "Redis at " in worker.stderr, f"{seat} did not start:\n{worker.stderr}"
            self.dismiss(seat, may_have_ended=True)

    def dismiss(self, seat, *, may_have_ended=False):
        """Kill a worker, keep its log, and note whatever is wrong in it."""
        worker = self.workers.pop(seat)
        self.serving.discard(seat)
        if not (worker.alive or may_have_ended):
            self.problems.append(f"worker: {seat} ended by itself: {worker.stderr.splitlines()[-1]}")
        for line in worker.logs():
            if line["level"] == "error" and not self.is_expected(line):
                self.problems.append(f"worker: {seat} logged {_brief(line)}")
        with (self._folder / f"{seat}.log").open("a") as log:
            log.write(f"--- process {worker.pid}\n{worker.stderr}")
        with redirect_stderr(io.StringIO()):
            worker.close()

    def is_expected(self, line):
        """Whether an error in a worker's log is part of the play."""
        return "Stumble" in str(line)

    def dismiss_all(self):
        for seat in list(self.workers):
            self.dismiss(seat, may_have_ended=seat not in self.serving)

    async def backlog_of(self, worker_id):
        """The unfinished messages in the partitions that a worker holds."""
        leases = await self.call("HGETALL", KEYS.leases)
        held = [field.split(":") for field, lease in leases.items() if worker_id in lease]
        return sum([await self.call("XLEN", KEYS.inbox(*partition)) for partition in held])

    async def handled(self):
        counts = await self.in_each_shard(lambda keys: ("HMGET", keys.counts, "account:ok", "savings:ok"))
        return sum(int(count or 0) for count in counts)

    async def call(self, *command):
        return await asyncio.to_thread(lambda: self.primary.call(*command))

    async def in_each_shard(self, command):
        """The items of all replies. `command` gets a shard's keys."""
        return await asyncio.to_thread(
            lambda: [item for keys in self.shards for item in self._primary_of(keys).call(*command(keys))]
        )

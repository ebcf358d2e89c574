"""The servers, links and worker processes of one run."""

import asyncio
import io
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
    "max_crashes": 1000,  # Workers die all the time here, and no message is to blame.
}


class Stage(ExitStack):
    """With a single server, each worker and the client reach it through a relay of their own."""

    def __init__(self, plan, folder):
        super().__init__()
        self.plan = plan
        self.file = folder / "chaos.json"
        self.workers = {}
        self.relays = {}
        self.problems = []
        self.failovers = 0
        """Rises as one begins and as it ends, so it is odd during one."""
        self._folder = folder

    def open(self):
        topology, account = self.plan.topology, {"class_name": "tests.faults.chaos.accounts.Account"}
        guild = {
            "id": "chaos",
            "settings": {**_SETTINGS, "wait_replicas": int(topology == "sentinel-wait")},
            "agents": [{"id": "account", **account}, {"id": "savings", "topics": ["deposits"], **account}],
        }
        self.file.write_text(json.dumps(guild))
        if topology == "single":
            self.servers = self.enter_context(RedisServer(broker_config("redis.conf")))
            self.relays = {
                seat: self.enter_context(Relay(self.servers)) for seat in (*WORKERS, VISITOR, CLIENT)
            }
        elif topology == "cluster":
            self.servers = self.enter_context(Cluster())
        else:
            # Only the run starts failovers, so that it knows which sends they may lose.
            self.servers = self.enter_context(SentinelSet(down_after_ms=60_000))
        self.callback(lambda: [self.dismiss(seat) for seat in list(self.workers)])

    def url(self, seat):
        return self.relays.get(seat, self.servers).url

    @property
    def primary(self):
        if isinstance(self.servers, Cluster):
            return self.servers.owner(KEYS.prefix)
        return self.servers.primary if isinstance(self.servers, SentinelSet) else self.servers

    @contextmanager
    def failing_over(self):
        self.failovers += 1
        yield
        self.failovers += 1

    def may_have_lost_writes(self, since):
        """`since` is an earlier value of `failovers`."""
        return self.plan.topology == "sentinel" and (since % 2 == 1 or since != self.failovers)

    async def start(self, seat):
        """Return once a new worker is ready. One that cannot reach Redis at its start ends, as it should."""
        while True:
            self.workers[seat] = worker = GuildProcess.worker(
                self.file, url=self.url(seat), cwd=self.plan.product, ready=False
            )
            await eventually(lambda w=worker: not w.alive or w.logs("Worker ready"), 120, interval=0.05)
            if worker.logs("Worker ready"):
                return
            assert "Redis at " in worker.stderr, f"{seat} did not start:\n{worker.stderr}"
            self.dismiss(seat, may_have_ended=True)

    def dismiss(self, seat, *, may_have_ended=False):
        """Kill a worker, keep its log, and note whatever is wrong in it."""
        worker = self.workers.pop(seat)
        if not (worker.alive or may_have_ended):
            self.problems.append(f"worker: {seat} ended by itself: {worker.stderr[-1500:]}")
        for line in worker.logs():
            if line["level"] == "error" and "Stumble" not in str(line):
                self.problems.append(f"worker: {seat} logged {str(line)[:1500]}")
        with (self._folder / f"{seat}.log").open("a") as log:
            log.write(f"--- process {worker.pid}\n{worker.stderr}")
        with redirect_stderr(io.StringIO()):
            worker.close()

    async def backlog_of(self, worker_id):
        """The unfinished messages in the partitions that a worker holds."""
        leases = await self.call("HGETALL", KEYS.leases)
        held = [field.split(":") for field, lease in leases.items() if worker_id in lease]
        return sum([await self.call("XLEN", KEYS.inbox(*partition)) for partition in held])

    async def call(self, *command):
        return await asyncio.to_thread(lambda: self.primary.call(*command))

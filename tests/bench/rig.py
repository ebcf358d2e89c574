"""Runs one workload for one contender on one server, checks its results, and returns its figures."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.bench import peer_servers
from tests.bench.workload import KEYS
from tests.support.processes import ROOT, GuildProcess, environment

PREFIX = "guild:{bench}:"
CONTENDER = "tests.bench.contender."
PROXY = {"id": "proxy", "class_name": "guild.UserProxyAgent", "properties": {"default_target": "main"}}


class Rig:
    def __init__(self, server, folder, peers_python=None, seconds=None, scale=1.0):
        """`seconds` is how long asks are timed for, and `scale` multiplies the size of every backlog."""
        self.server = server
        self.redis = server.client(socket_timeout=300)
        self.file = Path(folder, "bench.json")
        self.peers_python = peers_python
        self.seconds = seconds
        self.scale = scale

    # Guild

    def guild_relay(self, count, keys=KEYS, agent=CONTENDER + "Relay", code=ROOT, **fields):
        """`code` is the folder whose `guild` package the worker runs."""
        count = int(count * self.scale)
        self.declare(agent, **fields)
        self.fill(count, keys)
        with GuildProcess.worker(self.file, url=self.server.url, cwd=code, ready=False) as worker:
            figures = self._drain(
                lambda: int(self.redis.hget(PREFIX + "counts", "main:ok") or 0), count, worker
            )
            if "command" not in fields:
                figures["worker_us"] = handling_seconds(worker) / count * 1e6
            figures["mb"] = memory_mb(worker.pid, "VmHWM")
        states = [
            json.loads(state)
            for key in self.redis.keys(PREFIX + "state:*")
            for state in self.redis.hvals(key)
        ]
        totals = [len(states), *(sum(state[field] for state in states) for field in ("count", "total"))]
        assert totals == [min(keys, count), count, sum(range(count))], totals
        assert self.redis.xlen(PREFIX + "topic:out") == min(count, 10_000)
        return figures

    def guild_ask(self, in_flight, agents=1):
        with self._clerks(agents):
            return self._guild_role("ask", in_flight, self.seconds)

    def guild_ask_each(self, agents):
        with self._clerks(agents):
            return self._guild_role("ask_each", agents, self.seconds)

    def guild_workflows(self):
        wanted = {"appendonly": "yes", "appendfsync": "always"}
        assert self.server.call("CONFIG", "GET", *wanted) == wanted
        self.declare(CONTENDER + "Fulfiller")
        with GuildProcess.worker(self.file, url=self.server.url):
            return self._guild_role("run_workflows", self.seconds * 2)

    def guild_turns(self):
        self.declare(CONTENDER + "Chatter", [PROXY])
        with GuildProcess.worker(self.file, url=self.server.url):
            return self._guild_role("chat", self.seconds)

    def guild_turn_cost(self, count, code):
        """The worker's CPU time per turn, for users whose histories are full."""
        each, users = 10, max(int(count * self.scale) // 10, 1)
        self.declare(CONTENDER + "Chatter", [PROXY])
        with GuildProcess.worker(self.file, url=self.server.url, cwd=code) as worker:
            self._guild_role("take_turns", 5, users)
            before = cpu_seconds(worker.pid)
            self._guild_role("take_turns", each, users)
            return {"worker_us": (cpu_seconds(worker.pid) - before) / (each * users) * 1e6}

    def guild_idle(self):
        self.declare(CONTENDER + "Clerk")
        started = time.perf_counter()
        with GuildProcess.worker(self.file, url=self.server.url) as worker:
            return self._idle(worker.pid, time.perf_counter() - started)

    def declare(self, agent, others=(), shards=1, **fields):
        """Empty the server, and write the file of a guild whose agent `main` has this class."""
        self.redis.flushdb()
        spec = {"id": "bench", "agents": [{"id": "main", "class_name": agent, **fields}, *others]}
        self.file.write_text(json.dumps(spec | {"shards": shards} if shards > 1 else spec))

    def fill(self, count, keys, shards=1):
        """A backlog is sent once. Later rounds get a copy, which waits in another database meanwhile."""
        with self.server.client(db=1, socket_timeout=300) as store:
            tag = f"{count}/{keys}/{shards}/".encode()
            if not (kept := store.keys(tag + b"*")):
                self.send_backlog(count, keys)
                for key in self.redis.keys("guild:*:inbox:*"):
                    self.redis.copy(key, tag + key, destination_db=1)
            for key in kept:
                store.execute_command("COPY", key, key.removeprefix(tag), "DB", 0)

    def send_backlog(self, count, keys, clients=2):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda part: self._guild_role("fill", count, keys, part, clients), range(clients)))

    def _clerks(self, agents):
        clerk = CONTENDER + "Clerk"
        self.declare(clerk, [{"id": f"other{n}", "class_name": clerk} for n in range(agents - 1)])
        return GuildProcess.worker(self.file, url=self.server.url)

    def _guild_role(self, role, *arguments):
        return _result(
            [sys.executable, "-m", "tests.bench.contender", role, self.server.url, self.file, *arguments]
        )

    # The peers

    def peer_relay(self, peer, count, mode="relay"):
        count = int(count * self.scale)
        self.redis.flushdb()
        _result(self._peer(f"{peer}_fill", count))
        with self._serving(peer, mode, wait=False) as process:
            figures = self._drain(lambda: self.redis.xlen("out"), count, process)
        assert self.redis.xlen("out") == count
        return figures

    def peer_ask(self, peer, in_flight):
        self.redis.flushdb()
        if peer == "autogen":
            return _result(self._peer("autogen_ask", in_flight, self.seconds))
        with self._serving(peer, "answer"):
            return _result(self._peer(f"{peer}_ask", in_flight, self.seconds))

    def peer_idle(self, peer):
        self.redis.flushdb()
        started = time.perf_counter()
        with self._serving(peer, "answer") as process:
            return self._idle(process.pid, time.perf_counter() - started)

    def dbos_workflows(self):
        with peer_servers.postgres() as url:
            return _result([self.peers_python, "-m", "tests.bench.dbos_peer", url, self.seconds * 2])

    def temporal_workflows(self, kind):
        with peer_servers.temporal() as address:
            module = "tests.bench.temporal_peer"
            return _result([self.peers_python, "-m", module, address, kind, self.seconds * 2])

    def _peer(self, role, *arguments):
        return [self.peers_python, "-m", "tests.bench.peers", role, self.server.url, *arguments]

    @contextmanager
    def _serving(self, peer, mode, wait=True):
        command = self._peer(f"{peer}_serve", mode)
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
            try:
                assert not wait or process.stdout.readline() == b"ready\n"
                yield process
            finally:
                process.kill()

    # Measuring

    def _drain(self, done, count, process):
        """From the first result seen in Redis to the last, so no contender's start-up counts."""
        deadline, first = time.perf_counter() + 900, None
        while True:
            sample = done(), time.perf_counter()
            if sample[0] and not first:
                first, cpu, own_cpu = sample, redis_cpu_seconds(self.redis), cpu_seconds(process.pid)
                children = {pid: cpu_seconds(pid) for pid in _children(process.pid)}
            if sample[0] >= count:
                handled = sample[0] - first[0]
                assert handled, "The backlog is too small to time."
                return {
                    "rate": handled / (sample[1] - first[1]),
                    "redis_us": (redis_cpu_seconds(self.redis) - cpu) / handled * 1e6,
                    "worker_us": (cpu_seconds(process.pid) - own_cpu) / handled * 1e6,
                    "children_us": sum(cpu_seconds(pid) - children[pid] for pid in children) / handled * 1e6,
                }
            assert sample[1] < deadline and getattr(process, "popen", process).poll() is None, (
                "It has stalled."
            )
            time.sleep(0.01)

    def _idle(self, pid, start_time):
        time.sleep(1)
        before, started = cpu_seconds(pid), time.perf_counter()
        time.sleep(self.seconds * 4)
        cpu = (cpu_seconds(pid) - before) / (time.perf_counter() - started)
        return {"mb": memory_mb(pid, "VmRSS"), "cpu": cpu * 100, "start": start_time}


def _result(command):
    output = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, check=True, cwd=ROOT, env=environment()
    )
    return json.loads(output.stdout or "null")


def _children(pid):
    return map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())


def memory_mb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def cpu_seconds(pid):
    """By the clock that `clock_getcpuclockid` gives, since /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def handling_seconds(worker):
    """Its CPU time since its first handler began. By its first result, it has begun on thousands more."""
    return cpu_seconds(worker.pid) - float(worker.stdout)


def redis_cpu_seconds(client):
    info = client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]

"""Runs one workload for one contender on one server, checks its results, and returns its figures."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.bench.workload import KEYS
from tests.support.processes import ROOT, GuildProcess, environment

PREFIX = "guild:{bench}:"
PROXY = {"id": "proxy", "class_name": "guild.UserProxyAgent", "properties": {"default_target": "main"}}


class Rig:
    def __init__(self, server, folder, peers_python=None, seconds=None):
        self.server = server
        self.redis = server.client(socket_timeout=300)
        self.file = Path(folder, "bench.json")
        self.peers_python = peers_python
        self.seconds = seconds

    # Guild

    def guild_relay(self, count, keys=KEYS, agent="Relay", code=ROOT, **fields):
        """`code` is the folder whose `guild` package the worker runs."""
        self._declare(agent, **fields)
        self._fill(count, keys)
        with GuildProcess.worker(self.file, url=self.server.url, cwd=code, ready=False) as worker:
            figures = self._drain(
                lambda: int(self.redis.hget(PREFIX + "counts", "main:ok") or 0), count, worker
            )
            figures["mb"] = memory_mb(worker.pid, "VmHWM")
        states = [
            json.loads(state)
            for key in self.redis.keys(PREFIX + "state:*")
            for state in self.redis.hvals(key)
        ]
        totals = [len(states), *(sum(state[field] for state in states) for field in ("count", "total"))]
        assert totals == [keys, count, sum(range(count))], totals
        assert self.redis.xlen(PREFIX + "topic:out") == min(count, 10_000)
        return figures

    def guild_ask(self, in_flight, agents=1):
        others = [{"id": f"other{n}", "class_name": "tests.bench.contender.Clerk"} for n in range(agents - 1)]
        self._declare("Clerk", others)
        with GuildProcess.worker(self.file, url=self.server.url):
            return self._guild_role("ask", in_flight, self.seconds)

    def guild_turns(self):
        self._declare("Chatter", [PROXY])
        with GuildProcess.worker(self.file, url=self.server.url):
            return self._guild_role("chat", self.seconds)

    def guild_turn_cost(self, count, code):
        """The worker's CPU time per turn, for users whose histories are full."""
        each, users = 10, max(count // 10, 1)
        self._declare("Chatter", [PROXY])
        with GuildProcess.worker(self.file, url=self.server.url, cwd=code) as worker:
            self._guild_role("take_turns", 5, users)
            before = cpu_seconds(worker.pid)
            self._guild_role("take_turns", each, users)
            return {"worker_us": (cpu_seconds(worker.pid) - before) / (each * users) * 1e6}

    def guild_idle(self):
        self._declare("Clerk")
        started = time.perf_counter()
        with GuildProcess.worker(self.file, url=self.server.url) as worker:
            return self._idle(worker.pid, time.perf_counter() - started)

    def _declare(self, agent, others=(), **fields):
        self.redis.flushdb()
        main = {"id": "main", "class_name": f"tests.bench.contender.{agent}", **fields}
        self.file.write_text(json.dumps({"id": "bench", "agents": [main, *others]}))

    def _fill(self, count, keys):
        """A backlog is sent once. Later rounds get a copy, which waits in another database meanwhile."""
        with self.server.client(db=1, socket_timeout=300) as store:
            tag = f"{count}/{keys}/".encode()
            if not (kept := store.keys(tag + b"*")):
                self._guild_role("fill", count, keys)
                for key in self.redis.keys(PREFIX + "inbox:*"):
                    self.redis.copy(key, tag + key, destination_db=1)
            for key in kept:
                store.execute_command("COPY", key, key.removeprefix(tag), "DB", 0)

    def _guild_role(self, role, *arguments):
        return _result(
            [sys.executable, "-m", "tests.bench.contender", role, self.server.url, self.file, *arguments]
        )

    # The peers

    def peer_relay(self, peer, count):
        self.redis.flushdb()
        _result(self._peer(f"{peer}_fill", count))
        with self._serving(peer, "relay", wait=False) as process:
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
                first, cpu, own_cpu = sample, self._redis_cpu(), cpu_seconds(process.pid)
                children = {pid: cpu_seconds(pid) for pid in _children(process.pid)}
            if sample[0] >= count:
                handled = sample[0] - first[0]
                return {
                    "rate": handled / (sample[1] - first[1]),
                    "redis_us": (self._redis_cpu() - cpu) / handled * 1e6,
                    "worker_us": (cpu_seconds(process.pid) - own_cpu) / handled * 1e6,
                    "children_us": sum(cpu_seconds(pid) - children[pid] for pid in children) / handled * 1e6,
                }
            assert sample[1] < deadline and getattr(process, "popen", process).poll() is None, (
                "It has stalled."
            )
            time.sleep(0.01)

    def _redis_cpu(self):
        info = self.redis.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    def _idle(self, pid, start_time):
        time.sleep(1)
        before, started = cpu_seconds(pid), time.perf_counter()
        time.sleep(self.seconds * 2)
        cpu = (cpu_seconds(pid) - before) / (time.perf_counter() - started)
        return {"mb": memory_mb(pid, "VmRSS"), "cpu": cpu * 100, "start": start_time}


def _result(command):
    output = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, check=True, cwd=ROOT, env=environment()
    )
    return json.loads(output.stdout or "null")


def _children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def memory_mb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

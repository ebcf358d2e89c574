"""Measures how long a lost worker's partitions go unserved: `make bench-takeover`.

The clock runs from the signal until every partition has answered an ask from another process.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import sys
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from time import monotonic

from guild import Guild
from tests.faults.agents.fragile import Where
from tests.faults.scenes import key_in
from tests.support.processes import Processes
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

PARTITIONS = 8
FILE = """
id: takeover
settings: {{lease: {lease}}}
agents:
  - {{id: clerk, class_name: tests.faults.agents.fragile.Clerk, partitions: {partitions}}}
"""


async def serving_pids(guild):
    keys = [key_in(number, PARTITIONS) for number in range(PARTITIONS)]
    return set(await asyncio.gather(*(guild.ask(f"clerk/{key}", Where(), timeout=120) for key in keys)))


async def takeover(file, signal_number, *, supervised):
    async def shared():
        return len(await serving_pids(guild)) == 2

    async def moved():
        return victim not in await serving_pids(guild)

    with RedisServer() as server, redirect_stderr(StringIO()), Processes() as processes:
        if supervised:
            supervisor = processes.start("run", file, "--workers", 2, url=server.url)
            processes.callback(supervisor.stop)
        else:
            processes.workers(2, file, url=server.url)
        async with Guild.connect(file, server.url) as guild:
            await eventually(shared, 120)
            victim = min(await serving_pids(guild))
            await asyncio.sleep(random.random())  # To fall anywhere between two heartbeats.
            started = monotonic()
            os.kill(victim, signal_number)
            await eventually(moved, 120, interval=0)
            return monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--lease", type=float, default=5.0, help="in seconds")
    options, missed = parser.parse_args(), False
    cases = [
        ("SIGKILL", signal.SIGKILL, False, options.lease + 2),
        ("SIGKILL under `guild run`", signal.SIGKILL, True, 1),
        ("SIGTERM", signal.SIGTERM, False, 1),
    ]
    print(f"Two workers, {PARTITIONS} partitions, a lease of {options.lease:g} s, {options.rounds} rounds.\n")
    print("| How the worker goes | Median | Slowest | Promised |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "takeover.yaml")).write_text(
            FILE.format(lease=options.lease, partitions=PARTITIONS)
        )
        for name, number, supervised, promised in cases:
            times = [
                asyncio.run(takeover(file, number, supervised=supervised)) for _ in range(options.rounds)
            ]
            print(
                f"| {name} | {statistics.median(times):.3f} s | {max(times):.3f} s | {promised:g} s |",
                flush=True,
            )
            missed |= max(times) > promised
    sys.exit("A takeover was slower than promised." if missed else 0)


if __name__ == "__main__":
    main()

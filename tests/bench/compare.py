"""`make bench`: Guild and its peers in turn, on one Redis, as medians of several rounds. Linux only."""

import argparse
import os
import platform
import re
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.bench import cpu
from tests.bench.chart import draw
from tests.bench.rig import CONTENDER, Rig
from tests.support.servers import RedisServer

BATCH_KEYS = 16
"""A batch holds one instance's messages, so the batch relay's backlog is spread over few keys."""

# Those that are compared run next to each other, when the machine is likeliest to be equally fast.
IN_MEMORY = {
    "relay: floor": lambda rig: rig.peer_relay("floor", 40_000),
    "relay: Guild": lambda rig: rig.guild_relay(50_000),
    "relay: FastStream": lambda rig: rig.peer_relay("faststream", 3000),
    "batch relay: Guild": lambda rig: rig.guild_relay(
        100_000, BATCH_KEYS, "tests.bench.batch_relay.BatchRelay"
    ),
    "batch relay: FastStream": lambda rig: rig.peer_relay("faststream", 15_000, "batch"),
    "turns: Guild": lambda rig: rig.guild_turns(),
    "ask: Guild": lambda rig: rig.guild_ask(1),
    "ask: Guild, 50 agents": lambda rig: rig.guild_ask(1, agents=50),
    "ask: FastStream": lambda rig: rig.peer_ask("faststream", 1),
    "ask: floor": lambda rig: rig.peer_ask("floor", 1),
    "ask: AutoGen": lambda rig: rig.peer_ask("autogen", 1),
    "spread asks: 10 agents": lambda rig: rig.guild_ask_each(10),
    "spread asks: 500 agents": lambda rig: rig.guild_ask_each(500),
    "64 asks: Guild": lambda rig: rig.guild_ask(64),
    "64 asks: FastStream": lambda rig: rig.peer_ask("faststream", 64),
    "64 asks: AutoGen": lambda rig: rig.peer_ask("autogen", 64),
}

# What takes long, hardly varies or has no target runs once, and not in every round.
ONCE = {
    "100 ms handlers: Guild": lambda rig: rig.guild_relay(
        30_000, agent=CONTENDER + "Sleeper", concurrency=1000
    ),
    "idle: Guild": lambda rig: rig.guild_idle(),
    "idle: FastStream": lambda rig: rig.peer_idle("faststream"),
    "scale: 100,000": lambda rig: rig.guild_relay(100_000, keys=100_000),
    "scale: 1,000,000": lambda rig: rig.guild_relay(1_000_000, keys=1_000_000),
}
SHORT, LONG = "scale: 100,000", "scale: 1,000,000"

# Every write is synced to disk before it is acknowledged.
DURABLE = {
    "workflows: Guild": lambda rig: rig.guild_workflows(),
    "workflows: DBOS": lambda rig: rig.dbos_workflows(),
}
DURABLE_ONCE = {
    "workflows: Temporal": lambda rig: rig.temporal_workflows("activities"),
    "workflows: Temporal, local": lambda rig: rig.temporal_workflows("local"),
    "fsync relay: Guild": lambda rig: rig.guild_relay(50_000),
    "fsync ask: Guild": lambda rig: rig.guild_ask(1),
}

GROUPS = IN_MEMORY, ONCE, DURABLE, DURABLE_ONCE
WORKLOADS = {name: run for group in GROUPS for name, run in group.items()}

# What is compared, the figure and what it is divided by, and the bound on the result, if it has one.
TARGETS = [
    ("Relay, against FastStream", "rate", "relay: Guild", "relay: FastStream", ">=", 12),
    ("Relay, against the floor", "rate", "relay: Guild", "relay: floor", ">=", 0.5),
    ("Batch relay, against FastStream's relay", "rate", "batch relay: Guild", "relay: FastStream", ">=", 25),
    ("Batch relay, against FastStream's", "rate", "batch relay: Guild", "batch relay: FastStream", "", None),
    ("Workflows, against DBOS", "rate", "workflows: Guild", "workflows: DBOS", ">=", 15),
    ("Workflows, against Temporal", "rate", "workflows: Guild", "workflows: Temporal", "", None),
    (
        "Workflows, against local activities",
        "rate",
        "workflows: Guild",
        "workflows: Temporal, local",
        "",
        None,
    ),
    ("One ask's time, against FastStream", "ms", "ask: Guild", "ask: FastStream", "<=", 0.6),
    ("64 asks, against FastStream", "rate", "64 asks: Guild", "64 asks: FastStream", ">=", 10),
    ("64 asks, against AutoGen", "rate", "64 asks: Guild", "64 asks: AutoGen", ">=", 1),
    ("One ask's time, 50 agents against 1", "ms", "ask: Guild, 50 agents", "ask: Guild", "<=", 1.5),
    ("Spread asks' time, 500 against 10", "ms", "spread asks: 500 agents", "spread asks: 10 agents", "<=", 2),
    ("Turns, against FastStream's relay", "rate", "turns: Guild", "relay: FastStream", ">=", 1.5),
    ("Rate at 1,000,000, against 100,000", "rate", "scale: 1,000,000", "scale: 100,000", ">=", 0.8),
    ("Worker's peak MB at 1,000,000", "mb", "scale: 1,000,000", 1, "<=", 300),
    ("Idle worker's MB", "mb", "idle: Guild", 1, "<=", 70),
    ("Idle worker's % of a core", "cpu", "idle: Guild", 1, "<=", 1),
]

UNITS = {
    "rate": ("/s", ",.0f"),
    "ms": (" ms", ".2f"),
    "mb": (" MB", ".0f"),
    "redis_us": (" µs of Redis", ".1f"),
    "worker_us": (" µs of the worker", ".1f"),
    "cpu": ("% of a core", ".2f"),
    "start": (" s to start", ".2f"),
}


def measure(server, options):
    """Each round runs every workload once, so that a slow minute on the machine hits all contenders.

    Returns the samples, and the names of the workloads that failed. One that fails does not end the run.
    """
    samples, failed = defaultdict(lambda: defaultdict(list)), set()
    in_memory, once, durable, durable_once = (
        [name for name in group if re.search(options.only, name)] for group in GROUPS
    )
    if LONG in once and SHORT in once:
        once.append(SHORT)  # on both sides of the run that is ten times as long

    def run(names):
        for name in (name for name in names if name not in failed):
            try:
                figures = {figure: value for figure, value in WORKLOADS[name](rig).items() if figure in UNITS}
            except Exception:
                traceback.print_exc()
                failed.add(name)
                continue
            print(f"{name}: {spread({k: [v] for k, v in figures.items()})}", file=sys.stderr)
            for figure, value in figures.items():
                samples[name][figure].append(value)

    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(server, folder, options.peers, options.seconds, options.scale)
        run(in_memory * options.rounds + once)
        server.call("FLUSHALL")
        server.call("CONFIG", "SET", "appendonly", "yes", "appendfsync", "always")
        run(durable * options.rounds + durable_once)
    return {name: figures for name, figures in samples.items() if name not in failed}, failed


def spread(figures):
    parts = []
    for figure, values in figures.items():
        unit, form = UNITS[figure]
        ends = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
        parts.append(f"{statistics.median(values):{form}}{unit}{ends}")
    return "; ".join(parts)


def judge(medians):
    """Print the table of targets, and return whether all of those measured were met."""
    all_met = True
    print("\n| Comparison | Measured | Target | Met |\n|---|---|---|---|")
    for title, figure, name, other, relation, bound in TARGETS:
        if name in medians and (other in medians or not isinstance(other, str)):
            value = medians[name][figure] / (medians[other][figure] if isinstance(other, str) else other)
            met = bound is None or (value >= bound if relation == ">=" else value <= bound)
            all_met &= met
            verdict = f"{relation} {bound} | {'yes' if met else 'NO'}" if bound else "none | "
            print(f"| {title} | {value:.2f} | {verdict} |")
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=1.5, help="to time asks for; workflows get twice that"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every backlog")
    parser.add_argument("--pairs", type=int, default=5, help="of runs against the release")
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()
    if not any(re.search(options.only, name) for name in WORKLOADS | cpu.WORKLOADS):
        parser.error(f"--only matches none of: {'; '.join(WORKLOADS | cpu.WORKLOADS)}")

    with RedisServer() as server:
        with server.client() as redis:
            redis_version = redis.info("server")["redis_version"]
        samples, failed = measure(server, options)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"\n{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}")
    print(f"Python {platform.python_version()}, Redis {redis_version}, redis-py {version('redis')}")
    print("\n| Workload | Runs | Median (lowest to highest) |\n|---|---|---|")
    for name, figures in samples.items():
        print(f"| {name} | {max(map(len, figures.values()))} | {spread(figures)} |")
    for name in sorted(failed):
        print(f"| {name} | | FAILED |")
    medians = {
        name: {k: statistics.median(v) for k, v in figures.items()} for name, figures in samples.items()
    }
    if options.chart:
        options.chart.write_text(draw(medians))
    met = [not failed, judge(medians), cpu.compare(options.only, options.pairs, options.scale)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

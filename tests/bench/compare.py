"""`make bench`: Guild and its peers in turn, on one Redis, as medians of several rounds. Linux only."""

import argparse
import os
import platform
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.bench import cpu
from tests.bench.chart import draw
from tests.bench.rig import Rig
from tests.support.servers import RedisServer

# Those that are compared run next to each other, when the machine is likeliest to be equally fast.
WORKLOADS = {
    "relay: floor": lambda rig: rig.peer_relay("floor", 100_000),
    "relay: Guild": lambda rig: rig.guild_relay(100_000),
    "relay: FastStream": lambda rig: rig.peer_relay("faststream", 6000),
    "turns: Guild": lambda rig: rig.guild_turns(),
    "ask: Guild": lambda rig: rig.guild_ask(1),
    "ask: Guild, 50 agents": lambda rig: rig.guild_ask(1, agents=50),
    "ask: FastStream": lambda rig: rig.peer_ask("faststream", 1),
    "ask: floor": lambda rig: rig.peer_ask("floor", 1),
    "ask: AutoGen": lambda rig: rig.peer_ask("autogen", 1),
    "64 asks: Guild": lambda rig: rig.guild_ask(64),
    "64 asks: FastStream": lambda rig: rig.peer_ask("faststream", 64),
    "64 asks: AutoGen": lambda rig: rig.peer_ask("autogen", 64),
    "100 ms handlers: Guild": lambda rig: rig.guild_relay(40_000, agent="Sleeper", concurrency=1000),
    "idle: Guild": lambda rig: rig.guild_idle(),
    "idle: FastStream": lambda rig: rig.peer_idle("faststream"),
    "scale: 100,000": lambda rig: rig.guild_relay(100_000, keys=100_000),
    "scale: 1,000,000": lambda rig: rig.guild_relay(1_000_000, keys=1_000_000),
    "fsync relay: Guild": lambda rig: rig.guild_relay(100_000),
    "fsync ask: Guild": lambda rig: rig.guild_ask(1),
}

SHORT, LONG = "scale: 100,000", "scale: 1,000,000"

# What is compared, the figure and what it is divided by, and the bound on the result.
TARGETS = [
    ("Relay, against FastStream", "rate", "relay: Guild", "relay: FastStream", ">=", 12),
    ("Relay, against the floor", "rate", "relay: Guild", "relay: floor", ">=", 0.5),
    ("One ask's time, against FastStream", "ms", "ask: Guild", "ask: FastStream", "<=", 0.6),
    ("64 asks, against FastStream", "rate", "64 asks: Guild", "64 asks: FastStream", ">=", 10),
    ("64 asks, against AutoGen", "rate", "64 asks: Guild", "64 asks: AutoGen", ">=", 1),
    ("One ask's time, 50 agents against 1", "ms", "ask: Guild, 50 agents", "ask: Guild", "<=", 1.5),
    ("Turns, against FastStream's relay", "rate", "turns: Guild", "relay: FastStream", ">=", 1.5),
    ("100 ms handlers, against the ideal", "rate", "100 ms handlers: Guild", 10_000, ">=", 0.8),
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
    """Each round runs every workload once, so that a slow minute on the machine hits all contenders."""
    samples = defaultdict(lambda: defaultdict(list))
    names = [name for name in WORKLOADS if re.search(options.only, name)]
    if LONG in names and SHORT in names:
        names.insert(names.index(LONG) + 1, SHORT)  # on both sides of the run that is ten times as long
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(server, folder, options.peers, options.seconds)
        for durable in (False, True):
            if durable:
                server.call("FLUSHALL")
                server.call("CONFIG", "SET", "appendonly", "yes", "appendfsync", "always")
            for number in range(options.rounds):
                for name in (name for name in names if name.startswith("fsync") == durable):
                    figures = WORKLOADS[name](rig)
                    print(
                        f"round {number + 1}, {name}: {spread({k: [v] for k, v in figures.items()})}",
                        file=sys.stderr,
                    )
                    for figure, value in figures.items():
                        samples[name][figure].append(value)
    return samples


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
            met = value >= bound if relation == ">=" else value <= bound
            all_met &= met
            print(f"| {title} | {value:.2f} | {relation} {bound} | {'yes' if met else 'NO'} |")
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each timed stretch of asks")
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()

    with RedisServer() as server:
        with server.client() as redis:
            redis_version = redis.info("server")["redis_version"]
        samples = measure(server, options)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"\n{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}")
    print(f"Python {platform.python_version()}, Redis {redis_version}, redis-py {version('redis')}")
    print(f"\n| Workload | Median of {options.rounds} rounds (lowest to highest) |\n|---|---|")
    for name, figures in samples.items():
        print(f"| {name} | {spread(figures)} |")
    medians = {
        name: {k: statistics.median(v) for k, v in figures.items()} for name, figures in samples.items()
    }
    if options.chart:
        options.chart.write_text(draw(medians))
    met = [judge(medians), cpu.compare(options.only)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

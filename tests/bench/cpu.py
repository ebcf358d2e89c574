"""`make bench-cpu`: the worker's CPU time per message, against the release's. Linux only.

The two workers of a pair run one after the other, and take turns to go first. The result is the median of
the pairs' ratios, so a slow minute on the machine spoils one pair and not one side.
"""

import argparse
import re
import statistics
import sys
import tempfile

from tests.bench.rig import CONTENDER, Rig
from tests.support.processes import ROOT
from tests.support.release import RELEASE, released_code
from tests.support.servers import RedisServer

# How to run each with the given code, and the highest ratio that is allowed.
WORKLOADS = {
    "cpu: relay": (lambda rig, code: rig.guild_relay(30_000, code=code), 0.85),
    "cpu: three steps": (
        lambda rig, code: rig.guild_relay(4000, agent=CONTENDER + "Stepper", code=code),
        0.6,
    ),
    "cpu: turns": (lambda rig, code: rig.guild_turn_cost(2000, code), 0.8),
    "cpu: 100 ms handlers": (
        lambda rig, code: rig.guild_relay(12_000, agent=CONTENDER + "Sleeper", concurrency=1000, code=code),
        1.0,
    ),
}


def measure(rig, name, pairs):
    """Microseconds per message, as a pair of the release's and this checkout's."""
    run, _ = WORKLOADS[name]
    sides = [released_code(), ROOT]
    for number in range(pairs):
        order = reversed(sides) if number % 2 else sides
        cost = {code: run(rig, code)["worker_us"] for code in order}
        old, new = (cost[code] for code in sides)
        print(f"pair {number + 1}, {name}: {old:.1f} µs released, {new:.1f} µs now", file=sys.stderr)
        yield old, new


def compare(only, pairs=5, scale=1.0):
    """Print the table, and return whether every target was met."""
    with RedisServer() as server, tempfile.TemporaryDirectory() as folder:
        rig = Rig(server, folder, scale=scale)
        costs = {name: list(measure(rig, name, pairs)) for name in WORKLOADS if re.search(only, name)}
    if costs:
        print(
            f"\n| Worker's CPU per message | {RELEASE} | Now | Median ratio of {pairs} pairs | Target | Met |"
        )
        print("|---|---|---|---|---|---|")
    verdicts = [judge(name, measured) for name, measured in costs.items()]
    return all(verdicts)


def judge(name, pairs):
    old, new = map(statistics.median, zip(*pairs, strict=True))
    ratios = [now / before for before, now in pairs]
    ratio, bound = statistics.median(ratios), WORKLOADS[name][1]
    met = ratio <= bound
    verdict = f"<= {bound} | {'yes' if met else 'NO'}"
    ends = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"| {name} | {old:.1f} µs | {new:.1f} µs | {ratio:.3f} ({ends}) | {verdict} |")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    options = parser.parse_args()
    if not any(re.search(options.only, name) for name in WORKLOADS):
        parser.error(f"--only matches none of: {', '.join(WORKLOADS)}")
    return 0 if compare(options.only, options.pairs, options.scale) else 1


if __name__ == "__main__":
    sys.exit(main())

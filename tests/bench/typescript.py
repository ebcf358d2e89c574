"""`make bench-typescript`: the relay in TypeScript beside the one in Python. Linux only.

The two take turns to go first, and each figure is the median of the rounds.
"""

import argparse
import statistics
import sys
import tempfile

from tests.bench.rig import Rig
from tests.support.node import node_command
from tests.support.servers import RedisServer

TARGET = 0.5


def measure(rounds, messages):
    """The figures of each round, by language."""
    fields = {"Python": {}, "TypeScript": {"class_name": None, "command": node_command("relay.mjs")}}
    figures = {language: [] for language in fields}
    with RedisServer() as server, tempfile.TemporaryDirectory() as folder:
        rig = Rig(server, folder)
        for number in range(rounds):
            for language in reversed(fields) if number % 2 else fields:
                figures[language].append(found := rig.guild_relay(messages, **fields[language]))
                print(f"round {number + 1}, {language}: {found['rate']:,.0f} a second", file=sys.stderr)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--messages", type=int, default=100_000)
    options = parser.parse_args()
    rates = {}
    print(
        "| Relay | Messages a second | Worker's CPU per message | Child's | Redis's |\n|---|---|---|---|---|"
    )
    for language, rounds in measure(options.rounds, options.messages).items():
        rates[language], *costs = (
            statistics.median(each[name] for each in rounds)
            for name in ("rate", "worker_us", "children_us", "redis_us")
        )
        print(f"| {language} | {rates[language]:,.0f} |", *(f"{cost:.1f} µs |" for cost in costs))
    ratio = rates["TypeScript"] / rates["Python"]
    print(f"\nTypeScript has {ratio:.2f} of Python's rate. The target is {TARGET}.")
    return ratio < TARGET


if __name__ == "__main__":
    sys.exit(main())

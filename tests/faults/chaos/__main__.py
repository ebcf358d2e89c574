"""`make chaos`: each seed runs on every topology, and the faults and messages are shared out among them."""

import argparse
import asyncio
import logging
import math
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from time import monotonic

import structlog

from tests.faults.chaos import mixed
from tests.faults.chaos.plan import Plan
from tests.faults.chaos.run import run

# A failover takes seconds, and a single server has the most kinds of fault.
_SHARES = {"single": 20, "cluster": 6, "cluster-wait": 4, "sentinel": 4, "sentinel-wait": 4, "restarts": 2}
_SHARES["shards-wait"] = 10
_SHARES["mixed"] = 5  # Not a topology: the guild in two languages, on a single server.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[random.randrange(10**6)])
    parser.add_argument("--faults", type=_positive, default=100, help="at least so many for each seed")
    parser.add_argument("--messages", type=_positive, default=100_000, help="at least so many for each seed")
    parser.add_argument("--only", choices=_SHARES, help="run only this topology's share")
    parser.add_argument("--jobs", type=_positive, default=1, help="so many runs at a time")
    given = parser.parse_args()

    plans = []
    for seed in given.seeds:
        for topology in [given.only] if given.only else _SHARES:
            share = _SHARES[topology] / sum(_SHARES.values())
            plans.append(
                Plan(seed, topology, math.ceil(given.faults * share), math.ceil(given.messages * share))
            )

    reports, started = [], monotonic()
    with ProcessPoolExecutor(given.jobs) as pool:
        try:
            for finished in as_completed([pool.submit(_play, plan) for plan in plans]):
                reports.append(report := finished.result())
                print(f"[{monotonic() - started:4.0f} s] {report}", flush=True)
                if report.problems:
                    which = f"SEEDS={report.plan.seed} ONLY={report.plan.topology}"
                    sizes = f"FAULTS={given.faults} MESSAGES={given.messages}"
                    print(f"  To run it again: make chaos {which} {sizes}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)

    _print_totals("faults", sum((report.faults for report in reports), Counter()))
    _print_totals("client calls repeated", sum((report.troubles for report in reports), Counter()))
    _print_totals("races and replays", sum((report.seen for report in reports), Counter()))
    print(f"\n{sum(report.messages for report in reports):>11,} messages handled")
    failed = sorted({report.plan.seed for report in reports if report.problems})
    print(f"\nFAILED with seeds {failed}" if failed else f"\nPassed with seeds {given.seeds}")
    return bool(failed)


def _play(plan):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    return asyncio.run(mixed.run(plan) if plan.topology == "mixed" else run(plan))


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number from 1 up")
    return int(text)


def _print_totals(title, counts):
    print(f"\n{counts.total():>11,} {title}")
    for kind, count in counts.most_common():
        print(f"{count:>11,}   {kind}")


if __name__ == "__main__":
    sys.exit(main())

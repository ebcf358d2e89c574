"""`make chaos-orders`."""

import argparse
import asyncio
import logging
import random
import sys

import structlog

from tests.faults.orders.plan import Plan
from tests.faults.orders.run import run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.orders", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--orders", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--rate", type=int, default=Plan.rate, help="the most bank calls in half a second")
    given = parser.parse_args()
    if given.orders < 100:
        parser.error("give at least 100 orders, so that some are under way in the backup")

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    report = asyncio.run(run(Plan(**vars(given), customers=min(400, given.orders // 4))))
    print(report)
    return bool(report.problems)


if __name__ == "__main__":
    sys.exit(main())

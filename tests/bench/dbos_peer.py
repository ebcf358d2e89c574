"""Three-step workflows on DBOS: `python -m tests.bench.dbos_peer URL SECONDS`, in the peers' environment.

DBOS is a library, so its client calls the workflow in its own process. That is its shortest path, with no
queue to poll. Every workflow in flight has a connection and a thread of its own.
"""

import sys

import uvloop
from dbos import DBOS

from tests.bench.workload import STEPS, WORKFLOWS_IN_FLIGHT, Order, Receipt, double, time_workflows


@DBOS.step()
async def step(number: int) -> int:
    return await double(number)


@DBOS.workflow()
async def fulfil(message: Order) -> Receipt:
    total = message.number
    for _ in STEPS:
        total = await step(total)
    return Receipt(number=message.number, total=total)


async def main(url, seconds):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "sys_db_pool_size": WORKFLOWS_IN_FLIGHT,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    try:
        await time_workflows(fulfil, seconds)
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))

"""`make bench-maps`: the cost of one `StateMap` write in a large map, against its cost in a small one.

Each message writes one key, and is asked alone, so that it has a commit of its own. The two maps take turns.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from pydantic import BaseModel

from guild import Agent, Context, Guild, StateMap, rpc
from tests.bench.rig import cpu_seconds
from tests.support.processes import Processes
from tests.support.servers import RedisServer

SMALL, TARGET, WRITES, PAGE = 500, 1.5, 2000, 10_000
COLUMNS = ("Time", "Worker's CPU", "Redis's CPU")


class Item(BaseModel):
    name: str = "A blue enamel teapot with a wooden handle, which holds a litre and a half"
    cents: int = 2400


class Write(BaseModel):
    first: int
    count: int = 1


class Size(BaseModel):
    pass


class Catalogue(Agent):
    items: StateMap[int, Item]

    @rpc
    async def write(self, message: Write, ctx: Context) -> None:
        for key in range(message.first, message.first + message.count):
            await self.items.set(key, Item(cents=key))

    @rpc
    async def size(self, message: Size, ctx: Context) -> int:
        return await self.items.count()


async def cost(guild, size, clocks):
    """Microseconds per write, on each clock."""
    before = [clock() for clock in clocks]
    for _ in range(WRITES):
        await guild.ask(f"catalogue/{size}", Write(first=random.randrange(size)))
    return [(clock() - began) / WRITES * 1e6 for clock, began in zip(clocks, before, strict=True)]


async def measure(file, sizes, rounds):
    with RedisServer() as server, Processes() as processes:
        worker, redis = await processes.worker(file, url=server.url, ready=False).ready(), server.client()
        clocks = (
            perf_counter,
            lambda: cpu_seconds(worker.pid),
            lambda: sum(redis.info("cpu")[field] for field in ("used_cpu_sys", "used_cpu_user")),
        )
        async with Guild.connect("bench", server.url) as guild:
            for size in sizes:
                for first in range(0, size, PAGE):
                    await guild.ask(f"catalogue/{size}", Write(first=first, count=min(PAGE, size - first)))
                assert await guild.ask(f"catalogue/{size}", Size()) == size
            return [[await cost(guild, size, clocks) for size in sizes] for _ in range(rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, agent = (
            Path(folder, "guild.json"),
            {"id": "catalogue", "class_name": "tests.bench.maps.Catalogue"},
        )
        file.write_text(json.dumps({"id": "bench", "agents": [agent]}))
        rounds = asyncio.run(measure(file, (SMALL, options.items), options.rounds))
    print(f"| One write | {SMALL:,} items | {options.items:,} items | Median ratio |\n|---|---|---|---|")
    worst = 0
    for column, name in enumerate(COLUMNS):
        pairs = [(small[column], large[column]) for small, large in rounds]
        small, large = map(statistics.median, zip(*pairs, strict=True))
        worst = max(worst, ratio := statistics.median(b / a for a, b in pairs))
        print(f"| {name} | {small:.0f} µs | {large:.0f} µs | {ratio:.2f} |")
    sys.exit(f"The target is a ratio of at most {TARGET}." if worst > TARGET else None)


if __name__ == "__main__":
    main()

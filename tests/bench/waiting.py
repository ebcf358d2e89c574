"""Many waiting handlers in one worker: its memory, the cost of a cancel, and a takeover by another worker.

python -m tests.bench.waiting [--waiting 100000 1000000]

One guild is filled to each size in turn, so no handler is started twice. At the end all of them finish.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from pydantic import BaseModel

from guild import Agent, Context, Guild, event, rpc
from guild.api.operations import admin_of
from tests.bench.rig import cpu_seconds, memory_mb
from tests.faults.scenes import key_in
from tests.support.processes import Processes
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

TARGETS_MB = {100_000: 350, 1_000_000: 700}
"""The most that a worker may ever hold with up to this many waiting handlers."""
PATIENCE = 3600
PARTITIONS, FEW, CANCELS, CHUNK = 8, 1000, 200, 5000
PREFIX = "guild:{bench}:"


class Place(BaseModel):
    pass


class Paid(BaseModel):
    pass


class Read(BaseModel):
    pass


class Starts(BaseModel):
    count: int = 0


class OrderState(BaseModel):
    stage: str = "new"


STARTS = Starts()
"""How often this process has run the waiting handler."""


class Clerk(Agent):
    @rpc
    async def read(self, message: Read, ctx: Context) -> Starts:
        return STARTS


class Order(Clerk):
    state: OrderState

    @event
    async def place(self, message: Place, ctx: Context) -> None:
        STARTS.count += 1
        self.state.stage = "placed"
        await ctx.wait_for(Paid, timeout="3d")
        self.state.stage = "paid"


class Bench:
    def __init__(self, redis, start_worker, worker, guild):
        self.redis, self.start_worker, self.worker, self.guild = redis, start_worker, worker, guild
        self.placed = self.cancelled = 0
        self.peak_mb = 0

    async def until_waiting(self, count, interval=0.1):
        await eventually(lambda: self.redis.hlen(PREFIX + "waiting") == count, PATIENCE, interval=interval)

    async def send(self, numbers, message):
        for first in range(0, len(numbers), CHUNK):
            chunk = numbers[first : first + CHUNK]
            await asyncio.gather(*(self.guild.send(f"order/{number}", message) for number in chunk))

    def memory(self):
        now, peak = (memory_mb(self.worker.pid, field) for field in ("VmRSS", "VmHWM"))
        self.peak_mb = max(self.peak_mb, peak)
        return f"{now:.0f} MB now, {peak:.0f} MB at its peak"

    async def fill(self, size):
        began = perf_counter()
        await self.send(range(self.placed, size), Place())
        await self.until_waiting(size)
        self.placed = size
        print(f"{size:,} waiting handlers, reached in {perf_counter() - began:.1f} s")
        print(f"  Worker: {self.memory()}. Redis: {self.redis.info('memory')['used_memory'] / 1e6:.0f} MB")

    async def cancel(self):
        """Each is timed until its handler is gone from Redis. The handlers are extra ones."""
        keys = range(self.cancelled, self.cancelled + CANCELS)
        receipts = await asyncio.gather(*(self.guild.send(f"order/extra-{key}", Place()) for key in keys))
        await self.until_waiting(left := self.placed + CANCELS)
        times, cpu = [], cpu_seconds(self.worker.pid)
        for receipt in receipts:
            began = perf_counter()
            await self.guild.cancel(receipt.conversation_id)
            await self.until_waiting(left := left - 1, interval=0)
            times.append((perf_counter() - began) * 1000)
        self.cancelled += CANCELS
        each = (cpu_seconds(self.worker.pid) - cpu) / CANCELS * 1000
        print(
            f"  A cancel: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms, "
            f"{each:.2f} ms of the worker's CPU"
        )

    async def take_over(self):
        self.memory()
        assert await asyncio.to_thread(self.worker.stop) == 0
        self.worker = await self.start_worker().ready()
        began = perf_counter()

        async def answered(address):
            await self.guild.ask(address, Read(), timeout=PATIENCE)
            return perf_counter() - began

        # An inbox is read in order, so once every partition has answered, the worker has seen them all.
        keys = [key_in(partition, PARTITIONS) for partition in range(PARTITIONS)]
        other, *same = await asyncio.gather(answered("clerk"), *(answered(f"order/{key}") for key in keys))
        starts = await self.guild.ask("clerk", Read(), expect=Starts)
        print(f"  After a takeover: {self.memory()}, {starts.count:,} handlers replayed")
        print(
            f"  From its being ready to an answer: another agent {other:.2f} s, "
            f"another key {min(same):.2f} to {max(same):.2f} s by partition"
        )

    async def finish(self):
        began = perf_counter()
        await self.send(range(self.placed), Paid())
        await self.until_waiting(0)
        await self.guild.wait_idle(PATIENCE)
        took = perf_counter() - began
        states = (self.redis.hscan_iter(f"{PREFIX}state:order:{n}", count=5000) for n in range(PARTITIONS))
        paid = sum(json.loads(state)["stage"] == "paid" for each in states for _, state in each)
        status = await admin_of(self.guild).status()
        backlog = sum(agent.backlog for agent in status.agents)
        assert (paid, backlog, status.dead_letters) == (self.placed, 0, 0), (paid, status)
        print(f"All {paid:,} finished in {took:.1f} s. Worker: {self.memory()}")


def write_guild_file(folder, most):
    agents = [
        {"id": cls.__name__.lower(), "class_name": f"tests.bench.waiting.{cls.__name__}"}
        for cls in (Order, Clerk)
    ]
    settings = {"partitions": PARTITIONS, "max_backlog": 3 * most + FEW, "send_timeout": 120}
    file = Path(folder, "guild.json")
    file.write_text(json.dumps({"id": "bench", "agents": agents, "settings": settings}))
    return file


async def measure(sizes):
    """Returns the worker's peak memory with each number of waiting handlers."""
    with RedisServer() as server, tempfile.TemporaryDirectory() as folder, Processes() as processes:
        file, peaks = write_guild_file(folder, sizes[-1]), {}

        def start_worker():
            return processes.worker(file, url=server.url, ready=False)

        worker = await start_worker().ready()
        async with Guild.connect("bench", server.url) as guild:
            bench = Bench(server.client(socket_timeout=300), start_worker, worker, guild)
            await bench.fill(min(FEW, sizes[0]))
            await bench.cancel()
            for size in sizes:
                await bench.fill(size)
                await bench.cancel()
                await bench.take_over()
                peaks[size] = bench.peak_mb
            await bench.finish()
            return peaks | {sizes[-1]: bench.peak_mb}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--waiting", type=int, nargs="+", default=list(TARGETS_MB), help="the sizes")
    sys.stdout.reconfigure(line_buffering=True)
    peaks = asyncio.run(measure(sorted(set(parser.parse_args().waiting))))
    missed = []
    for size, peak in peaks.items():
        target = next((mb for most, mb in TARGETS_MB.items() if size <= most), None)
        if target and peak > target:
            missed.append(f"With {size:,} waiting, the worker took {peak:.0f} MB. The target is {target} MB.")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()

"""A finished run is freed at once. Left to the cycle collector, it would cost a tenth more of the CPU."""

import asyncio
import gc
from datetime import UTC, datetime

import pytest

from guild import Guild
from guild.handling.outbox import Outbox
from tests.support.scripted import Go, Note, guild_of
from tests.support.waiting import eventually

CALLS = {
    "send": lambda ctx: ctx.send("peer", Note()),
    "send at": lambda ctx: ctx.send("peer", Note(), at=datetime(2020, 1, 1, tzinfo=UTC)),
    "publish": lambda ctx: ctx.publish("news", Note()),
    "step": lambda ctx: ctx.step("nap", asyncio.sleep, 0),
    "ask": lambda ctx: ctx.ask("peer", Note()),
    "gather": lambda ctx: ctx.gather(["peer/one", "peer/two"], Note()),
    "sleep": lambda ctx: ctx.sleep(0.001),
    "stream": lambda ctx: ctx.stream("piece"),
    "flush": lambda ctx: ctx.flush(),
}


@pytest.fixture
def runs_in_memory():
    def count():
        return sum(type(each) is Outbox for each in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("call", CALLS)
async def test_a_run_leaves_no_cycle(runs_in_memory, call):
    during = []

    async def script(state, message, ctx):
        await CALLS[call](ctx)
        during.append(runs_in_memory())

    async with Guild.run(guild_of(script), "memory://") as guild:
        await guild.ask("main", Go())
        await eventually(lambda: runs_in_memory() <= 0)
    assert during[0] > 0

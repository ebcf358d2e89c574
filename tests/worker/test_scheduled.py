"""`@every` and `@on_guild_start`."""

import asyncio
from itertools import pairwise

from guild import Agent, Context, Guild, every, on_guild_start
from tests.support.guilds import spec_of
from tests.support.scripted import Notes, notes
from tests.support.waiting import eventually


async def test_each_tick_runs_once_however_many_workers_there_are(redis_url):
    ticks = []

    class Clock(Agent):
        @every(0.1)
        async def tick(self, ctx: Context) -> None:
            ticks.append((self.id.key, ctx.now().timestamp()))

    spec = spec_of(clock=Clock)
    async with Guild.run(spec, redis_url), Guild.run(spec, redis_url), Guild.run(spec, redis_url):
        await eventually(lambda: len(ticks) >= 10)
    keys, times = zip(*ticks, strict=True)
    assert set(keys) == {"default"}
    # A late tick may be followed at once by the next, but there are never three within one period.
    assert times[-1] - times[0] > 0.1 * (len(times) - 2) - 0.01


async def test_ticks_behind_a_slow_one_collapse_and_a_failure_does_not_end_them(url):
    arrivals, fast = [], []

    class Slow(Agent):
        @every(0.01)
        async def tick(self, ctx: Context) -> None:
            arrivals.append((ctx.now(), len(fast)))
            if len(arrivals) == 1:
                await eventually(lambda: len(fast) > 10)
                raise ConnectionError

    class Fast(Agent):
        @every(0.01)
        async def tick(self, ctx: Context) -> None:
            fast.append(ctx.now())

    async with Guild.run(spec_of(settings={"attempts": 1}, slow=Slow, fast=Fast), url):
        await eventually(lambda: len(arrivals) >= 4)
    assert all(earlier[0] <= later[0] for earlier, later in pairwise(arrivals))
    assert arrivals[2][0] >= fast[10]


class Greeter(Agent):
    state: Notes

    @on_guild_start
    async def greet(self, ctx: Context) -> None:
        self.state.texts.append(self.id.key)


async def test_a_guild_starts_only_when_it_had_no_live_worker(redis_url):
    spec = spec_of(greeter=Greeter)

    async def work_until_idle():
        async with Guild.run(spec, redis_url) as guild:
            await guild.wait_idle()

    async with Guild.run(spec, redis_url) as guild:
        await asyncio.gather(work_until_idle(), work_until_idle())
        assert await notes(guild, "greeter") == ["default"]
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle()
        assert await notes(guild, "greeter") == ["default"] * 2

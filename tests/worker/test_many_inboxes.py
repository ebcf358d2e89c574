"""In a guild with thousands of inboxes, a message does not cost a look at all of them."""

import asyncio

from guild import Guild
from guild.outbound import batch
from guild.streams.follower import Follower
from tests.faults.agents.relay import Last, Numbered
from tests.support.guilds import spec_of
from tests.support.scripted import Go, scripted
from tests.support.waiting import eventually


async def echo(state, message, ctx):
    return message.text


AGENTS = [f"agent{number}" for number in range(40)]
SPEC = spec_of(last=Last, **dict.fromkeys(AGENTS, scripted(echo)))


async def until_quiet(guild):
    """Until the workers' busy readers have let go of the inboxes."""
    await eventually(lambda: all(len(each._follower._busy.feeds) < 10 for each in guild._worker.tenures), 30)


async def test_asks_that_go_round_name_few_streams(redis_url, monkeypatch):
    named, wait = [], Follower._wait_for_entries

    def counting(self, reader, asked, cursors):
        named.append(len(asked))
        return wait(self, reader, asked, cursors)

    monkeypatch.setattr("guild.streams.follower._QUIET_PAUSE", 3600)
    async with Guild.run(SPEC, redis_url) as guild:
        await until_quiet(guild)
        monkeypatch.setattr(Follower, "_wait_for_entries", counting)
        monkeypatch.setattr("guild.streams.follower._QUIET_AFTER", 3600)
        for agent in AGENTS * 2:
            assert await guild.ask(agent, Go(text=agent)) == agent
    assert len(named) >= 80 and sum(count > 30 for count in named) <= 3


async def test_order_holds_while_both_readers_fetch_and_some_writers_say_nothing(redis_url, monkeypatch):
    keys = range(16)
    async with Guild.run(SPEC, redis_url) as guild:
        await until_quiet(guild)
        for number in range(40):
            # A client of the first release does not name the inboxes that it adds to.
            monkeypatch.setattr(batch, "is_large", lambda _, number=number: number % 3 == 1)
            await asyncio.gather(*(guild.send(f"last/{key}", Numbered(number=number)) for key in keys))
        await guild.wait_idle()
        states = [await guild.state(f"last/{key}") for key in keys]
    assert states == [{"count": 40, "total": 780, "out_of_order": 0}] * 16

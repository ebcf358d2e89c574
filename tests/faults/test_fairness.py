"""One partition, and one key in it that has too much to do. The others go on, and memory stays bounded."""

import asyncio
import gc

import pytest
from pydantic import BaseModel

from guild import Agent, Busy, Guild, event, rpc
from guild.handling.mailbox import Delivery
from tests.faults.scenes import PATIENCE
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Chore(BaseModel):
    number: int
    filling: str = ""


class Nap(BaseModel):
    pass


class Wake(BaseModel):
    pass


class Ping(BaseModel):
    pass


class Chores(BaseModel):
    done: int = 0
    out_of_order: int = 0


@pytest.fixture
def servant():
    class Servant(Agent):
        state: Chores
        hurry = asyncio.Event()

        @event
        async def chore(self, message: Chore, ctx):
            await self.hurry.wait()
            self.state.out_of_order += message.number != self.state.done
            self.state.done += 1

        @event
        async def nap(self, message: Nap, ctx):
            await ctx.wait_for(Wake, timeout=3600)
            self.state.done += 1

        @rpc
        async def ping(self, message: Ping, ctx) -> str:
            return "pong"

    return Servant


def messages_in_memory():
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is Delivery]


@pytest.mark.parametrize(
    ("flood", "size", "settings"),
    [(50_000, 0, {}), (1000, 50_000, {"read_ahead_bytes": 1_000_000})],
    ids=["many messages", "large messages"],
)
async def test_a_flooded_key_holds_up_no_other_and_most_of_its_messages_stay_in_redis(
    redis_url, servant, flood, size, settings
):
    spec = spec_of(servant=(servant, {"partitions": 1}), settings={"grace": 0.1, **settings})
    before = len(messages_in_memory())
    async with Guild.run(spec, redis_url) as guild:
        for start in range(0, flood, 1000):
            chores = (Chore(number=n, filling="x" * size) for n in range(start, start + 1000))
            await asyncio.gather(*(guild.send("servant/flooded", chore) for chore in chores))

        assert await guild.ask("servant/other", Ping(), timeout=PATIENCE) == "pong"
        assert await guild.state("servant/flooded") is None
        held = messages_in_memory()
        assert 0 < len(held) - before <= guild.settings.read_ahead + 2
        assert sum(len(each.body) for each in held) <= guild.settings.read_ahead_bytes + 2 * size
        del held

        servant.hurry.set()
        await guild.wait_idle(PATIENCE)
        assert await guild.state("servant/flooded") == {"done": flood, "out_of_order": 0}


async def test_messages_behind_a_backlog_are_read_while_every_slot_is_taken(redis_url):
    class Crowded(Agent):
        @event
        async def chore(self, message: Chore, ctx):
            await asyncio.Event().wait()

        @rpc(busy="reject")
        async def ping(self, message: Ping, ctx) -> None:
            pinged.set()
            await asyncio.Event().wait()

    pinged, keys = asyncio.Event(), [f"crowded/{n}" for n in range(200)]
    options = {"partitions": 1, "concurrency": len(keys)}
    spec = spec_of(crowded=(Crowded, options), settings={"read_ahead": 2000, "grace": 0.1})
    async with Guild.run(spec, redis_url) as guild:
        first = asyncio.ensure_future(guild.ask(keys[0], Ping(), timeout=3600))
        await asyncio.wait_for(pinged.wait(), PATIENCE)
        for number in range(20):
            await asyncio.gather(*(guild.send(key, Chore(number=number)) for key in keys))
        with pytest.raises(Busy):
            await guild.ask(keys[0], Ping(), timeout=PATIENCE)
        first.cancel()


async def test_thousands_of_waiting_instances_hold_up_no_other_and_are_unloaded_when_done(
    redis_url, redis_server, servant
):
    sleepers = [f"servant/{n}" for n in range(2000)]
    spec = spec_of(
        servant=(servant, {"partitions": 1, "concurrency": 2}),
        settings={"read_ahead": 100, "max_instances": 50},
    )
    async with Guild.run(spec, redis_url) as guild:
        await asyncio.gather(*(guild.send(sleeper, Nap()) for sleeper in sleepers))
        await guild.wait_idle(PATIENCE)
        assert redis_server.call("HLEN", "guild:{test}:waiting") == len(sleepers)
        assert await guild.ask("servant/other", Ping(), timeout=PATIENCE) == "pong"

        await asyncio.gather(*(guild.send(sleeper, Wake()) for sleeper in sleepers))
        await guild.wait_idle(PATIENCE)
        assert {state["done"] for state in await asyncio.gather(*map(guild.state, sleepers))} == {1}

        def loaded():
            gc.collect()
            return sum(type(each) is servant for each in gc.get_objects())

        await eventually(lambda: loaded() <= 50)

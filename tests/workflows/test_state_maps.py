"""A `StateMap` commits, rolls back and replays with the state."""

import asyncio
from typing import Any

import pytest

from guild import (
    Agent,
    Context,
    DefinitionError,
    Guild,
    RemoteError,
    StateMap,
    UserProxyAgent,
    message_handler,
    query,
)
from guild.core.blueprint import blueprint_of
from guild.testing import GuildUnderTest
from tests.support.guilds import spec_of
from tests.support.scripted import Count, Go, Note, Resume, outcome_of
from tests.support.servers import RedisServer
from tests.support.waiting import eventually


def shop(script, scoped="shared", **options):
    class Shop(Agent):
        scope = scoped
        items: StateMap[int, Note]

        @message_handler(**options)
        async def go(self, message: Go, ctx: Context) -> Any:
            return await script(self.items, message, ctx)

        @query
        async def read(self, message: Count, ctx: Context) -> Any:
            return sorted([[key, value.text] async for key, value in self.items.items()])

    return spec_of(main=Shop, peer=Shop, proxy=UserProxyAgent)


async def test_reads_see_stored_and_new_keys_alike(url):
    async def script(items, message, ctx):
        if not message.text:
            for key in range(1500):
                await items.set(key, Note(text=str(key)))
            return None
        await items.delete(0)
        await items.delete(-1)
        await items.set(1, Note(text="changed"))
        await items.set(2000, Note(text="new"))
        found = {key: value.text async for key, value in items.items()}
        one_by_one = [await items.get(0, "gone"), (await items.get(1)).text, (await items.get(2)).text]
        return [await items.count(), len(found), found[1], found[2000], 0 in found, one_by_one]

    async with Guild.run(shop(script), url) as guild:
        await guild.ask("main", Go())
        answer = await guild.ask("main", Go(text="read"))
        assert answer == [1500, 1500, "changed", "new", False, ["gone", "changed", "2"]]
        assert len(await guild.ask("main", Count())) == 1500
        assert [str(each) async for each in guild.instances("main")] == ["main/default"]


async def add_one(items):
    await items.set(0, Note(text=(await items.get(0, Note())).text + "+"))


async def test_a_failure_rolls_back_to_the_last_checkpoint(url):
    async def script(items, message, ctx):
        await add_one(items)
        await ctx.flush()
        await add_one(items)
        if message.text == "always" or ctx.attempt == 1:
            raise ConnectionError

    async with Guild.run(shop(script, retries=1), url) as guild:
        await guild.ask("main", Go())
        assert await guild.ask("main", Count()) == [[0, "++"]]
        await outcome_of(guild.ask("main", Go(text="always")))
        assert await guild.ask("main", Count()) == [[0, "+++"]]


async def test_a_replay_reads_what_the_first_run_read(redis_url):
    async def script(items, message, ctx):
        before = [await items.count(), [key async for key, _ in items.items()]]
        await add_one(items)
        await ctx.wait_for(Resume)
        await add_one(items)
        return [*before, (await items.get(0)).text]

    spec = shop(script)
    async with Guild.connect(spec, redis_url) as client:
        answer = client.ask_stream("main", Go(), timeout=20)
        async with Guild.run(spec, redis_url):
            await eventually(lambda: client.ask("main", Count()))
        async with Guild.run(spec, redis_url):
            await client.send("main", Resume())
            assert await answer.result() == [0, [], "++"]


async def test_a_loop_that_waits_sees_every_key_once_although_redis_restarts():
    """A restarted server orders a hash in another way, so the cursor of a scan means nothing to it."""
    seen = []

    async def script(items, message, ctx):
        if message.text:
            for key in range(3000):
                await items.set(key, Note())
            return
        keys = []
        async for key, _ in items.items():
            keys.append(key)
            if len(keys) in (1200, 2400):
                await ctx.wait_for(Resume, timeout="1h")
        seen.extend(keys)

    with RedisServer(appendonly=True, appendfsync="always") as server:
        for messages in ([Go(text="fill"), Go()], [Resume()], [Resume()]):
            async with Guild.run(shop(script), server.restart().url) as guild:
                for message in messages:
                    await guild.send("main", message)
                await guild.wait_idle()
    assert sorted(seen) == list(range(3000))


async def test_handlers_in_a_row_build_on_each_other_under_the_replay_check():
    async with GuildUnderTest(shop(lambda items, message, ctx: add_one(items)), replay=True) as guild:
        for _ in range(20):
            await guild.send("main", Go())
        await guild.wait_idle()
        assert await guild.ask("main", Count()) == [[0, "+" * 20]]


async def test_a_resumed_handler_keeps_what_others_wrote_meanwhile(url):
    broken = [True]

    async def script(items, message, ctx):
        await add_one(items)
        if not message.text:
            await ctx.step("ship", lambda: 1 / (not broken))
            await add_one(items)

    async with Guild.run(shop(script, retries=0), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        await guild.ask("main", Go(text="another"))
        broken.clear()
        await guild.retry_dead(letter.id, resume=True)
        await guild.wait_idle()
        assert await guild.ask("main", Count()) == [[0, "+++"]]


@pytest.mark.parametrize("hosted", [True, False])
async def test_it_goes_with_a_forgotten_user(redis_url, redis_server, hosted):
    spec = shop(lambda items, message, ctx: add_one(items), "user")
    async with Guild.run(spec, redis_url) as guild:
        await guild.ask("main/ann", Go())
    assert redis_server.call("KEYS", "*:map:*")
    async with Guild.run(spec, redis_url, agents=None if hosted else ["proxy"]) as guild:
        await guild.user("ann").forget()
    assert not redis_server.call("KEYS", "*:map:*")


async def test_reads_that_are_cancelled_together_end_in_the_same_order_every_time(url):
    async def script(items, message, ctx):
        order = []

        async def read(key):
            try:
                await items.get(key)
            finally:
                order.append(key)

        tasks = [asyncio.create_task(read(key)) for key in range(5)]
        await asyncio.sleep(0)
        for task in reversed(tasks):  # A `TaskGroup` takes the order of a set.
            task.cancel()
        await asyncio.wait(tasks)
        return order

    async with Guild.run(shop(script), url) as guild:
        assert await guild.ask("main", Go()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("how", ["set", "get", "items"])
async def test_a_handler_cannot_touch_more_than_a_commit_may_carry(url, how, monkeypatch):
    monkeypatch.setattr("guild.handling.calls.maps.MOST_BYTES", 10_000)
    note = Note(text="x" * 1000)

    async def script(items, message, ctx):
        if message.text:
            for _ in range(20):
                await items.set(int(message.text), note)
            return None
        if how == "items":
            return [key async for key, _ in items.items()]
        for key in range(12):
            await (items.set(key, note) if how == "set" else items.get(key))
            await ctx.flush()  # A replay writes them all again, in one commit.
        return None

    async with Guild.run(shop(script), url) as guild:
        for key in range(12):
            await guild.ask("main", Go(text=str(key)))
        with pytest.raises(RemoteError, match="Split the work over several messages"):
            await guild.ask("main", Go())
        assert len(await guild.ask("main", Count())) == 12


async def test_a_step_cannot_use_it(url):
    async with Guild.run(shop(lambda items, message, ctx: ctx.step("add", items.count)), url) as guild:
        with pytest.raises(RemoteError, match="can be used only in a handler"):
            await guild.ask("main", Go())


def test_it_needs_its_types():
    class Bare(Agent):
        items: StateMap

    with pytest.raises(DefinitionError, match=r"StateMap\[str, Item\]"):
        blueprint_of(Bare)

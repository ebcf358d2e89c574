"""Waiting handlers that are not in memory, because they were unloaded or their partition was taken over."""

import asyncio
import gc

import orjson
import pytest

from guild import Agent, Busy, Cancelled, Guild, event
from guild.handling.run import Run
from guild.journal.journal import Journal
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Note, Resume, guild_of, leftovers, notes
from tests.support.waiting import eventually

NONE_LOADED = {"max_loaded_waiting": 0}


class Waiter:
    def __init__(self, wait=lambda ctx: ctx.wait_for(Resume, timeout=3600)):
        self.runs, self.wait = [], wait

    async def script(self, state, message, ctx):
        if message.text:
            return state.texts.append(message.text)
        self.runs.append(ctx._instance.key)
        await self.wait(ctx)
        return state.texts.append("woke")


def loaded(guild):
    partitions = guild._worker.tenures[0].agents["main"].partitions.values()
    return {key for partition in partitions for key in partition.instances}


async def test_those_that_have_waited_longest_leave_memory_and_come_back(url):
    waiter, keys = Waiter(), [str(number) for number in range(30)]
    async with Guild.run(guild_of(waiter.script, settings={"max_loaded_waiting": 5}), url) as guild:
        for key in keys:
            await guild.send(f"main/{key}", Go())
            await guild.wait_idle()
        await eventually(lambda: loaded(guild) == set(keys[-5:]))
        gc.collect()
        assert (
            sum(
                type(each) is Run and each.services is guild._worker.tenures[0]._services
                for each in gc.get_objects()
            )
            == 5
        )
        await asyncio.gather(*(guild.send(f"main/{key}", Resume()) for key in keys))
        await guild.wait_idle()
        assert [await notes(guild, f"main/{key}") for key in keys] == [["woke"]] * 30
        assert sorted(waiter.runs[30:]) == sorted(keys[:-5])


async def test_a_new_owner_replays_only_the_handlers_that_have_something_to_do(redis_url):
    waiter = Waiter(lambda ctx: ctx.ask_user("Well?", user_id=ctx._instance.key))
    spec = guild_of(waiter.script, settings={"partitions": 1})
    async with Guild.connect(spec, redis_url) as client:
        async with Guild.run(spec, redis_url):
            await asyncio.gather(*(client.send(f"main/{number}", Go()) for number in range(1200)))
            await client.wait_idle()
        await client.user("7").answer((await client.user("7").questions())[0].id, "yes")
        await client.send("main/8", Go(text="queued behind the wait"))
        waiter.runs.clear()
        for _ in range(2):
            async with Guild.run(spec, redis_url) as guild:
                await client.ask("main/other", Go(text="served"))
                assert loaded(guild) <= {"7", "8", "other"}
                assert waiter.runs == ["7"]
        async with Guild.run(spec, redis_url):
            await client.user("8").answer((await client.user("8").questions())[0].id, "yes")
            await client.wait_idle()
            assert await notes(client, "main/8") == ["woke", "queued behind the wait"]


async def test_a_wait_is_not_trusted_after_a_worker_of_format_1_has_held_the_partition(
    redis_url, redis_server
):
    waiter = Waiter()
    spec = guild_of(waiter.script, settings={"partitions": 1})
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    redis_server.call("HINCRBY", "guild:{test}:leases", "main:0", 1)  # It raises the epoch, and no more.
    async with Guild.run(spec, redis_url):
        await eventually(lambda: len(waiter.runs) == 2)


async def test_a_handler_that_also_waits_for_something_else_stays_in_memory(url):
    other = asyncio.Event()

    async def either(ctx):
        tasks = [asyncio.create_task(each) for each in (ctx.wait_for(Resume, timeout=3600), other.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    waiter = Waiter(either)
    async with Guild.run(guild_of(waiter.script, settings=NONE_LOADED), url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
        other.set()
        assert await eventually(lambda: notes(guild, "main")) == ["woke"]
        assert len(waiter.runs) == 1


async def test_a_cancel_and_a_busy_policy_reach_a_sleeping_handler(redis_url):
    spec = guild_of(Waiter().script, settings=NONE_LOADED, busy="reject")
    async with Guild.run(spec, redis_url) as guild:
        first = guild.ask_stream("main", Go())
        await eventually(lambda: "waiting" in leftovers(redis_url) and not loaded(guild))
        with pytest.raises(Busy):
            await guild.ask("main", Go())
        (wait,) = await guild._connection.broker.call("HVALS", "guild:{test}:waiting")
        await guild.cancel(orjson.loads(wait)["conversation"])
        with pytest.raises(Cancelled):
            await first.result()
        await guild.wait_idle()
    assert not leftovers(redis_url)


async def test_a_sleeping_handler_wakes_although_its_signal_was_trimmed_away(redis_url, redis_server):
    spec = guild_of(Waiter(lambda ctx: ctx.sleep(3600)).script, settings=NONE_LOADED)
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: "waiting" in leftovers(redis_url) and not loaded(guild))
        (journal,) = redis_server.call("HKEYS", "guild:{test}:waiting")
        redis_server.call("HSET", f"guild:{{test}}:journal:{journal}", "o0", "1 json null", "told", 1)
        redis_server.call("HDEL", "guild:{test}:waiting", journal)
        redis_server.call("HINCRBY", "guild:{test}:meta", "rings:signals", 1)
        await guild.cancel("any-later-signal")
        assert await eventually(lambda: notes(guild, "main")) == ["woke"]


async def test_an_unloaded_agent_is_closed_and_started_again(url):
    events = []

    class Careful(Agent):
        async def on_start(self):
            events.append("start")

        async def close(self):
            events.append("close")

        @event
        async def go(self, message: Go, ctx) -> None:
            await ctx.wait_for(Note, timeout=3600)
            events.append("woke")

    async with Guild.run(spec_of(main=Careful, settings=NONE_LOADED), url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: "close" in events)
        await guild.send("main", Note())
        await guild.wait_idle()
        assert events == ["start", "close", "start", "woke"]


@pytest.mark.one_shard
async def test_a_cancel_looks_at_no_other_conversation(redis_url, monkeypatch):
    async with Guild.run(guild_of(Waiter().script), redis_url) as guild:
        receipts = await asyncio.gather(*(guild.send(f"main/{number}", Go()) for number in range(300)))
        await guild.wait_idle()
        await guild.cancel(receipts[0].conversation_id)
        await guild.wait_idle()
        looks = []
        monkeypatch.setattr(
            "guild.handling.mailbox.Mailbox.loaded", lambda self: looks.append(self) or iter(self)
        )
        await guild.cancel(receipts[1].conversation_id)
        await guild.wait_idle()
        assert (looks, await guild._connection.broker.call("HLEN", "guild:{test}:waiting")) == ([], 298)


@pytest.mark.parametrize("settings", [{}, NONE_LOADED | {"read_ahead": 2, "max_waiting": 300}])
@pytest.mark.one_shard
async def test_a_message_that_came_in_time_wins_however_far_back_in_the_inbox_it_is(
    redis_url, redis_server, settings
):
    waiter, keys = Waiter(), range(600)
    spec = guild_of(waiter.script, settings={"partitions": 1}, retries=0)
    async with Guild.connect(spec, redis_url) as client:
        async with Guild.run(spec, redis_url):
            await asyncio.gather(*(client.send(f"main/{key}", Go()) for key in keys))
            await client.wait_idle()
        await asyncio.gather(*(client.send(f"main/{key}", Resume()) for key in keys[::2]))
        for timer in redis_server.call("ZRANGE", "guild:{test}:timers", 0, -1):
            redis_server.call("ZADD", "guild:{test}:timers", 0, timer)
        async with Guild.run(spec, redis_url, agents=["peer"]):
            await eventually(lambda: "timers" not in leftovers(redis_url))
    spec = guild_of(waiter.script, settings={"partitions": 1, **settings}, retries=0)
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle(60)
        assert [await notes(guild, f"main/{key}") for key in keys] == [["woke"], []] * 300


async def test_a_handler_is_still_listed_as_waiting_after_signals_were_missed(url):
    async def script(state, message, ctx):
        for _ in range(3):
            state.texts.append((await ctx.wait_for(Note, timeout=3600)).text)

    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        for text in "ab":
            await guild.send("main", Note(text=text))
            await guild.wait_idle()
            guild._worker.tenures[0]._look_at_everything()
        assert await notes(guild, "main") == ["a", "b"]


async def test_a_handler_that_leaves_memory_is_freed_without_a_collection(redis_url):
    def journals():
        return sum(type(each) is Journal for each in gc.get_objects())

    async with Guild.run(guild_of(Waiter().script, settings=NONE_LOADED), redis_url) as guild:
        gc.collect()
        before = journals()
        gc.disable()
        try:
            await guild.send("main", Go())
            await eventually(lambda: "waiting" in leftovers(redis_url) and not loaded(guild))
            assert journals() <= before
        finally:
            gc.enable()

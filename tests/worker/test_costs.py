"""A worker's reads and searches cost what its work does, and agents cannot fill Redis with new work."""

import asyncio

import pytest

from guild import Guild, Overloaded
from guild.core.settings import MIB
from guild.streams.follower import Follower
from guild.worker.partitions import search
from tests.support.scripted import Go, Note, Resume, guild_of, notes
from tests.support.waiting import eventually


async def ignore(state, message, ctx):
    pass


async def test_a_backlog_is_read_a_few_megabytes_at_a_time_even_if_small_messages_come_first(
    redis_url, monkeypatch
):
    reads = []
    for name in ("_catch_up", "_wait_for_entries"):

        async def counted(*arguments, read=getattr(Follower, name)):  # noqa: B008
            streams = await read(*arguments)
            reads.append(sum(len(fields[-1]) for _, entries in streams for _, fields in entries))
            return streams

        monkeypatch.setattr(Follower, name, counted)
    spec = guild_of(ignore)
    async with Guild.connect(spec, redis_url) as client:
        await asyncio.gather(*(client.send(f"main/{number}", Go()) for number in range(300)))
        for number in range(60):
            await client.send(f"main/{number}", Go(text="x" * MIB))
        async with Guild.run(spec, redis_url):
            await client.wait_idle()
    assert sum(reads) > 60 * MIB
    assert max(reads) < 10 * MIB


@pytest.mark.parametrize("read_ahead", [8192, 16], ids=["in memory", "spilled"])
async def test_a_wait_does_not_look_at_the_messages_of_other_types_again(redis_url, monkeypatch, read_ahead):
    async def script(state, message, ctx):
        await ctx.wait_for(Resume)

    looks, entry_order = [], search.entry_order
    monkeypatch.setattr(search, "entry_order", lambda each: looks.append(each) or entry_order(each))
    spec, count = guild_of(script, settings={"read_ahead": read_ahead}), 300
    async with Guild.connect(spec, redis_url) as client:
        await asyncio.gather(*(client.send("main", each) for each in [Go()] * count + [Resume()] * count))
        async with Guild.run(spec, redis_url):
            await client.wait_idle()
            assert await client.dead_letters() == []
    assert count < len(looks) < 50 * count


async def test_delayed_sends_count_against_the_backlog_until_they_are_handled_or_cancelled(url):
    async with Guild.run(guild_of(ignore, settings={"max_backlog": 3}), url) as guild:
        receipts = [await guild.send("main", Go(), delay=3600) for _ in range(3)]
        for options in ({}, {"delay": 3600}):
            with pytest.raises(Overloaded, match="max_backlog"):
                await guild.send("main", Go(), **options)
        await guild.cancel(receipts[0].conversation_id)
        await guild.send("main", Go(), delay=3600)
        await guild._connection.write_everywhere(lambda batch: batch.advance_clock(3_600_000))
        await guild.wait_idle()
        await asyncio.gather(*(guild.send("main", Go(), delay=3600) for _ in range(3)))


@pytest.mark.parametrize("how", [{"detach": True}, {"delay": 0.001}], ids=["detached", "delayed"])
async def test_new_work_for_a_full_agent_waits_and_none_is_lost(redis_url, redis_server, how, caplog):
    async def script(state, message, ctx):
        await ctx.send("peer", Note(text=message.text), **how)

    spec = guild_of(script, settings={"max_backlog": 20, "partitions": 1})
    async with Guild.run(spec, redis_url, agents=["main"]) as guild:
        for number in range(20):
            await guild.ask("main", Go(text=str(number)))
        for number in range(20, 35):
            await guild.send("main", Go(text=str(number)))
        await eventually(lambda: "max_backlog is reached" in caplog.text)
        assert redis_server.call("XLEN", "guild:{test}:inbox:peer:0") <= 22
        async with Guild.run(spec, redis_url, agents=["peer"]):
            await eventually(lambda: all_there(guild))


async def all_there(guild):
    return await notes(guild) == [str(number) for number in range(35)]


async def test_a_loop_of_delayed_messages_goes_on_in_a_full_inbox(redis_url):
    async def script(state, message, ctx):
        state.texts.append("tick")
        if len(state.texts) < 5:
            await ctx.send("main", Go(), delay=0.001)

    async with Guild.run(guild_of(script, settings={"max_backlog": 1}), redis_url) as guild:
        await guild.send("main", Go())

        async def done():
            return len(await notes(guild, "main")) == 5

        await eventually(done)


async def test_plain_handlers_in_a_row_share_a_task(url, monkeypatch):
    monkeypatch.setattr("guild.worker.partitions.instance._BURST_SECONDS", 60)
    tasks = set()

    async def script(state, message, ctx):
        tasks.add(asyncio.current_task().get_name())

    async with Guild.run(guild_of(script), url) as guild:
        await asyncio.gather(*(guild.send("main", Go()) for _ in range(100)))
        await guild.wait_idle()
    assert 0 < len(tasks) < 20

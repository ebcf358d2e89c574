"""A script either writes all that it was given or nothing, whatever has become of the keys."""

import asyncio
import inspect
import re
from pathlib import Path

import pytest

from guild import BrokerError, Guild
from guild.streams import scripts
from guild.streams.keys import Keys
from tests.faults.scenes import PATIENCE
from tests.support.scripted import Go, Note, Resume, guild_of, notes
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster
from tests.support.waiting import eventually

KEYS = Keys("test")
LUA = Path(scripts.__file__).parent / "lua"
ONE_PARTITION = {"partitions": 1}


async def fan_out(state, message, ctx):
    state.texts.append("sent")
    await ctx.send("peer", Note(text="first"))
    await ctx.tell_user("hello", user_id="ann")
    await ctx.publish("news", Note())
    await ctx.send("peer", Note(text="last"))


def test_every_script_that_writes_checks_types_and_every_key_has_one():
    writing = [path.stem for path in LUA.glob("*.lua") if scripts.writes(path.stem)]
    assert len(writing) >= 9
    # `room` names no key, and `restore` writes only to keys that it has just removed.
    assert {name for name in writing if "= wrong_type()" not in scripts._read(name)} == {"restore", "room"}
    kinds = set(re.findall(r'prefix(?:\}| \+ ")([a-z-]+)', inspect.getsource(Keys)))
    typed = set(re.findall(r"([a-z-]+)(?:'\])? = '", (LUA / "parts" / "types.lua").read_text()))
    assert kinds - {"absent"} == typed


async def test_a_message_for_an_overwritten_inbox_is_a_dead_letter_and_the_rest_commits_once(
    redis_url, redis_server
):
    async with Guild.run(
        guild_of(fan_out, settings=ONE_PARTITION), redis_url, agents=["main", "peer"]
    ) as guild:
        redis_server.call("SET", KEYS.inbox("proxy", 0), "not a stream")
        refused, accepted = await asyncio.gather(
            guild.user("ann").send("hi"), guild.send("main", Go()), return_exceptions=True
        )
        assert isinstance(refused, BrokerError)
        assert re.search(r"inbox:proxy:0 is a string.*Delete or rename", str(refused))
        (letter,) = await eventually(guild.dead_letters)
        assert (letter.reason, letter.conversation_id) == ("broken_inbox", accepted.conversation_id)
        redis_server.call("DEL", KEYS.inbox("proxy", 0))
        await guild.wait_idle()
        assert await notes(guild) == ["first", "last"]


@pytest.mark.parametrize("key", [KEYS.topic_log("news"), KEYS.topics, KEYS.handled])
async def test_a_commit_waits_until_any_other_overwritten_key_is_removed(
    redis_url, redis_server, key, caplog
):
    async with Guild.run(guild_of(fan_out), redis_url) as guild:
        redis_server.call("SET", key, "something else")
        await guild.send("main", Go())
        await eventually(lambda: f"The key {key} is a string" in caplog.text)
        assert (await notes(guild), await notes(guild, "main"), guild._worker.healthy) == ([], [], False)
        redis_server.call("DEL", key)
        await guild.wait_idle()
        assert (await notes(guild), await notes(guild, "main")) == (["first", "last"], ["sent"])


async def test_damaged_statistics_fail_no_commit(redis_url, redis_server):
    async with Guild.run(guild_of(fan_out), redis_url) as guild:
        redis_server.call("HSET", KEYS.counts, "main:ok", "many")
        redis_server.call("XADD", KEYS.handled, "99999-0", "rows", "[]")
        await guild.send("main", Go())
        await guild.wait_idle()
        assert await notes(guild) == ["first", "last"]


async def test_a_commit_that_empties_a_key_is_refused_up_front_while_the_slot_moves():
    in_hand, go_on = asyncio.Event(), asyncio.Event()

    async def script(state, message, ctx):
        await ctx.wait_for(Resume, timeout=3600)
        in_hand.set()
        await go_on.wait()
        await ctx.send("peer", Note(text="once"))

    with Cluster(shards=2) as cluster:
        async with Guild.run(guild_of(script, settings=ONE_PARTITION), cluster.url) as guild:
            for message in (Go(), Resume()):
                await guild.send("main", message)
            await in_hand.wait()
            await guild._worker.tenures[0].committer.drain()
            source = cluster.owner(KEYS.meta)
            # Redis starts a script only if all its keys exist, as they do in a guild that has seen some use.
            await guild.cancel((await guild.publish("news", Note())).conversation_id)
            await guild.ask("peer", Note(text="used"))
            await guild.send("peer", Note(), delay=3600)
            source.call("HSET", KEYS.waiting, "other", "{}")
            move = cluster.begin_move(KEYS.meta)
            go_on.set()
            await eventually(lambda: guild._worker.tenures[0].committer._writer.link.failing)
            assert source.call("XLEN", KEYS.inbox("peer", 0)) == 0
            await asyncio.to_thread(move.finish)
            await eventually(lambda: len_of(guild, 2), PATIENCE)
            assert await notes(guild) == ["used", "once"]


async def len_of(guild, count):
    return len(await notes(guild)) >= count


async def test_restarts_of_redis_are_not_counted_as_crashes_of_the_worker():
    runs, finish = [], asyncio.Event()

    async def slow():
        runs.append(1)
        await finish.wait()

    async def script(state, message, ctx):
        await ctx.step("slow", slow)
        state.texts.append("done")

    with RedisServer("appendonly yes\nappendfsync always") as server:
        async with Guild.run(guild_of(script, settings={"lease": 1, "max_crashes": 1}), server.url) as guild:
            await guild.send("main", Go())
            for count in range(1, 6):
                await eventually(lambda count=count: len(runs) == count, PATIENCE)
                server.kill()
                server.start()
            finish.set()
            await guild.wait_idle(PATIENCE)
            assert (await guild.dead_letters(), await notes(guild, "main")) == ([], ["done"])


async def test_a_timer_of_a_kind_that_a_later_release_added_is_kept(redis_url, redis_server):
    async with Guild.run(guild_of(fan_out), redis_url):
        redis_server.call("HSET", KEYS.timer_data, "later", '{"kind": "later"}')
        redis_server.call("ZADD", KEYS.timers, 1, "later")
        await eventually(lambda: float(redis_server.call("ZSCORE", KEYS.timers, "later")) > 1)
        assert redis_server.call("HEXISTS", KEYS.timer_data, "later")

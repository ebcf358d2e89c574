"""A busy guild stops at any moment, and leaves nothing behind."""

import asyncio
import random
import threading

from guild import Guild
from guild.worker.tenure import Tenure
from tests.faults.scenes import PATIENCE, assert_each_arrived_once_in_order, relay_spec, send_numbers
from tests.support.scripted import Go, guild_of, notes
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

ROUNDS = 200


async def test_a_busy_guild_that_is_stopped_at_any_moment_leaves_no_task_thread_or_connection(caplog):
    # A stop that waited for any of these would outlast the test.
    spec = relay_spec(lease=3600, blocked_loop_limit=3600, grace=3600, redis_timeout=3600)
    chance, keys = random.Random(12), ["a", "b", "c"]

    async def serve(up):
        async with Guild.run(spec, server.url):
            up.set()
            await asyncio.Event().wait()

    def connections():
        return len(server.call("CLIENT", "LIST").splitlines())

    with RedisServer() as server:
        async with Guild.connect(spec, server.url) as client:
            await send_numbers(client, [0], keys)
            tasks, threads, connected = asyncio.all_tasks(), set(threading.enumerate()), connections()
            for turn in range(ROUNDS):
                await send_numbers(client, range(1 + turn * 10, 11 + turn * 10), keys)
                serving = asyncio.create_task(serve(up := asyncio.Event()))
                if turn % 2:
                    await asyncio.wait_for(up.wait(), PATIENCE)
                for _ in range(chance.randrange(150)):
                    await asyncio.sleep(0)
                serving.cancel()
                await asyncio.wait([serving], timeout=PATIENCE)

                assert serving.cancelled()
                assert asyncio.all_tasks() == tasks
                await eventually(lambda: connections() <= connected, interval=0.001)
                await eventually(lambda: set(threading.enumerate()) <= threads, interval=0.001)
                assert server.call("ZCARD", "guild:{test}:heartbeats") == 0

            async with Guild.run(spec, server.url):
                await assert_each_arrived_once_in_order(client, 1 + ROUNDS * 10, keys)
    assert caplog.text == ""


async def test_a_handler_that_began_during_the_start_gets_its_grace(redis_url, monkeypatch, caplog):
    began, may_end, begin = asyncio.Event(), asyncio.Event(), Tenure.begin

    async def begin_slowly(tenure):
        await begin(tenure)
        await may_end.wait()

    async def script(state, message, ctx):
        began.set()
        await may_end.wait()
        state.texts.append("finished")

    async def serve():
        async with Guild.run(spec, redis_url):
            raise AssertionError("It was stopped before it had started.")

    monkeypatch.setattr(Tenure, "begin", begin_slowly)
    caplog.set_level("INFO", "guild")
    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        await client.send("main", Go())
        serving = asyncio.create_task(serve())
        await began.wait()
        serving.cancel()
        await eventually(lambda: "Draining" in caplog.text)
        may_end.set()
        await asyncio.wait([serving])
        assert serving.cancelled()
        assert await notes(client, "main") == ["finished"]

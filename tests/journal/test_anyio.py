"""anyio, which many libraries use, cancels a task again in every loop turn until it has left the scope."""

import asyncio

import anyio
import pytest

from guild import Guild, RemoteError, Retry
from tests.support.scripted import Go, Note, Resume, across_a_restart, guild_of, notes


async def held(ctx, key="slow"):
    await ctx.ask(f"peer/{key}", Note(text="hold"))


async def in_a_task_group(ctx):
    async def tidy_afterwards():
        try:
            await held(ctx)
        finally:
            await ctx.step("tidy", asyncio.sleep, 0)

    async with asyncio.TaskGroup() as group:
        group.create_task(tidy_afterwards())


async def in_a_gather(ctx):
    await asyncio.gather(held(ctx, "one"), held(ctx, "two"))


async def in_a_task(ctx):
    await asyncio.create_task(held(ctx))


ENDLESS = {
    "ask": held,
    "ask_anyone": lambda ctx: ctx.ask_anyone("Well?", ["ann", "bob"]),
    "gather": lambda ctx: ctx.gather(["peer/one", "peer/two"], Note(text="hold")),
    "in a gather": in_a_gather,
    "in a task": in_a_task,
    "in a task group": in_a_task_group,
    "sleep": lambda ctx: ctx.sleep(600),
    "step": lambda ctx: ctx.step("slow", asyncio.sleep, 600),
    "wait_for": lambda ctx: ctx.wait_for(Note),
}


async def first_line():
    async def lines():
        async with anyio.create_task_group():
            yield "first"

    return await anext(lines())


@pytest.mark.parametrize("call", ENDLESS)
async def test_a_race_in_a_task_group_ends_and_is_replayed(redis_url, call):
    async def script(state, message, ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(ENDLESS[call], ctx)
            await ctx.ask("peer", Note(text="winner"))
            group.cancel_scope.cancel()
        await ctx.wait_for(Resume)
        return "done"

    assert await across_a_restart(guild_of(script), redis_url) == "done"
    async with Guild.connect(guild_of(script), redis_url) as client:
        assert await notes(client) == ["winner"]


@pytest.mark.parametrize("call", ENDLESS)
async def test_a_cancel_scope_ends_a_call(url, call):
    async def script(state, message, ctx):
        with anyio.move_on_after(0.05) as scope:
            await ENDLESS[call](ctx)
        return [scope.cancelled_caught, (await ctx.ask("peer", Note(text="after"), expect=Note)).text]

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), timeout=20) == [True, "AFTER"]


@pytest.mark.parametrize("in_a_branch", [False, True])
async def test_a_step_that_is_cancelled_by_its_own_leftovers_keeps_its_result(url, in_a_branch):
    calls = []

    async def read():
        calls.append("read")
        return await first_line()

    async def script(state, message, ctx):
        step = ctx.step("read", read)
        line = await (asyncio.create_task(step) if in_a_branch else step)
        return await ctx.ask("peer", Note(text=line))

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), expect=Note, timeout=20) == Note(text="FIRST")
    assert calls == ["read"]


async def test_a_step_that_fails_and_leaves_a_task_group_behind_is_retried(url):
    calls = []

    async def read():
        calls.append(await first_line())
        if len(calls) == 1:
            raise ConnectionError
        return len(calls)

    async def script(state, message, ctx):
        return await ctx.step("read", read, retry=Retry(attempts=2, delay=0.05))

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), timeout=20) == 2


@pytest.mark.parametrize("waits_in", ["a call", "a step", "plain asyncio"])
async def test_what_a_step_left_behind_does_not_cancel_its_handler_later(url, waits_in):
    calls, may_close, closed = [], asyncio.Event(), asyncio.Event()

    async def lines():
        try:
            async with anyio.create_task_group():
                try:
                    yield "first"
                finally:
                    await may_close.wait()
        finally:
            closed.set()

    async def read():
        calls.append("read")
        return await anext(lines())

    async def outwait():
        await closed.wait()
        await asyncio.sleep(0)

    async def script(state, message, ctx):
        line = await ctx.step("read", read)
        may_close.set()
        if waits_in != "a call":
            await (ctx.step("outwait", outwait) if waits_in == "a step" else outwait())
        await ctx.sleep(0.05)
        return line

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), timeout=20) == "first"
    assert calls == ["read"]


async def test_a_handler_that_is_cancelled_by_its_own_leftovers_fails_like_any_other(url):
    async def script(state, message, ctx):
        if not message.text:
            await first_line()
            await ctx.sleep(600)
        return message.text

    async with Guild.run(guild_of(script), url) as guild:
        with pytest.raises(RemoteError, match="CancelledError"):
            await guild.ask("main", Go(), timeout=20)
        assert await guild.ask("main", Go(text="next"), timeout=20) == "next"


@pytest.mark.parametrize("with_children", [False, True])
async def test_the_losers_of_a_race_end_in_the_same_order_on_every_run(redis_url, with_children):
    orders = []

    async def script(state, message, ctx):
        order = []

        async def loser(number):
            try:
                async with asyncio.TaskGroup() as children:
                    children.create_task(ctx.sleep(600)) if with_children else await ctx.sleep(600)
            finally:
                order.append(number)

        async with anyio.create_task_group() as group:
            for number in range(8):
                group.start_soon(loser, number)
            await ctx.ask("peer", Note(text="winner"))
            group.cancel_scope.cancel()
        orders.append(order)
        await ctx.wait_for(Resume)

    await across_a_restart(guild_of(script), redis_url)
    assert orders == [[*range(8)]] * 2


async def test_under_a_standing_cancel_no_result_comes_while_another_branch_can_run(url):
    async def script(state, message, ctx):
        done = []

        async def tidy_afterwards():
            try:
                await ctx.sleep(600)
            finally:
                await crunching

        async def loser():
            async with asyncio.TaskGroup() as group:
                group.create_task(tidy_afterwards())

        async def crunch():
            await ctx.sleep(0.05)
            counting = asyncio.create_task(count())
            for number in range(2000):
                done.append(number)
                await asyncio.sleep(0)
            return await counting

        async def count():
            await ctx.step("at once", asyncio.sleep, 0)
            return len(done)

        async with anyio.create_task_group() as group:
            group.start_soon(loser)
            await ctx.ask("peer", Note(text="winner"))
            crunching = asyncio.create_task(crunch())
            group.cancel_scope.cancel()
        return await crunching

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), timeout=20) == 2000


async def test_no_result_comes_while_a_shielded_clean_up_can_run(url):
    async def script(state, message, ctx):
        done, began = [], asyncio.Event()

        async def loser():
            try:
                await ctx.sleep(600)
            finally:
                with anyio.CancelScope(shield=True):
                    began.set()
                    for number in range(2000):
                        done.append(number)
                        await asyncio.sleep(0)

        async def count():
            await began.wait()
            await ctx.step("at once", asyncio.sleep, 0)
            return len(done)

        counting = asyncio.create_task(count())
        async with anyio.create_task_group() as group:
            group.start_soon(loser)
            await ctx.ask("peer", Note(text="winner"))
            group.cancel_scope.cancel()
        return await counting

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go(), timeout=20) == 2000

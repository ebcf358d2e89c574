"""anyio, which many libraries use, cancels a task again in every loop turn until it has left the scope."""

import asyncio

import anyio
import pytest

from guild import Guild, RemoteError
from tests.support.scripted import Go, Note, Resume, across_a_restart, guild_of, notes

ENDLESS = {
    "ask": lambda ctx: ctx.ask("peer/slow", Note(text="hold")),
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

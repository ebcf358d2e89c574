"""What one handler does to its task, its context or its run reaches no other message."""

import asyncio
import contextvars
from contextlib import suppress

import pytest

from guild import Guild
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Note, Resume, guild_of, notes, scripted
from tests.support.waiting import eventually


async def test_a_context_variable_does_not_reach_the_next_message(url):
    tenant = contextvars.ContextVar("tenant", default="nobody")

    async def script(state, message, ctx):
        state.texts.append(tenant.get())
        tenant.set(message.text)

    async with Guild.run(guild_of(script), url) as guild:
        await asyncio.gather(*(guild.send("main", Go(text=str(number))) for number in range(50)))
        await guild.wait_idle()
        assert await notes(guild, "main") == ["nobody"] * 50


@pytest.mark.parametrize(("scope", "shares"), [("shared", True), ("user", False)])
async def test_instances_share_a_task_only_if_they_are_nobodys_own(url, scope, shares):
    tasks = []

    async def script(state, message, ctx):
        tasks.append(asyncio.current_task().get_name())

    spec = spec_of(main=(scripted(script), {"scope": scope, "concurrency": 1, "partitions": 1}))
    async with Guild.connect(spec, url) as client:
        await asyncio.gather(*(client.send(f"main/{number}", Go()) for number in range(20)))
        async with Guild.run(spec, url) as guild:
            await guild.wait_idle()
    assert (len(tasks), len(set(tasks)) < 20) == (20, shares)


async def test_a_step_leaves_nothing_in_its_handlers_task(url):
    tenant = contextvars.ContextVar("tenant", default="nobody")

    async def meddle():
        tenant.set("the step")
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.sleep(60)
        return id(asyncio.current_task())

    async def script(state, message, ctx):
        shared = await ctx.step("meddle", meddle) == id(asyncio.current_task())
        await ctx.step("again", meddle)
        return [shared, tenant.get(), asyncio.current_task().cancelling()]

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go()) == [False, "nobody", 0]


async def test_a_handler_that_cancels_itself_fails_like_any_other(url):
    async def script(state, message, ctx):
        if not message.text:
            asyncio.current_task().cancel()
            await asyncio.sleep(3600)
        return message.text

    async with Guild.run(guild_of(script, settings={"partitions": 1}), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        assert (letter.error, letter.attempts) == ("CancelledError", 3)
        assert await guild.ask("main/other", Go(text="served")) == "served"


async def test_a_task_is_used_again_after_a_sleep_but_not_after_a_branch(url, monkeypatch):
    monkeypatch.setattr("guild.worker.partitions.instance._BURST_SECONDS", 60)
    tasks = []

    async def script(state, message, ctx):
        tasks.append(asyncio.current_task().get_name())
        await (asyncio.create_task(asyncio.sleep(0)) if message.text == "branch" else asyncio.sleep(1e-9))

    async with Guild.run(guild_of(script), url) as guild:
        await asyncio.gather(*(guild.send("main", Go(text=text)) for text in ("sleep", "branch", "last")))
        await guild.wait_idle()
    assert [task == tasks[0] for task in tasks] == [True, True, False]


async def test_a_forgotten_watchdog_does_not_cancel_the_next_message(url):
    async def script(state, message, ctx):
        if message.text == "careless":
            asyncio.get_running_loop().call_later(0.01, asyncio.current_task().cancel)
        else:
            await asyncio.sleep(0.05)
        state.texts.append(f"{message.text} {ctx.attempt}")

    async with Guild.run(guild_of(script), url) as guild:
        await asyncio.gather(*(guild.send("main", Go(text=text)) for text in ("careless", "next")))
        await guild.wait_idle()
        assert await notes(guild, "main") == ["careless 1", "next 1"]


@pytest.mark.parametrize("in_step", [False, True])
async def test_a_task_that_is_left_behind_cannot_cancel_the_next_message(url, in_step, monkeypatch):
    monkeypatch.setattr("guild.worker.partitions.instance._BURST_SECONDS", 60)
    next_began = asyncio.get_running_loop().create_future()

    async def set_watchdog():
        async def watch(task):
            await next_began
            task.cancel()

        watchdogs.append(asyncio.create_task(watch(asyncio.current_task())))

    watchdogs = []

    async def script(state, message, ctx):
        if message.text == "careless":
            await (ctx.step("careless", set_watchdog) if in_step else set_watchdog())
        elif not next_began.done():
            next_began.set_result(None)
            await asyncio.wait(watchdogs)
        state.texts.append(f"{message.text} {ctx.attempt}")

    async with Guild.run(guild_of(script), url) as guild:
        await asyncio.gather(*(guild.send("main", Go(text=text)) for text in ("careless", "next")))
        await guild.wait_idle()
        assert await notes(guild, "main") == ["careless 1", "next 1"]


async def test_a_task_that_a_handler_has_given_away_serves_no_other_message(url, monkeypatch):
    monkeypatch.setattr("guild.worker.partitions.instance._BURST_SECONDS", 60)
    holders = []

    async def script(state, message, ctx):
        if message.text == "careless":
            await asyncio.sleep(1e-9)
            holders.append(asyncio.current_task())  # As a cancel scope does that is never left.
        else:
            holders.pop().cancel()
            await asyncio.sleep(0)
        return message.text

    async with Guild.run(guild_of(script), url) as guild:
        texts = ["careless", "next"] * 3
        assert await asyncio.gather(*(guild.ask("main", Go(text=text)) for text in texts)) == texts


async def test_the_event_loop_is_as_it_was_while_no_handler_can_run(url):
    async def script(state, message, ctx):
        await asyncio.gather(ctx.ask("peer", Note()), ctx.wait_for(Resume))

    loop = asyncio.get_running_loop()
    before = set(vars(loop))
    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
        assert set(vars(loop)) == before
    assert (set(vars(loop)), loop.get_task_factory()) == (before, None)


async def test_a_run_that_was_left_behind_does_not_silence_its_successor(redis_url):
    runs, let_go = [], asyncio.Event()

    async def script(state, message, ctx):
        runs.append(asyncio.current_task())
        try:
            async with asyncio.timeout(3600):
                return await ctx.ask_user("Well?", user_id="ann")
        finally:
            while asyncio.current_task() is runs[0] and not let_go.is_set():
                with suppress(asyncio.CancelledError):
                    await let_go.wait()

    spec = guild_of(script)
    async with Guild.run(spec, redis_url) as guild:
        answer = guild.ask_stream("main", Go())
        (question,) = await eventually(guild.user("ann").questions)
        await guild.register(
            "main", guild._worker.hostings["main"].blueprint.cls
        )  # A new lease, in this tenure.
        await eventually(lambda: len(runs) == 2)
        await guild.wait_idle()
        let_go.set()
        await asyncio.wait([runs[0]])
        await guild.user("ann").answer(question.id, "fine")
        assert await answer.result() == "fine"

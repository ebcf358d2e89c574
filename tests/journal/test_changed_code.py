"""Handlers whose code changes while messages wait in them: parking, patches and resumed dead letters."""

import asyncio
import json
from contextlib import suppress
from functools import partial

import pytest

from guild import Agent, Context, Guild, InvalidValue, rpc
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Note, Resume, guild_of, leftovers, notes, parked, scripted
from tests.support.waiting import eventually


async def original(state, message, ctx):
    await ctx.step("reserve", partial(str, "seat"))
    await asyncio.gather(ctx.ask("peer", Note(text="a")), ctx.ask("peer", Note(text="b")))
    await ctx.wait_for(Resume, timeout=3600)
    state.texts.append("finished")


async def one_more_step(state, message, ctx):
    await ctx.step("check", int)
    await original(state, message, ctx)


async def swallows_the_mismatch(state, message, ctx):
    with suppress(BaseException):
        await ctx.step("check", int)
    await ctx.send("peer", Note(text="wrong"))


async def binds_another_argument(state, message, ctx):
    await ctx.step("reserve", partial(str, "bed"))


async def skips_a_step(state, message, ctx):
    await ctx.wait_for(Resume)


async def drops_a_branch(state, message, ctx):
    await ctx.step("reserve", partial(str, "seat"))
    await asyncio.gather(ctx.ask("peer", Note(text="a")))
    await ctx.wait_for(Resume)


async def changes_a_branch(state, message, ctx):
    await ctx.step("reserve", partial(str, "seat"))
    async with asyncio.timeout(3600):
        await asyncio.gather(ctx.ask("peer", Note(text="a")), ctx.ask("peer", Note(text="c")))


async def returns_early(state, message, ctx):
    state.texts.append("wrong")


async def raises_early(state, message, ctx):
    raise AttributeError("a slip")


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (one_more_step, "called step(check) where it had called step(reserve)"),
        (swallows_the_mismatch, "called step(check) where it had called step(reserve)"),
        (binds_another_argument, "called step(reserve) with other content"),
        (skips_a_step, "called wait_for(Resume) where it had called step(reserve)"),
        (drops_a_branch, "made no call where it had called ask(Note to peer/default)"),
        (changes_a_branch, "called ask(Note to peer/default) with other content"),
        (returns_early, "returned where it had called step(reserve)"),
        (raises_early, "failed with AttributeError: a slip, where it had called step(reserve)"),
    ],
)
async def test_other_code_parks_the_message_and_the_right_code_finishes_it(redis_url, changed, why):
    async with Guild.run(guild_of(original), redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(changed), redis_url) as guild:
        await guild.send("main", Resume())
        (stuck,) = await eventually(lambda: parked(guild))
        assert why in stuck.why
    async with Guild.run(guild_of(original), redis_url) as guild:
        await guild.wait_idle()
        assert (await notes(guild, "main"), await notes(guild)) == (["finished"], ["a", "b"])
        assert await guild.dead_letters() == []
    assert not leftovers(redis_url)


async def test_patched_is_false_only_for_a_handler_that_was_past_it(redis_url):
    async def before(state, message, ctx):
        await ctx.wait_for(Resume, timeout=3600)

    async def after(state, message, ctx):
        if ctx.patched("check"):
            await ctx.step("check", int)
        await ctx.wait_for(Resume, timeout=3600)
        state.texts += [str(ctx.patched("check")), str(ctx.patched("later"))]

    async with Guild.run(guild_of(before), redis_url) as guild:
        await guild.send("main/old", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(after), redis_url) as guild:
        await guild.send("main/new", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(after), redis_url) as guild:
        await asyncio.gather(guild.send("main/old", Resume()), guild.send("main/new", Resume()))
        await guild.wait_idle()
        assert (await notes(guild, "main/old"), await notes(guild, "main/new")) == (
            ["False", "True"],
            ["True"] * 2,
        )


async def test_patched_keeps_its_answer_through_a_retry_that_drops_the_calls_behind_it(redis_url):
    answers = []

    async def before(state, message, ctx):
        await ctx.ask("peer", Note(text="hold"), timeout=3600)

    async def after(state, message, ctx):
        answers.append(ctx.patched("new"))
        await ctx.ask("peer", Note(text="hold"), expect=Go if ctx.attempt == 1 else Note)

    async with Guild.run(guild_of(before), redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(after), redis_url) as guild:
        await guild.send("peer", Resume())
        await eventually(lambda: len(answers) == 2)
    assert answers == [False, False]


class Shop:
    def __init__(self):
        self.calls, self.broken = [], True

    def call(self, name):
        self.calls.append(name)
        if name == "ship" and self.broken:
            raise ConnectionError

    async def script(self, state, message, ctx):
        if message.text:
            return state.texts.append(message.text)
        await ctx.send("peer", Note(text="ordered"))
        for name in ("pay", "ship"):
            state.texts.append(f"will {name}")
            await ctx.step(name, self.call, name)
        await ctx.wait_for(Resume, timeout=3600)
        return state.texts.append("shipped")


@pytest.mark.parametrize("meanwhile", [[], ["another message"]])
async def test_a_resumed_dead_letter_goes_on_from_its_last_checkpoint(redis_url, meanwhile):
    shop = Shop()
    spec = guild_of(shop.script, retries=0)
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        assert not leftovers(redis_url)
        for text in meanwhile:
            await guild.send("main", Go(text=text))
        await guild.retry_dead(letter.id, resume=True)
        (letter,) = await eventually(guild.dead_letters)  # It can die and be resumed again.
        shop.broken = False
        await guild.retry_dead(letter.id, resume=True)
        await guild.wait_idle()
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Resume())
        await guild.wait_idle()
        assert await notes(guild, "main") == ["will pay", "will ship", *meanwhile, "shipped"]
        assert await notes(guild) == ["ordered"]
    assert shop.calls == ["pay", "ship", "ship", "ship"]
    assert not leftovers(redis_url)


async def test_a_plain_retry_of_a_resumed_dead_letter_starts_from_the_top(url):
    shop = Shop()
    async with Guild.run(guild_of(shop.script, retries=0), url) as guild:
        await guild.send("main", Go())
        for resume in (True, False):
            (letter,) = await eventually(guild.dead_letters)
            await guild.retry_dead(letter.id, resume=resume)
        await eventually(guild.dead_letters)
    assert shop.calls == ["pay", "ship", "ship", "pay", "ship"]


async def test_a_dead_letter_whose_journal_was_too_large_to_keep_says_so_and_stays(url):
    async def script(state, message, ctx):
        for name in "ab":
            await ctx.step(name, lambda: "x" * 900)
        raise ConnectionError

    async with Guild.run(guild_of(script, retries=0, settings={"max_message_bytes": 1000}), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        with pytest.raises(InvalidValue, match=r"cannot be resumed.*Retry it from the top"):
            await guild.retry_dead(letter.id, resume=True)
        assert await guild.dead_letters() == [letter]


async def answer_both_asks(guild):
    async def asked_again():
        return await notes(guild) == ["hold", "hold"]

    await guild.send("peer", Resume())
    await eventually(asked_again)
    await guild.send("peer", Resume())


@pytest.mark.parametrize(
    ("wait", "end_it"),
    [
        (lambda ctx: ctx.wait_for(Resume, timeout=3600), lambda guild: guild.send("main", Resume())),
        (lambda ctx: ctx.ask("peer", Note(text="hold")), answer_both_asks),
        (lambda ctx: ctx.sleep(0.5), Guild.wait_idle),
    ],
    ids=["wait_for", "ask", "sleep"],
)
async def test_a_resumed_handler_makes_again_the_calls_that_were_open_when_it_died(url, wait, end_it):
    shop = Shop()

    async def script(state, message, ctx):
        async def ship():
            await ctx.step("pack", int)
            shop.call("ship")

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(wait(ctx))
            tasks.create_task(ship())
        state.texts.append("shipped")

    async with Guild.run(guild_of(script, retries=0), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        shop.broken = False
        await guild.retry_dead(letter.id, resume=True)
        await end_it(guild)
        assert await eventually(lambda: notes(guild, "main")) == ["shipped"]


async def test_a_resumed_handler_does_not_repeat_a_change_that_its_clean_up_committed(url):
    shop = Shop()

    async def script(state, message, ctx):
        if message.text:
            return state.texts.append(message.text)
        await ctx.step("pack", int)
        state.texts.append("paid")
        try:
            shop.call("ship")
        except ConnectionError:
            await ctx.step("alert", int)
            raise
        return await ctx.flush()

    async with Guild.run(guild_of(script, retries=0), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        await guild.send("main", Go(text="another message"))
        shop.broken = False
        await guild.retry_dead(letter.id, resume=True)
        await guild.wait_idle()
        assert await notes(guild, "main") == ["paid", "another message"]


async def test_a_message_that_killed_its_workers_can_be_resumed(redis_url, redis_server):
    may_ship = asyncio.Event()

    async def script(state, message, ctx):
        for name in ("pay", "pack"):
            await ctx.step(name, int)
        await ctx.send("peer", Note(text="packed"))
        await ctx.step("ship", may_ship.wait)
        state.texts.append("shipped")

    spec = guild_of(script, settings={"grace": 0.05})
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: notes(guild))
    (key,) = redis_server.call("KEYS", "*:progress:main:*")
    ((entry_id, progress),) = redis_server.client().hgetall(key).items()
    redis_server.call("HSET", key, entry_id, json.dumps(json.loads(progress) | {"crashes": 50}))
    may_ship.set()
    async with Guild.run(spec, redis_url) as guild:
        (letter,) = await eventually(guild.dead_letters)
        assert letter.reason == "crashed"
        await guild.retry_dead(letter.id, resume=True)
        assert await eventually(lambda: notes(guild, "main")) == ["shipped"]


async def test_the_failures_of_bad_code_use_up_no_attempt(redis_url):
    async def script(state, message, ctx):
        await original(state, message, ctx)
        state.texts.append(f"attempt {ctx.attempt}")

    async with Guild.run(guild_of(script), redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(raises_early), redis_url) as guild:
        await guild.send("main", Resume())
        await eventually(lambda: parked(guild))
    async with Guild.run(guild_of(script), redis_url) as guild:
        await guild.wait_idle()
        assert await notes(guild, "main") == ["finished", "attempt 1"]


async def test_a_call_that_a_resume_made_again_is_not_made_a_third_time(url):
    shop = Shop()

    async def script(state, message, ctx):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(ctx.step("ship", shop.call, "ship"))
            await ctx.ask("peer", Note(text="hold"))
        state.texts.append("shipped")

    async with Guild.run(guild_of(script, retries=0, settings={"max_loaded_waiting": 0}), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        shop.broken = False
        await guild.retry_dead(letter.id, resume=True)
        await answer_both_asks(guild)
        assert await eventually(lambda: notes(guild, "main")) == ["shipped"]
        await guild.wait_idle()
        assert await notes(guild) == ["hold", "hold"]


async def test_a_resumed_ask_may_agree_again(url):
    shop, told = Shop(), asyncio.Event()

    class Agreeing(Agent):
        @rpc
        async def answer(self, message: Note, ctx: Context) -> None:
            await ctx.agree()
            if shop.broken:
                ctx.defer()

    async def script(state, message, ctx):
        async def tell():
            await ctx.step("tell", int)
            told.set()

        async def ship():
            await told.wait()
            shop.call("ship")

        await asyncio.gather(ctx.ask("peer", Note(), on_agree=tell), ctx.step("ship", ship))
        state.texts.append("shipped")

    async with Guild.run(spec_of(main=scripted(script, retries=0), peer=Agreeing), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        shop.broken = False
        await guild.retry_dead(letter.id, resume=True)
        assert await eventually(lambda: notes(guild, "main")) == ["shipped"]


async def clean_up_commits_last(state, ctx, ship):
    try:
        await ctx.step("ship", ship)
    finally:
        state.texts.append("once")
        await ctx.step("release", int)


async def a_wait_commits_last(state, ctx, ship):
    async def other():
        await ctx.flush()
        state.texts.append("once")
        await ctx.send("main", Resume())

    waiting = asyncio.create_task(ctx.wait_for(Resume))
    await other()
    await ctx.flush()
    state.texts.append("later")
    await waiting
    ship()


@pytest.mark.parametrize("shape", [clean_up_commits_last, a_wait_commits_last])
async def test_a_resume_that_would_count_a_change_twice_is_refused(url, shape):
    shop = Shop()

    async def script(state, message, ctx):
        if message.text:
            return state.texts.append(message.text)
        return await shape(state, ctx, partial(shop.call, "ship"))

    async with Guild.run(guild_of(script, retries=0), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        await guild.send("main", Go(text="another message"))
        await guild.wait_idle()
        before, shop.broken = await notes(guild, "main"), False
        await guild.retry_dead(letter.id, resume=True)
        (letter,) = await eventually(guild.dead_letters)
        assert "a change would count twice" in letter.error
        assert await notes(guild, "main") == before

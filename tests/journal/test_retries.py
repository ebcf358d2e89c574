"""A retry tells its own calls from those that a failed attempt made on its way out."""

import asyncio

import pytest

from guild import Guild
from tests.support.scripted import Go, Note, guild_of, notes
from tests.support.waiting import eventually


async def fail_at_first(ctx):
    def flaky():
        if ctx.attempt == 1:
            raise ConnectionError

    await ctx.step("flaky", flaky)


async def sent_by(script, url):
    async with Guild.run(guild_of(script, retries=1), url) as guild:
        await guild.ask("main", Go(), timeout=10)
        await guild.wait_idle()
        return await notes(guild)


@pytest.mark.parametrize(
    "commit", [lambda ctx: ctx.flush(), lambda ctx: ctx.sleep(0)], ids=["flush", "sleep"]
)
async def test_a_nameless_checkpoint_is_not_taken_for_that_of_a_clean_up(url, commit):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
            await commit(ctx)
        finally:
            await ctx.send("peer", Note(text="release"))
            await commit(ctx)

    assert await sent_by(script, url) == ["release"]


async def test_a_send_goes_out_although_a_skipped_clean_up_sent_the_very_same(url):
    async def switch_off(ctx):
        await ctx.send("peer", Note(text="off"))
        await ctx.flush()

    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
        except ConnectionError:
            await switch_off(ctx)
            raise
        await switch_off(ctx)

    assert await sent_by(script, url) == ["off", "off"]


async def test_a_clean_up_after_the_handlers_own_error_stands_once(url):
    async def script(state, message, ctx):
        try:
            if ctx.attempt == 1:
                raise ConnectionError
            await ctx.ask("peer", Note(text="work"))
        finally:
            await ctx.send("peer", Note(text="release"))
            await ctx.flush()

    assert await sent_by(script, url) == ["release", "work"]


async def test_a_question_that_a_task_group_withdrew_is_put_again(url):
    asked = asyncio.Event()

    async def script(state, message, ctx):
        async def other():
            await asked.wait()
            await fail_at_first(ctx)

        async with asyncio.TaskGroup() as group:
            answer = group.create_task(ctx.ask_user("Well?", user_id="ann"))
            group.create_task(other())
        return answer.result()

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        result, ann = guild.ask_stream("main", Go()), guild.user("ann")
        (first,) = await eventually(ann.questions)
        asked.set()

        async def asked_again():
            return [each for each in await ann.questions() if each.id != first.id]

        (second,) = await eventually(asked_again)
        await ann.answer(second.id, "fine")
        assert await result.result() == "fine"


async def test_a_handover_keeps_the_pause_before_a_retry(redis_url):
    attempts = []

    async def script(state, message, ctx):
        if not message.text:
            attempts.append(ctx.attempt)
            raise ConnectionError

    spec = guild_of(script, settings={"retry_delay": 3600, "retry_max_delay": 3600, "partitions": 1})
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: attempts)
    async with Guild.run(spec, redis_url) as guild:
        await guild.ask("main/behind-it", Go(text="quiet"))
        assert attempts == [1]
        await guild._connection.write_everywhere(lambda batch: batch.advance_clock(3_600_000))
        await eventually(lambda: attempts == [1, 2])

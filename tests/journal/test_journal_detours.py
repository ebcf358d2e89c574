"""Handlers whose runs take different paths: through an error's clean-up, or past the loser of a race."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from guild import Agent, Context, Guild, RemoteError, event
from guild.cli.internals import connection_of
from tests.support.guilds import spec_of
from tests.support.scripted import Count, Go, Note, Resume, across_a_restart, guild_of, notes
from tests.support.waiting import eventually


async def fail_at_first(ctx, name="flaky", attempts=1):
    def flaky():
        if ctx.attempt <= attempts:
            raise ConnectionError

    await ctx.step(name, flaky)


@pytest.mark.parametrize("fails", [False, True])
async def test_what_a_failed_run_did_on_its_way_out_stands_once_after_a_restart(redis_url, fails):
    waits = asyncio.Event()

    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
            await ctx.send("peer/other", Note())
            waits.set()
            await ctx.wait_for(Resume)
            if fails:
                raise ConnectionError
        finally:
            state.texts.append("alerted")
            await ctx.send("peer", Note(text="alert"))
            await ctx.flush()

    spec = guild_of(script, retries=1)
    with pytest.raises(RemoteError) if fails else nullcontext():
        await across_a_restart(spec, redis_url, before=lambda _: eventually(waits.is_set))
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle(timeout=10)
        assert (await notes(guild, "main"), await notes(guild)) == (["alerted"], ["alert"])


async def test_a_restart_during_a_clean_up_does_not_spoil_the_retry(redis_url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
        finally:
            await ctx.wait_for(Resume)
        return "done"

    assert await across_a_restart(guild_of(script, retries=1), redis_url) == "done"


async def test_an_outer_clean_up_is_not_repeated_after_an_inner_one(url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx, "connect")
            await ctx.flush()
            try:
                await fail_at_first(ctx, "work", attempts=2)
            finally:
                await ctx.step("disconnect", lambda: None)
        finally:
            state.texts.append("released")
            await ctx.send("peer", Note(text="release"))
            await ctx.step("log", lambda: None)

    async with Guild.run(guild_of(script, retries=2), url) as guild:
        await guild.ask("main", Go())
        await guild.wait_idle(timeout=10)
        assert (await notes(guild, "main"), await notes(guild)) == (["released"], ["release"])


async def test_a_clean_up_whose_own_step_failed_is_not_repeated(url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx, "connect")
            try:
                await fail_at_first(ctx, "work", attempts=2)
            finally:
                await ctx.step("disconnect", lambda: None)
        finally:
            await ctx.send("peer", Note(text="release"))
            await fail_at_first(ctx, "log")

    async with Guild.run(guild_of(script, retries=2), url) as guild:
        await guild.ask("main", Go())
        await guild.wait_idle(timeout=10)
        assert await notes(guild) == ["release"]


async def test_a_send_of_a_clean_up_that_the_retry_has_passed_stands_for_no_later_one(url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
            await ctx.send("peer", Note(text="on"))
        except ConnectionError:
            await ctx.send("peer", Note(text="off"))
            await ctx.step("alert", lambda: None)
            raise
        finally:
            await ctx.step("unlock", lambda: None)
        await ctx.send("peer", Note(text="off"))

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        await guild.ask("main", Go())
        await guild.wait_idle(timeout=10)
        assert await notes(guild) == ["off", "on", "off"]


async def test_a_replay_does_not_put_an_earlier_checkpoint_over_a_later_one(redis_url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
        finally:
            await ctx.flush()
        state.texts.append("paid")
        await ctx.send("peer", Note(text="pay"))
        await ctx.ask("peer/slow", Note(text="hold"))
        raise ConnectionError

    spec = guild_of(script, retries=1)
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: notes(guild, "peer/slow"))
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("peer/slow", Resume())
        await eventually(guild.dead_letters)
        assert (await notes(guild, "main"), await notes(guild)) == (["paid"], ["pay"])


@pytest.mark.parametrize("call", ["ask", "step", "flush"])
async def test_a_retry_that_gets_past_the_error_commits_its_state_again(url, call):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
        except ConnectionError:
            await ctx.step("log", lambda: None)
            raise
        state.texts.append("paid")
        match call:
            case "ask":
                await ctx.ask("peer", Note())
            case "step":
                await ctx.step("pay", lambda: None)
            case "flush":
                await ctx.flush()
        raise ValueError

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        with pytest.raises(RemoteError):
            await guild.ask("main", Go())
        assert await notes(guild, "main") == ["paid"]


async def test_a_later_send_is_not_taken_for_that_of_a_clean_up(url):
    async def script(state, message, ctx):
        try:
            await fail_at_first(ctx)
        except ConnectionError:
            await ctx.send("peer", Note(text="off"))
            await ctx.flush()
            raise
        await ctx.send("peer", Note(text="on"))
        await ctx.flush()
        await ctx.send("peer", Note(text="off"))

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        await guild.ask("main", Go())
        await guild.wait_idle(timeout=10)
        assert await notes(guild) == ["off", "on", "off"]


@pytest.mark.parametrize("call", ["ask", "step"])
async def test_a_retry_that_fails_in_another_way_leaves_the_state_of_the_clean_up(url, call):
    async def script(state, message, ctx):
        try:
            try:
                await (ctx.ask("peer", Note(text="fail")) if call == "ask" else ctx.step("fail", int, "x"))
            finally:
                await ctx.step("unlock", lambda: None)
        except Exception:
            if ctx.attempt == 1:
                state.texts.append("alerted")
                await ctx.send("peer", Note(text="alert"))
                await ctx.flush()
            raise

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        with pytest.raises(RemoteError):
            await guild.ask("main", Go())
        await guild.wait_idle(timeout=10)
        assert (await notes(guild, "main"), await notes(guild)) == (["alerted"], ["alert"])


async def race(ctx, timeout, depth=0):
    """A `Resume` wins, `depth` tasks down. A `Note` would have won too."""

    async def nest(left):
        return await (asyncio.gather(nest(left - 1)) if left else ctx.wait_for(Resume))

    loser = asyncio.ensure_future(ctx.wait_for(Note, timeout=timeout))
    await nest(depth)
    loser.cancel()
    with suppress(asyncio.CancelledError):
        await loser


async def test_the_loser_of_a_race_takes_no_message_on_a_retry_however_deep_the_winner(url):
    won, sent = asyncio.Event(), asyncio.Event()

    async def script(state, message, ctx):
        await race(ctx, 30, depth=6)
        if ctx.attempt == 1:
            won.set()
            await sent.wait()
            raise ConnectionError
        return (await ctx.wait_for(Note, timeout=5)).text

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        answer = guild.ask_stream("main", Go())
        await guild.send("main", Resume())
        await eventually(won.is_set)
        await guild.send("main", Note(text="late"))
        sent.set()
        assert await answer.result() == "late"


async def test_the_loser_of_a_race_takes_no_message_after_its_timeout_and_a_restart(redis_url):
    async def script(state, message, ctx):
        await race(ctx, 3600, depth=6)
        await ctx.wait_for(Resume, timeout=7200)
        return (await ctx.wait_for(Note, timeout=5)).text

    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        answer, connection = client.ask_stream("main", Go()), connection_of(client)

        async def only_the_second_wait_is_timed():
            return await connection.broker.call("ZCARD", connection.keys.timers) == 1

        await client.send("main", Resume())
        async with Guild.run(spec, redis_url):
            await client.wait_idle(timeout=10)
            await client.send("main", Note(text="late"))
            await connection.write_everywhere(lambda batch: batch.advance_clock(3_601_000))
            await eventually(only_the_second_wait_is_timed)
        async with Guild.run(spec, redis_url):
            await client.send("main", Resume())
            assert await answer.result() == "late"


async def test_a_wait_that_an_error_cancelled_goes_on_in_the_retry(url):
    retried = asyncio.Event()

    async def script(state, message, ctx):
        if ctx.attempt == 2:
            retried.set()
        async with asyncio.TaskGroup() as group:
            noted = group.create_task(ctx.wait_for(Note))
            group.create_task(fail_at_first(ctx))
        return noted.result().text

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        answer = guild.ask_stream("main", Go())
        await eventually(retried.is_set)
        await guild.send("main", Note(text="here"))
        assert await answer.result() == "here"


async def test_a_replayed_wait_that_had_lost_its_race_takes_no_message(redis_url):
    class Order(Agent):
        state: Count

        @event
        async def start(self, message: Go, ctx: Context) -> None:
            waits = [asyncio.ensure_future(ctx.wait_for(cls)) for cls in (Note, Resume)]
            _, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for loser in losers:
                loser.cancel()
            await ctx.flush()
            if ctx.attempt == 1:
                won.set()
                await stop_sent.wait()
                raise ConnectionError

        @event
        async def stop(self, message: Note, ctx: Context) -> None:
            self.state.total += 1

    won, stop_sent = asyncio.Event(), asyncio.Event()
    async with Guild.run(spec_of(order=Order, settings={"retry_delay": 0.3}), redis_url) as guild:
        await guild.send("order", Go())
        await guild.send("order", Resume())
        await won.wait()
        await guild.send("order", Note())
        stop_sent.set()
        await guild.wait_idle(timeout=10)
        assert await guild.state("order") == {"total": 1}


async def test_a_retry_does_not_take_back_the_state_that_went_with_a_send(redis_url):
    def ship():
        raise ConnectionError

    class Shop(Agent):
        state: Count

        @event
        async def start(self, message: Go, ctx: Context) -> None:
            try:
                await ctx.step("ship", ship)
            except ConnectionError:
                self.state.total -= 1
                await ctx.send("customer", Resume())
                await ctx.flush()
                raise

    class Customer(Agent):
        state: Count

        @event
        async def refund(self, message: Resume, ctx: Context) -> None:
            self.state.total += 1

    async with Guild.run(spec_of(shop=Shop, customer=Customer), redis_url) as guild:
        await guild.send("shop", Go())
        await guild.wait_idle(timeout=10)
        assert await guild.state("customer") == {"total": 1}
        assert await guild.state("shop") == {"total": -1}

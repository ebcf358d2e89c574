"""A step's `retry=`, `timeout=` and `limit=`."""

import asyncio
import re
import threading
from time import monotonic

import pytest

from guild import DefinitionError, Guild, GuildBuilder, Refused, RemoteError, Retry, SpecError, StepTimeout
from guild.api.operations import admin_of
from guild.testing import GuildUnderTest
from tests.support.scripted import Go, Note, Resume, guild_of, leftovers, notes, outcome_of
from tests.support.waiting import eventually


class Flaky:
    def __init__(self, failures, error=ConnectionError):
        self.failures, self.error, self.calls = failures, error, 0

    async def call(self):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.error(f"call {self.calls}")
        return f"call {self.calls}"

    def script(self, **options):
        async def script(state, message, ctx):
            state.texts.append(await ctx.step("charge", self.call, **options))

        return script


def with_limit(spec, **bounds):
    return spec.model_validate({**dict(spec), "limits": {"bank": bounds}})


async def test_the_pauses_double_under_the_virtual_clock():
    bank = Flaky(3)
    script = bank.script(retry=Retry(attempts=4, delay="1h", max_delay="3h"))
    async with GuildUnderTest(guild_of(script), replay=True) as guild:
        await guild.send("main", Go())
        for wait, calls in (("29m", 1), ("32m", 2), ("28m", 2), ("271m", 4)):
            await guild.advance(wait)
            assert bank.calls == calls
        assert await notes(guild, "main") == ["call 4"]


async def test_the_count_survives_restarts_and_the_last_error_is_raised(redis_url):
    bank = Flaky(10)
    spec = guild_of(bank.script(retry=Retry(attempts=3, delay=0.3)), retries=0)
    async with Guild.connect(spec, redis_url) as client:
        await client.send("main", Go())
        for calls in (1, 2, 3):
            async with Guild.run(spec, redis_url):
                await eventually(lambda calls=calls: bank.calls >= calls)
                await client.wait_idle()
        (letter,) = await client.dead_letters()
    assert (bank.calls, letter.error) == (3, "ConnectionError: call 3")
    assert not leftovers(redis_url)


@pytest.mark.parametrize(
    ("error", "on", "calls"),
    [(Refused, None, 1), (KeyError, ConnectionError, 1), (KeyError, (OSError, LookupError), 3)],
)
async def test_only_some_errors_are_tried_again(url, error, on, calls):
    bank = Flaky(10, error)
    async with Guild.run(guild_of(bank.script(retry=Retry(3, delay=0, on=on))), url) as guild:
        assert f"call {calls}" in str(await outcome_of(guild.ask("main", Go())))


async def test_a_retry_of_the_handler_counts_afresh(url):
    bank = Flaky(3)
    async with Guild.run(guild_of(bank.script(retry=Retry(2, delay=0)), retries=1), url) as guild:
        await guild.ask("main", Go())
        assert await notes(guild, "main") == ["call 4"]


@pytest.mark.parametrize(("before", "after"), [(Retry(2, delay=0), None), (None, Retry(5, delay=0))])
async def test_a_deploy_may_change_the_policy(redis_url, before, after):
    bank = Flaky(1)

    def version(retry):
        async def script(state, message, ctx):
            state.texts.append(str(await outcome_of(ctx.step("charge", bank.call, retry=retry))))
            await ctx.wait_for(Resume)
            state.texts.append("done")

        return guild_of(script)

    async with Guild.run(version(before), redis_url) as guild:
        await guild.send("main", Go())
        (first,) = await eventually(lambda: notes(guild, "main"))
    async with Guild.run(version(after), redis_url) as guild:
        await guild.send("main", Resume())
        await guild.wait_idle()
        assert await notes(guild, "main") == [first, "done"]


async def test_a_step_that_takes_too_long_times_out_and_may_be_tried_again(url):
    calls = []

    async def hang():
        calls.append(1)
        await asyncio.Event().wait()

    async def script(state, message, ctx):
        with pytest.raises(StepTimeout, match=r"'charge' ran for over 0\.01 s"):
            await ctx.step("charge", hang, timeout="10ms", retry=Retry(2, delay=0))
        return len(calls)

    async with Guild.run(guild_of(script), url) as guild:
        assert await guild.ask("main", Go()) == 2


@pytest.mark.parametrize(
    "make", [lambda: Retry(0), lambda: Retry(2, delay=5, max_delay=1), lambda: Retry(2, on="OSError")]
)
def test_a_policy_that_cannot_work_is_refused(make):
    with pytest.raises(DefinitionError, match="Retry"):
        make()


class Bank:
    def __init__(self):
        self.now = self.most = 0
        self.began, self.may_end = [], asyncio.Event()

    async def call(self):
        self.began.append(monotonic())
        self.now += 1
        self.most = max(self.most, self.now)
        try:
            await self.may_end.wait()
        finally:
            self.now -= 1

    async def script(self, state, message, ctx):
        if message.text != "free":
            await ctx.step("charge", self.call, limit=("bank", message.text) if message.text else "bank")


async def test_two_workers_share_a_concurrency_and_waiting_takes_no_slot(redis_url):
    bank = Bank()
    spec = with_limit(guild_of(bank.script, settings={"concurrency": 4}), concurrency=3)
    async with Guild.run(spec, redis_url) as guild, Guild.run(spec, redis_url):
        await asyncio.gather(*(guild.send(f"main/{key}", Go()) for key in range(40)))

        async def all_others_wait():
            return sum(agent.waiting for agent in (await admin_of(guild).status()).agents) == 37

        await eventually(all_others_wait)
        await guild.ask("main/other", Go(text="free"))
        bank.may_end.set()
        await eventually(lambda: not leftovers(redis_url))
    assert (bank.most, len(bank.began) >= 40) == (3, True)


async def test_each_key_has_the_limit_to_itself(url):
    bank = Bank()
    async with Guild.run(with_limit(guild_of(bank.script), concurrency=1), url) as guild:
        for number, key in enumerate("aabb"):
            await guild.send(f"main/{number}", Go(text=key))
        await eventually(lambda: bank.now == 2)
        bank.may_end.set()
        await eventually(lambda: len(bank.began) == 4)
    assert bank.most == 2


async def test_a_rate_holds_under_the_virtual_clock():
    bank = Bank()
    bank.may_end.set()
    async with GuildUnderTest(with_limit(guild_of(bank.script), rate="2/1h"), replay=True) as guild:
        for key in range(5):
            await guild.send(f"main/{key}", Go())
        for wait, calls in (("59m", 2), ("2m", 4), ("1h", 5)):
            await guild.advance(wait)
            assert len(bank.began) == calls


async def test_a_cancelled_step_leaves_the_line(url):
    bank = Bank()
    async with Guild.run(with_limit(guild_of(bank.script), concurrency=1), url) as guild:
        await guild.send("main/first", Go())
        await eventually(lambda: bank.now)
        receipt = await guild.send("main/cancelled", Go())
        await eventually(lambda: guild._worker.tenures[0].agents["main"].scheduler.blocked)
        await guild.cancel(receipt.conversation_id)
        await eventually(lambda: not guild._worker.tenures[0].agents["main"].scheduler.blocked)
        bank.may_end.set()
        await guild.ask("main/last", Go())
    assert len(bank.began) == 2


async def test_a_handler_that_fails_as_its_step_joins_the_line_does_not_wait_for_the_permit(url):
    bank = Bank()

    async def script(state, message, ctx):
        async def refuse():
            await ctx.flush()
            raise Refused("sold out")

        await ctx.compensate("peer", Note(text="refund"))
        await asyncio.gather(bank.script(state, Go(), ctx), *([refuse()] if message.text else []))

    async with Guild.run(with_limit(guild_of(script), concurrency=1), url) as guild:
        await guild.send("main/first", Go())
        await eventually(lambda: bank.now)
        with pytest.raises(Refused):
            await guild.ask("main/second", Go(text="fail"), timeout=10)
        bank.may_end.set()


async def test_a_thread_that_has_timed_out_keeps_its_permit(url):
    may_end, order = threading.Event(), []

    def slow():
        may_end.wait(20)
        order.append("slow")

    async def script(state, message, ctx):
        await outcome_of(ctx.step("slow", slow, timeout=0.2, limit="bank"))
        await ctx.step("next", lambda: order.append("next"), limit="bank")

    async with Guild.run(with_limit(guild_of(script), concurrency=1), url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
        may_end.set()
        await eventually(lambda: len(order) == 2)
    assert order == ["slow", "next"]


async def test_a_limit_writes_nothing_during_a_backups_pause_and_goes_on_after_it(redis_url, redis_server):
    bank, meta = Bank(), "guild:{test}:meta"
    async with Guild.run(with_limit(guild_of(bank.script), concurrency=1), redis_url) as guild:
        for key in "ab":
            await guild.send(f"main/{key}", Go())
        await eventually(lambda: bank.now and redis_server.call("KEYS", "*:waiting"))
        redis_server.call("HSET", meta, "pause", f"{10**14} backup")
        notifications = redis_server.call("HGET", meta, "rings:signals")
        redis_server.call("CONFIG", "RESETSTAT")
        bank.may_end.set()
        await eventually(lambda: re.search(r"cmdstat_evalsha:calls=\d\d", redis_server.call("INFO", "all")))
        assert redis_server.call("HGET", meta, "rings:signals") == notifications
        redis_server.call("HDEL", meta, "pause")
        await eventually(lambda: len(bank.began) == 2)


async def test_the_status_names_the_step_at_a_limit_and_the_error_before_a_pause():
    script = Flaky(1).script(retry=Retry(2, delay="1h"), limit="bank")
    async with GuildUnderTest(with_limit(guild_of(script), rate="1/1h")) as guild:
        for key in "ab":
            await guild.send(f"main/{key}", Go())
            await guild.wait_idle()
        assert {each.why for each in (await admin_of(guild).status()).stuck} == {
            "Waits for the pause before its step charge, attempt 2, after ConnectionError: call 1.",
            "Waits for its turn at the limit bank, for its step charge.",
        }


async def test_the_handlers_timeout_runs_again_once_its_step_has_a_permit(redis_url):
    bank = Bank()
    async with Guild.run(with_limit(guild_of(bank.script, timeout=0.3), concurrency=1), redis_url) as guild:
        asks = [outcome_of(guild.ask(f"main/{key}", Go(), timeout=15)) for key in "ab"]
        assert ["ran for over" in str(each) for each in await asyncio.gather(*asks)] == [True, True]


async def test_an_unknown_limit_is_named(url):
    async with Guild.run(with_limit(guild_of(Flaky(0).script(limit="bnak")), concurrency=1), url) as guild:
        with pytest.raises(RemoteError, match=r"no limit 'bnak'.*bank"):
            await guild.ask("main", Go())


@pytest.mark.parametrize(
    "bounds", [{}, {"rate": "50"}, {"rate": "0/s"}, {"rate": "5/0s"}, {"concurrency": 0}]
)
def test_a_limit_that_cannot_work_is_refused(bounds):
    with pytest.raises(SpecError, match=r"limits\.bank"):
        GuildBuilder("shop").add_limit("bank", **bounds).build_spec()

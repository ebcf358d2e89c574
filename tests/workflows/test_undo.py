"""`ctx.compensate`: what is sent when a handler ends without success, and when nothing is."""

import asyncio
import threading

import pytest

from guild import Agent, ChatRequest, Guild, InvalidValue, Refused, UserProxyAgent, event, rpc
from tests.support.guilds import spec_of
from tests.support.scripted import (
    Go,
    Note,
    Notes,
    Peer,
    Resume,
    guild_of,
    leftovers,
    notes,
    outcome_of,
    parked,
)
from tests.support.waiting import eventually


def ordering(then):
    async def script(state, message, ctx):
        if message.text:
            return
        for undo in ("release", "refund"):
            await ctx.compensate("peer", Note(text=undo))
        await then(ctx)

    return script


async def fail(ctx):
    raise ConnectionError


async def refuse(ctx):
    raise Refused("sold out")


async def wait(ctx):
    await ctx.wait_for(Resume, timeout=3600)


@pytest.mark.parametrize("then", [fail, refuse, lambda ctx: asyncio.Event().wait()])
@pytest.mark.parametrize("how", ["send", "ask"])
async def test_a_failure_sends_them_once_and_newest_first(url, then, how):
    async with Guild.run(guild_of(ordering(then), retries=1, timeout=0.5), url) as guild:
        await outcome_of(getattr(guild, how)("main", Go()))
        await guild.wait_idle()
        assert await notes(guild) == ["refund", "release"]


async def test_a_retry_a_restart_and_success_send_none(redis_url):
    async def then(ctx):
        await wait(ctx)
        if ctx.attempt == 1:
            raise ConnectionError

    for message in (Go(), Resume()):
        async with Guild.run(guild_of(ordering(then)), redis_url) as guild:
            await guild.send("main", message)
            await guild.wait_idle()
            assert (await notes(guild), await guild.dead_letters()) == ([], [])
    assert not leftovers(redis_url)


async def test_a_cancel_sends_them_although_the_message_is_parked(redis_url):
    async with Guild.run(guild_of(ordering(wait)), redis_url) as guild:
        receipt = await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(lambda state, message, ctx: ctx.flush()), redis_url) as guild:
        await guild.send("main", Resume())
        await eventually(lambda: parked(guild))
        await guild.cancel(receipt.conversation_id)
        assert await eventually(lambda: notes(guild))
        await guild.wait_idle()
        assert await notes(guild) == ["refund", "release"]


async def test_a_superseded_handler_sends_them(redis_url):
    async with Guild.run(guild_of(ordering(wait), busy="supersede"), redis_url) as guild:
        first = asyncio.create_task(outcome_of(guild.ask("main", Go())))
        await eventually(lambda: "waiting" in leftovers(redis_url))
        await guild.ask("main", Go(text="newer"))
        await first
        await guild.wait_idle()
        assert await notes(guild) == ["refund", "release"]


@pytest.mark.parametrize("plain", [False, True])
async def test_they_wait_for_the_running_step(url, plain):
    started, may_end, seen = threading.Event(), threading.Event(), []

    def charge():
        started.set()
        may_end.wait(20)
        seen.append("charged")

    async def charge_async():
        await asyncio.to_thread(started.set)
        await eventually(may_end.is_set)
        seen.append("charged")

    script = ordering(lambda ctx: ctx.step("charge", charge if plain else charge_async))
    async with Guild.run(guild_of(script), url) as guild:
        receipt = await guild.send("main", Go())
        await eventually(started.is_set)
        await guild.cancel(receipt.conversation_id)
        await eventually(lambda: receipt.conversation_id in guild._worker.tenures[0].cancelled)
        await guild.ask("peer", Note(text="meanwhile"))
        may_end.set()
        await guild.wait_idle()
        assert (seen, await notes(guild)) == (["charged"], ["meanwhile", "refund", "release"])


@pytest.mark.parametrize("how", ["cancel", "supersede"])
async def test_a_step_that_hangs_is_stopped_at_the_handlers_timeout_and_unwinds_before_them(redis_url, how):
    started, seen = asyncio.Event(), []

    async def hang():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await guild.ask("peer", Note(text="unwinding"))
            seen.append("unwound")

    spec = guild_of(ordering(lambda ctx: ctx.step("charge", hang)), timeout=1, busy="supersede")
    async with Guild.run(spec, redis_url) as guild:
        first = await guild.send("main", Go()) if how == "cancel" else guild.ask_stream("main", Go())
        await started.wait()
        await (
            guild.cancel(first.conversation_id) if how == "cancel" else guild.ask("main", Go(text="newer"))
        )
        await eventually(lambda: seen)
        await guild.wait_idle()
        assert await notes(guild) == ["unwinding", "refund", "release"]


async def test_a_cancel_does_not_cut_short_their_wait_for_a_thread_that_timed_out(redis_url):
    may_end, failed = threading.Event(), asyncio.Event()

    async def then(ctx):
        try:
            await ctx.step("charge", may_end.wait, 20, timeout=0.2)
        finally:
            failed.set()

    async with Guild.run(guild_of(ordering(then), retries=0), redis_url) as guild:
        receipt = await guild.send("main", Go())
        await failed.wait()
        await guild.cancel(receipt.conversation_id)
        await eventually(lambda: receipt.conversation_id in guild._worker.tenures[0].cancelled)
        await guild.ask("peer", Note(text="meanwhile"))
        may_end.set()
        await guild.wait_idle()
        assert await notes(guild) == ["meanwhile", "refund", "release"]


async def test_an_undone_dead_letter_starts_afresh_with_new_idempotency_keys(url):
    keys = []

    async def then(ctx):
        keys.append(ctx.idempotency_key("charge"))
        raise ConnectionError

    async with Guild.run(guild_of(ordering(then), retries=1), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        with pytest.raises(InvalidValue, match="its compensations were sent"):
            await guild.retry_dead(letter.id, resume=True)
        await guild.retry_dead(letter.id)
        await guild.wait_idle()
        assert await notes(guild) == ["refund", "release"] * 2
    assert keys[0] == keys[1] != keys[2] == keys[3]


async def test_removing_the_agent_by_force_sends_them(redis_url):
    keys = []

    async def then(ctx):
        keys.append(ctx.idempotency_key("charge"))
        await wait(ctx)

    spec = guild_of(ordering(then))
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(spec, redis_url, agents=["peer"]) as guild:
        await guild.remove("main", force=True)
        await guild.wait_idle()
        assert await notes(guild) == ["refund", "release"]
    assert not leftovers(redis_url)
    async with Guild.run(spec, redis_url) as guild:
        (letter,) = await guild.dead_letters()
        await guild.retry_dead(letter.id)
        await guild.wait_idle()
    assert keys[0] != keys[1], "The bank would take the new charge for the one that it has refunded."


class Order(Agent):
    """Its compensation needs its state, and takes long enough for a removal to catch up with it."""

    scope = "thread"
    state: Notes

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        await ctx.send(self.id, Go(), detach=message.text == "detached")
        return ctx.defer()

    @event
    async def place(self, message: Go, ctx):
        self.state.texts.append("charge 7")
        await ctx.compensate(self.id, Note(text="refund"))
        await wait(ctx)

    @event
    async def undo(self, message: Note, ctx):
        await ctx.sleep(0.1)
        await ctx.send("peer", Note(text=f"{message.text} {self.state.texts.pop()}"))


@pytest.mark.parametrize("text", ["in the turn", "detached"])
@pytest.mark.parametrize("removed", ["user", "thread"])
async def test_removing_a_user_or_thread_lets_them_run_first(url, text, removed):
    proxy = UserProxyAgent, {"properties": {"default_target": "order"}}
    async with Guild.run(spec_of(order=Order, peer=Peer, proxy=proxy), url) as guild:
        ann = guild.user("ann")
        await ann.thread("t").send(text)
        await guild.wait_idle()
        await (ann.forget() if removed == "user" else ann.thread("t").delete())
        assert await eventually(lambda: notes(guild)) == ["refund charge 7"]
        assert [each async for each in guild.instances("order")] == []


async def test_a_retry_past_a_clean_up_that_has_acted_is_warned_of(url, caplog):
    async def script(state, message, ctx):
        try:
            await ctx.step("ship", lambda: 1 / (ctx.attempt - 1))
        except ZeroDivisionError:
            await ctx.step("refund", int)
            raise

    async with Guild.run(guild_of(script, retries=1), url) as guild:
        await guild.ask("main", Go())
    (warning,) = [line for line in caplog.messages if "goes past a clean-up" in line]
    assert "step(refund)" in warning
    assert "ctx.compensate()" in warning


async def test_a_step_in_a_finally_after_a_cancel_points_to_compensate(url, caplog):
    async def script(state, message, ctx):
        try:
            await wait(ctx)
        finally:
            await ctx.step("release", int)

    async with Guild.run(guild_of(script), url) as guild:
        receipt = await guild.send("main", Go())
        await guild.wait_idle()
        await guild.cancel(receipt.conversation_id)
        await guild.wait_idle()
    (error,) = [line for line in caplog.messages if "Skipped a step" in line]
    assert "ctx.compensate()" in error

"""Each call that waits, and what a handler sees when it runs again."""

import asyncio
import re
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from guild import AskTimeout, Cancelled, DefinitionError, Guild, HandlerTimeout, Refused, RemoteError
from tests.support.guilds import spec_of
from tests.support.scripted import (
    Go,
    Note,
    Resume,
    across_a_restart,
    guild_of,
    leftovers,
    notes,
    parked,
    scripted,
)
from tests.support.waiting import eventually


async def test_a_handler_goes_on_after_a_restart_as_if_nothing_had_happened(redis_url):
    runs, paid = [], []

    def pay(key):
        paid.append(key)
        return len(paid)

    async def script(state, message, ctx):
        runs.append(seen := [])
        state.texts.append("began")
        seen += ctx.now(), ctx.uuid(), await ctx.send("peer", Note(text="sent"))
        await ctx.flush()
        seen += await ctx.ask("peer", Note(text="asked")), ctx.now()
        seen += await ctx.step("pay", pay, ctx.idempotency_key("pay")), ctx.uuid()
        await ctx.sleep(0)
        seen += await ctx.wait_for(Note), ctx.now()
        seen += await ctx.ask_user("Well?", user_id="ann"), ctx.now(), ctx.attempt
        await ctx.wait_for(Resume)
        return [*state.texts, "ended"]

    async def feed(client):
        await client.send("main", Note(text="fed"))
        (question,) = await eventually(client.user("ann").questions)
        await client.user("ann").answer(question.id, "fine")

    spec = guild_of(script)
    assert await across_a_restart(spec, redis_url, before=feed) == ["began", "ended"]
    assert runs == [runs[0]] * 2
    assert len(paid) == 1
    assert not leftovers(redis_url)
    async with Guild.connect(spec, redis_url) as client:
        assert await notes(client) == ["sent", "asked"]
        assert await notes(client, "main") == ["began"]


async def test_waiting_handlers_move_to_a_worker_that_joins(redis_url):
    started, paid = [], []

    async def script(state, message, ctx):
        started.append(message.text)
        await ctx.step("pay", paid.append, message.text)
        await ctx.wait_for(Resume)
        return message.text

    spec, keys = guild_of(script), [str(number) for number in range(40)]
    async with Guild.run(spec, redis_url) as guild:
        answers = [guild.ask_stream(f"main/{key}", Go(text=key)) for key in keys]
        await eventually(lambda: len(paid) == len(keys))
        async with Guild.run(spec, redis_url) as joined:
            await eventually(lambda: joined._worker.tenures[0].agents["main"].partitions)
            await asyncio.gather(*(guild.send(f"main/{key}", Resume()) for key in keys))
            assert [await answer.result() for answer in answers] == keys
    assert len(started) > len(keys)
    assert sorted(paid) == sorted(keys)
    assert not leftovers(redis_url)


async def test_an_answer_that_came_while_no_worker_hosted_the_asker_is_found(redis_url):
    async def script(state, message, ctx):
        return await ctx.ask("peer", Note(text="late"))

    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        answer = client.ask_stream("main", Go())
        async with Guild.run(spec, redis_url, agents=["main"]):
            await eventually(lambda: "waiting" in leftovers(redis_url))
        async with Guild.run(spec, redis_url, agents=["peer"]):
            await eventually(lambda: notes(client))
        async with Guild.run(spec, redis_url):
            assert await answer.result() == {"text": "LATE"}
        assert await notes(client) == ["late"]


async def test_a_sleep_goes_on_across_a_restart(redis_url):
    runs = []

    async def script(state, message, ctx):
        began = ctx.now()
        runs.append(began)
        # Were the second run to start its sleep afresh, it would not end.
        await ctx.sleep(1 if len(runs) == 1 else 3600)
        await ctx.wait_for(Resume)
        return (ctx.now() - began).total_seconds()

    assert await across_a_restart(guild_of(script), redis_url) >= 1


async def test_now_and_uuid_differ_where_they_should(url):
    async def script(state, message, ctx):
        assert abs(ctx.now() - datetime.now(UTC)) < timedelta(minutes=1)
        return [str(ctx.uuid()), str(ctx.uuid()), ctx.idempotency_key("a"), ctx.idempotency_key("b")]

    async with Guild.run(guild_of(script), url) as guild:
        assert len({*await guild.ask("main", Go()), *await guild.ask("main", Go())}) == 8


async def test_flush_releases_the_sends_and_the_state_and_stands_after_a_failure(url):
    async def script(state, message, ctx):
        for text in ("kept", "lost"):
            state.texts.append(text)
            await ctx.send("peer", Note(text=text))
            if text == "kept":
                await ctx.flush()
        raise ConnectionError

    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        (letter,) = await eventually(guild.dead_letters)
        await guild.wait_idle()
        assert letter.attempts == 3
        assert await notes(guild) == await notes(guild, "main") == ["kept"]


async def test_a_retry_repeats_only_the_step_that_failed_and_with_the_same_key(url):
    calls = []

    async def script(state, message, ctx):
        async def call(name, key):
            calls.append((name, key))
            if name == "ship" and ctx.attempt < 3:
                raise ConnectionError

        for name in ("pay", "ship"):
            state.texts.append(name)
            await ctx.ask("peer", Note(text=name))
            await ctx.step(name, call, name, ctx.idempotency_key(name))
        return state.texts

    async with Guild.run(guild_of(script, retries=2), url) as guild:
        assert await guild.ask("main", Go()) == await notes(guild) == ["pay", "ship"]
    assert [name for name, _ in calls] == ["pay", "ship", "ship", "ship"]
    assert len(set(calls)) == 2


async def test_a_retry_asks_again_after_a_timeout_and_ignores_the_late_answer(url):
    async def script(state, message, ctx):
        first = ctx.attempt == 1
        return await ctx.ask("peer", Note(text="hold" if first else "again"), timeout=0.5 if first else 30)

    spec = guild_of(script, retries=1)
    async with Guild.run(spec, url) as guild:
        answer = guild.ask_stream("main", Go())
        await guild.send("peer", Resume(), delay=1)
        assert await answer.result() == {"text": "AGAIN"}


async def test_a_step_that_a_stop_cuts_off_runs_again_with_the_same_key(redis_url):
    keys = []

    async def pay(key):
        keys.append(key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    async def script(state, message, ctx):
        await ctx.step("pay", pay, ctx.idempotency_key("pay"))

    spec = guild_of(script, settings={"grace": 0.05})
    async with Guild.run(spec, redis_url) as guild:
        await guild.send("main", Go())
        await eventually(lambda: keys)
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle()
    assert keys == [keys[0]] * 2


async def test_a_step_has_the_same_result_or_error_on_every_run(redis_url):
    runs = []

    def annotated() -> tuple[Decimal, set[int]]:
        assert threading.current_thread() is not threading.main_thread()
        return Decimal("1.10"), {1}

    def refuse():
        raise Refused("no funds")

    async def script(state, message, ctx):
        results = [
            await ctx.step("annotated", annotated),
            await ctx.step("model", lambda: Note(text="a")),
            await ctx.step("plain", lambda: (1, 2)),
        ]
        try:
            await ctx.step("raising", int, "x")
        except ValueError as error:
            results.append(str(error))
        try:
            await ctx.step("refusing", refuse)
        except Refused as refusal:
            results.append(refusal.reason)
        runs.append(results)
        await ctx.wait_for(Resume)

    await across_a_restart(guild_of(script), redis_url)
    error = "invalid literal for int() with base 10: 'x'"
    assert runs == [[(Decimal("1.10"), {1}), Note(text="a"), [1, 2], error, "no funds"]] * 2


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda ctx: ctx.step("first", int), "was used before"),
        (lambda ctx: ctx.step("second", 5), "needs a function"),
        (lambda ctx: ctx.step("second", ctx.send, "peer", Note()), "Do that after the step"),
        (lambda ctx: ctx.wait_for("Note"), "takes a message class"),
    ],
)
async def test_a_mistaken_call_says_how_to_mend_it(mistake, advice):
    async def script(state, message, ctx):
        await ctx.step("first", int)
        await mistake(ctx)

    async with Guild.run(guild_of(script), "memory://") as guild:
        with pytest.raises(RemoteError, match=advice) as raised:
            await guild.ask("main", Go())
    assert raised.value.error_type == DefinitionError.__name__


@pytest.mark.parametrize(
    ("changed", "difference"),
    [
        (lambda ctx: ctx.ask("peer", Note(text="b")), r"ask\(Note to peer/default\) with other content"),
        (lambda ctx: ctx.ask("peer/b", Note(text="a")), r"peer/b\) where it had called ask\(Note to peer/de"),
        (lambda ctx: ctx.step("new", int), r"step\(new\) where it had called ask"),
    ],
)
async def test_a_replay_that_asks_something_else_is_a_mismatch(redis_url, changed, difference, caplog):
    runs = []

    async def script(state, message, ctx):
        runs.append(ctx)
        state.texts.append(f"run {len(runs)}")
        await (ctx.ask("peer", Note(text="a")) if len(runs) == 1 else changed(ctx))
        await ctx.wait_for(Resume)

    spec = guild_of(script, retries=3)
    async with Guild.connect(spec, redis_url) as client:
        answer = client.ask_stream("main", Go())
        async with Guild.run(spec, redis_url):
            await eventually(lambda: notes(client))
            await client.wait_idle()
        async with Guild.run(spec, redis_url):
            await client.send("main", Resume())
            (stuck,) = await eventually(lambda: parked(client))
            assert re.search(difference, stuck.why)
            assert re.search(f"{difference}.*ctx.step", caplog.text)
            assert len(runs) == 2
            assert (await notes(client), await notes(client, "main")) == (["a"], ["run 1"])
            await client.cancel(stuck.conversation_id)
            with pytest.raises(Cancelled):
                await answer.result()
            await client.wait_idle()
    assert not leftovers(redis_url)


async def test_wait_for_takes_its_message_ahead_of_the_queue(url):
    async def script(state, message, ctx):
        if message.text == "first":
            taken = await ctx.wait_for(Go, match=lambda go: go.text == "wanted")
            state.texts.append(f"took {taken.text}")
        else:
            state.texts.append(message.text)

    async with Guild.run(guild_of(script), url) as guild:
        for text in ("first", "second", "wanted", "third", "wanted"):
            await guild.send("main", Go(text=text))
        await guild.wait_idle()
        assert await notes(guild, "main") == ["took wanted", "second", "third", "wanted"]


async def test_wait_for_counts_a_message_that_came_in_time_while_no_worker_ran(redis_url):
    async def script(state, message, ctx):
        taken = await ctx.wait_for(Note, timeout=2)
        with pytest.raises(AskTimeout, match="for a Note at main/default"):
            await ctx.wait_for(Note, timeout=0.01)
        await ctx.wait_for(Resume)
        return taken.text

    async def send_and_outwait(client):
        await client.send("main", Note(text="in time"))
        await asyncio.sleep(2)

    assert await across_a_restart(guild_of(script), redis_url, between=send_and_outwait) == "in time"


async def test_a_waiting_handler_holds_no_slot(url):
    async def script(state, message, ctx):
        if message.text:
            await ctx.wait_for(Resume)
        return message.text

    async with Guild.run(spec_of(main=(scripted(script), {"concurrency": 1})), url) as guild:
        waiting = [guild.ask_stream(f"main/{key}", Go(text=key)) for key in "abc"]
        assert await guild.ask("main/other", Go()) == ""
        for key, answer in zip("abc", waiting, strict=True):
            await guild.send(f"main/{key}", Resume())
            assert await answer.result() == key


async def test_a_handlers_timeout_stands_still_while_it_waits_and_then_goes_on(url):
    async def script(state, message, ctx):
        await ctx.sleep(1)
        await ctx.send("peer", Note(text="woke"))
        await ctx.flush()
        await asyncio.Event().wait()

    async with Guild.run(guild_of(script, timeout=0.7), url) as guild:
        with pytest.raises(RemoteError, match=HandlerTimeout.__name__):
            await guild.ask("main", Go())
        assert await eventually(lambda: notes(guild)) == ["woke"]

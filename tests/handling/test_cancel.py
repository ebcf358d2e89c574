"""Cancelling a conversation."""

import asyncio
from contextlib import suppress

import pytest

from guild import Agent, Cancelled, ChatRequest, Context, Guild, QuestionClosed, UserProxyAgent, event, rpc
from guild.handling.checkpoints import Checkpoints
from tests.support.guilds import spec_of
from tests.support.scripted import Count, Go, Note, Resume, guild_of, leftovers, notes
from tests.support.waiting import eventually


async def sprawl(state, message, ctx):
    if message.text == "inner":
        return await ctx.ask_user("Well?", user_id="ann")
    if message.text == "detached":
        state.texts.append(await ctx.ask_user("And you?", user_id="ben"))
    elif message.text == "start":
        await ctx.send("main/detached", Go(text="detached"), detach=True)
        await ctx.send("peer", Note(text="delayed"), delay=3600)
        await ctx.send("peer", Note(text="queued"))
        await asyncio.gather(ctx.ask("main/inner", Go(text="inner"), timeout=3600), ctx.sleep(3600))
        state.texts.append("went on")
    return "usable"


async def start_sprawling(guild):
    held = guild.ask_stream("peer", Note(text="hold"))
    await eventually(lambda: notes(guild))
    receipt = await guild.send("main", Go(text="start"))
    await eventually(guild.user("ben").questions)
    (question,) = await eventually(guild.user("ann").questions)
    return held, receipt.conversation_id, question


async def check_that_only_detached_work_is_left(guild, held, question):
    await guild.send("peer", Resume())
    await held.result()
    await guild.wait_idle()
    assert await guild.user("ann").questions() == []
    with pytest.raises(QuestionClosed):
        await guild.user("ann").answer(question.id, "late")
    (spared,) = await guild.user("ben").questions()
    await guild.user("ben").answer(spared.id, "spared")
    assert [await guild.ask(f"main/{key}", Go()) for key in ("default", "inner", "detached")] == [
        "usable"
    ] * 3
    assert [await notes(guild, each) for each in ("peer", "main", "main/detached")] == [
        ["hold"],
        [],
        ["spared"],
    ]
    assert await guild.dead_letters() == []


async def test_nested_asks_timers_queued_messages_and_questions_stop(url):
    async with Guild.run(guild_of(sprawl), url) as guild:
        held, conversation, question = await start_sprawling(guild)
        await guild.cancel(conversation)
        await check_that_only_detached_work_is_left(guild, held, question)
        assert url == "memory://" or not leftovers(url)


async def test_a_cancel_from_a_client_while_no_worker_runs_is_not_lost(redis_url):
    spec = guild_of(sprawl)
    async with Guild.connect(spec, redis_url) as client:
        async with Guild.run(spec, redis_url):
            held, conversation, question = await start_sprawling(client)
        await client.cancel(conversation)
        async with Guild.run(spec, redis_url):
            await check_that_only_detached_work_is_left(client, held, question)
    assert not leftovers(redis_url)


@pytest.mark.parametrize("where", ["in a step", "in the handler", "deaf to it"])
async def test_a_running_handler_stops_and_commits_nothing_more(url, where):
    conversations, stopped = [], []

    async def hang(ctx):
        conversations.append(ctx.conversation_id)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    async def script(state, message, ctx):
        if message.text:
            return state.texts
        state.texts.append("checkpointed")
        await ctx.flush()
        with suppress(*[asyncio.CancelledError] if where == "deaf to it" else []):
            await (ctx.step("hang", hang, ctx) if where == "in a step" else hang(ctx))
        state.texts.append("lost")
        return await ctx.send("peer", Note(text="lost"))

    async with Guild.run(guild_of(script), url) as guild:
        answer = guild.ask_stream("main", Go())
        await guild.cancel((await eventually(lambda: conversations))[0])
        with pytest.raises(Cancelled):
            await answer.result()
        assert await guild.ask("main", Go(text="next")) == ["checkpointed"]
        assert (stopped, await notes(guild)) == ([True], [])


async def test_cancels_at_any_moment_lose_nothing_of_other_conversations(redis_url):
    async def script(state, message, ctx):
        await ctx.step("step", int)
        await ctx.ask("peer", Note(text=message.text))
        state.texts.append(message.text)

    async with Guild.run(guild_of(script), redis_url) as guild, Guild.connect("test", redis_url) as client:
        for number in range(24):
            doomed = await client.send("main", Go(text="doomed"))
            await client.send("main", Go(text=str(number)))
            for _ in range(number % 12):
                await client.state("main")
            await client.cancel(doomed.conversation_id)
            if number % 3:
                await guild.wait_idle()
        await guild.wait_idle()
        for agent in ("main", "peer"):
            assert [text for text in await notes(guild, agent) if text != "doomed"] == list(
                map(str, range(24))
            )
        assert not leftovers(redis_url)


async def test_a_user_cancels_their_turns_and_the_next_one_goes_on(url):
    class Clerk(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            return await ctx.ask_user("Well?") if message.text == "ask" else message.text

    spec = spec_of(clerk=Clerk, proxy=(UserProxyAgent, {"properties": {"default_target": "clerk"}}))
    async with Guild.run(spec, url) as guild:
        ann = guild.user("ann")
        turn = asyncio.ensure_future(ann.ask("ask"))
        await eventually(ann.questions)
        await ann.send("queued")
        await ann.cancel()
        with pytest.raises(Cancelled):
            await turn
        assert (await ann.ask("next")).text == "next"
        assert await ann.questions() == []
        assert "queued" not in [entry.text for entry in await ann.history()]


async def test_a_cancel_while_the_journal_loads_still_withdraws_its_question(redis_url, monkeypatch):
    class Asker(Agent):
        @event
        async def start(self, message: Go, ctx: Context) -> None:
            async with asyncio.timeout(3600):  # This keeps it in memory, so the next worker replays it.
                await ctx.ask_user("Well?", user_id="alice")

    loading, load = asyncio.Event(), Checkpoints.load

    async def slow_the_first_time(journal):
        if not loading.is_set():
            journal.loading = True
            loading.set()
            await asyncio.Event().wait()
        await load(journal)

    spec = spec_of(asker=Asker, proxy=UserProxyAgent)
    async with Guild.run(spec, redis_url) as guild:
        receipt = await guild.send("asker", Go())
        await guild.wait_idle(timeout=10)
    monkeypatch.setattr(Checkpoints, "load", slow_the_first_time)
    async with Guild.run(spec, redis_url) as guild:
        await loading.wait()
        await guild.cancel(receipt.conversation_id)

        async def withdrawn():
            return not await guild.user("alice").questions()

        await eventually(withdrawn, 5)


async def test_a_rewind_to_before_the_first_state_doubles_nothing(redis_url, redis_server):
    class Counter(Agent):
        state: Count

        @event
        async def count(self, message: Note, ctx: Context) -> None:
            self.state.total += 1

    class Front(Agent):
        @event
        async def start(self, message: Go, ctx: Context) -> None:
            conversation = await ctx.send("counter", Resume(), detach=True)
            await ctx.send("counter", Note())
            with redis_server.client() as client:  # A cancel whose signal is still on its way.
                client.zadd("guild:{test}:cancelled", {conversation: 10**14})

    async with Guild.run(spec_of(counter=Counter, front=Front), redis_url) as guild:
        await guild.send("front", Go())
        await guild.wait_idle(timeout=10)
        assert await guild.state("counter") == {"total": 1}

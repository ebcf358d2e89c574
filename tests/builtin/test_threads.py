"""Threads and transcripts, on real Redis and on `memory://`."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from guild import (
    Agent,
    BlockingGuild,
    ChatRequest,
    Guild,
    ImagePart,
    InvalidValue,
    LimitExceeded,
    SystemAlert,
    TextPart,
    UserChatRequest,
    UserProxyAgent,
    event,
    rpc,
)
from guild.client.users import events_for_screens
from guild.core.threads import split_key, thread_key
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Notes(BaseModel):
    texts: list[str] = []


class Note(BaseModel):
    text: str


class Diary(Agent):
    scope = "user"
    state: Notes

    @event
    async def note(self, message: Note, ctx):
        self.state.texts.append(f"{ctx.thread_id}: {message.text}")


class Desk(Agent):
    scope = "thread"
    state: Notes

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        assert message.thread_id == ctx.thread_id
        self.state.texts.append(message.text)
        await ctx.send("diary", Note(text=message.text[:20]))
        match message.text:
            case "stream":
                for piece in ("Once ", "upon ", "é" * 2000):
                    await ctx.stream(piece)
                await ctx.sleep("1d")
            case "ask":
                return await ctx.ask_user("Which colour?")
            case "tell":
                await ctx.tell_user("For you")
                await ctx.tell_user(SystemAlert(title="News", content="For Bob"), user_id="bob")
            case "remind":
                await ctx.send(self.id, Note(text="late"), delay="1s", detach=True)
        return f"{len(self.state.texts)} here, {len(message.history)} before"

    @event
    async def note(self, message: Note, ctx):
        self.state.texts.append(message.text)


@asynccontextmanager
async def running(url, **settings):
    proxy = UserProxyAgent, {"properties": {"default_target": "desk", "max_history_messages": 4}}
    async with Guild.run(spec_of(user=proxy, desk=Desk, diary=Diary, settings=settings), url) as guild:
        yield guild


def said(transcript):
    return [(entry.kind, entry.text) for entry in transcript]


async def streamed(chat):
    receipt = await chat.send("stream")

    async def whole():
        return (await chat.transcript()).drafts == {receipt.conversation_id: "Once upon " + "é" * 2000}

    await eventually(whole)


async def test_each_thread_has_its_own_history_and_instance_and_they_share_the_users(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        work, home = alice.thread("work"), alice.thread("home")
        answers = [
            (await chat.ask(text)).text
            for chat, text in [(work, "a"), (home, "b"), (work, "c"), (alice, "d")]
        ]
        assert answers == ["1 here, 0 before", "1 here, 0 before", "2 here, 2 before", "1 here, 0 before"]
        await guild.wait_idle()
        assert await guild.state("desk/alice") == {"texts": ["d"]}
        assert await guild.state("diary/alice") == {"texts": ["work: a", "home: b", "work: c", "None: d"]}
        assert [(each.id, each.title) for each in await alice.threads()] == [("work", "a"), ("home", "b")]
        assert (await guild.directory())["desk"].scope == "thread"


async def test_threads_run_side_by_side_and_a_cancel_stays_in_its_own(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        await streamed(alice.thread("a"))
        await streamed(alice.thread("b"))
        assert (await alice.ask("hello")).text == "1 here, 0 before"
        await alice.thread("a").cancel()
        assert [len(await alice.thread(each).turns()) for each in "ab"] == [0, 1]


async def test_a_transcript_keeps_queued_messages_and_the_text_of_a_stopped_turn(url):
    async with running(url) as guild:
        thread = guild.user("alice").thread("t")
        await streamed(thread)
        await thread.send("next")
        await thread.cancel()
        transcript = await thread.transcript()
        assert [entry.kind for entry in transcript] == ["message", "message", "stopped", "alert", "alert"]
        assert transcript[2].text == "Once upon " + "é" * 2000
        assert transcript.drafts == {}


async def test_a_transcript_keeps_questions_with_their_answers(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        turn = asyncio.create_task(alice.thread("t").ask("ask"))
        [question] = await eventually(alice.questions)
        assert question.thread_id == "t"
        await alice.answer(question.id, "blue")
        await turn
        assert said(await alice.thread("t").transcript()) == [
            ("message", "ask"),
            ("question", "Which colour?"),
            ("answer", "blue"),
            ("response", "blue"),
        ]
        assert await alice.transcript() == []


class Asker(Agent):
    expect = None

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        return str(await ctx.ask_user("How many?", expect=self.expect))


@asynccontextmanager
async def asked(url, expect):
    """Alice, with a turn that waits for her answer."""
    proxy = UserProxyAgent, {"properties": {"default_target": "desk"}}
    desk = type("Asker", (Asker,), {"expect": expect})
    async with Guild.run(spec_of(user=proxy, desk=desk, settings={"transcript_bytes": 4096}), url) as guild:
        alice = guild.user("alice")
        await alice.send("ask")
        yield alice, (await eventually(alice.questions))[0]


@pytest.mark.parametrize(
    ("expect", "digits"), [(int, 30), (int, 400), (int, 2000), (Annotated[int, Field(lt=2**256)], 30)]
)
async def test_large_numbers_in_questions_and_answers_break_nothing(url, expect, digits):
    number = 10**digits + 1
    async with asked(url, expect) as (alice, question):
        await alice.answer(question.id, number)

        async def ended():
            return (await alice.transcript())[-1].ends_turn

        await eventually(ended)
        assert (await alice.history())[-1].text == str(number)
        assert said(await alice.transcript())[2] == ("answer", str(number) if digits < 1000 else "[…]")


async def test_a_question_with_a_large_schema_keeps_its_text_and_is_not_taken_for_answered(url):
    async with asked(url, Literal[tuple(range(1000))]) as (alice, _):
        assert said(await alice.transcript())[1] == ("question", "How many?")
        await alice.cancel()

        async def closed():
            return ("question_closed", "How many?") in said(await alice.transcript())

        await eventually(closed)


async def test_the_events_after_a_transcripts_cursor_continue_it(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        await alice.thread("t").ask("one")
        events = alice.events((await alice.thread("t").transcript()).cursor)
        await alice.thread("t").ask("two")
        first = await anext(events)
        assert (first.kind, first.text, first.thread_id) == ("message", "two", "t")


async def test_what_is_told_goes_to_the_conversations_thread_or_to_anothers_main_one(url):
    async with running(url) as guild:
        await guild.user("alice").thread("t").ask("tell")
        await guild.wait_idle()
        assert ("response", "For you") in said(await guild.user("alice").thread("t").transcript())
        assert said(await guild.user("bob").transcript()) == [("alert", "For Bob")]
        assert await guild.user("bob").threads() == []


async def test_a_transcript_outlasts_the_history_within_bounds_of_its_own(url):
    async with running(url, transcript_length=8, transcript_bytes=8192) as guild:
        alice = guild.user("alice")
        for number in range(6):
            await alice.ask(str(number))
        assert len(await alice.history()) == 4
        assert [entry.text for entry in await alice.transcript() if entry.kind == "message"] == list("2345")
        for _ in range(5):
            await alice.ask('"' * 30_000)
        texts = [entry.text for entry in await alice.transcript() if entry.kind == "message"]
        assert len(texts) == 3
        assert all(text.startswith('"' * 200) and text.endswith("[…]") for text in texts)


async def test_a_large_attachment_is_kept_by_name(url):
    async with running(url) as guild:
        photo = ImagePart(url="data:image/png;base64," + "A" * 350_000, alt="beach.png")
        await guild.user("alice").ask(UserChatRequest(content=[TextPart(text="Look"), photo]))
        entry, _ = await guild.user("alice").transcript()
        assert entry.message.content == [TextPart(text="Look"), ImagePart(url="", alt="beach.png")]


async def test_one_thread_too_many_is_refused_until_one_is_deleted(url):
    async with running(url, max_threads=2) as guild:
        alice = guild.user("alice")
        outcomes = await asyncio.gather(
            *(alice.thread(each).ask("hi") for each in "abc"), return_exceptions=True
        )
        assert [isinstance(each, LimitExceeded) for each in outcomes] == [False, False, True]
        await alice.thread("a").ask("again")
        await alice.thread("b").delete()
        await alice.thread("c").rename("Third")
        assert [(each.id, each.title) for each in await alice.threads()] == [("c", "Third"), ("a", "hi")]


async def test_clear_empties_history_transcript_and_events_and_nothing_else(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        await alice.ask("secret")
        await alice.thread("t").ask("kept")
        await alice.clear()
        assert (await alice.history(), await alice.transcript()) == ([], [])
        events = alice.events("0")
        assert [(await anext(events)).kind for _ in range(3)] == ["message", "response", "changed"]
        assert (await alice.ask("again")).text == "2 here, 0 before"
        assert len(await alice.thread("t").transcript()) == 2


async def test_delete_removes_the_threads_instances_questions_and_reminders(url):
    async with running(url) as guild:
        alice = guild.user("alice")
        thread = alice.thread("t")
        await thread.ask("remind")
        await thread.send("ask")
        await eventually(alice.questions)
        await thread.delete()
        await guild.send("diary/clock", Note(text="later"), delay="1s")
        await eventually(lambda: guild.state("diary/clock"))
        await guild.wait_idle()
        assert (await alice.threads(), await alice.questions(), await thread.transcript()) == ([], [], [])
        assert [each for agent in ("desk", "user") async for each in guild.instances(agent)] == []
        assert await guild.state("diary/alice")


async def test_forget_leaves_nothing_of_any_thread_and_tells_open_screens(redis_url, redis_server):
    async with running(redis_url) as guild:
        alice = guild.user("alice")
        await alice.ask("hello")
        await alice.thread("t").ask("remind")
        await streamed(alice.thread("u"))
        screen = events_for_screens(alice, (await alice.transcript()).cursor)
        await screen.start()
        changed = asyncio.create_task(anext(each async for each in screen if each.kind == "changed"))
        await alice.forget()
        await changed
        await guild.wait_idle()
        with redis_server.client() as client:
            kinds = {str(key).split(":")[2].strip("'") for key in client.keys("*")}
        assert not kinds & {"transcript", "threads", "titles", "state", "events", "pieces", "timers"}


class Archive(Agent):
    """A shared agent, whose reply may come when the thread is gone."""

    @event
    async def note(self, message: Note, ctx):
        await ctx.wait_for(Notes, timeout="1h")
        await ctx.send("desk", message)


class Clerk(Desk):
    @rpc
    async def chat(self, message: ChatRequest, ctx):
        await ctx.send("archive", Note(text=message.text), detach=True)


@asynccontextmanager
async def archiving(url):
    proxy = UserProxyAgent, {"properties": {"default_target": "desk"}}
    async with Guild.run(spec_of(user=proxy, desk=Clerk, archive=Archive), url) as guild:
        yield guild


async def test_forget_finds_an_instance_that_came_back_after_its_thread_was_deleted(url):
    async with archiving(url) as guild:
        for user in ("alice", "alice#2"):
            await guild.user(user).thread("t").ask("secret")
            await guild.user(user).thread("t").delete()
            await guild.send("archive", Notes())
            await guild.wait_idle()
        await guild.user("alice").forget()
        assert [each.key async for each in guild.instances("desk")] == [thread_key("alice#2", "t")]


async def test_forget_removes_log_rows_that_name_the_user_as_a_sender(redis_url, redis_server):
    async with archiving(redis_url) as guild:
        await guild.user("alice").thread("t").ask("secret")
        await guild.wait_idle()
        await guild.send("archive", Notes())
        await guild.wait_idle()
        await guild.user("alice").forget()
        with redis_server.client() as client:
            logs = [client.xrange(log) for log in client.keys("*:handled")]
            assert logs and "alice" not in str(logs)


async def test_a_history_of_format_1_starts_the_main_threads_transcript(redis_url, redis_server):
    async with running(redis_url) as guild:
        alice = guild.user("alice")
        await alice.ask("old")
        state = await guild.state("user/alice")
        del state["transcribed"]
        await guild.set_state("user/alice", state)
        with redis_server.client() as client:
            client.delete(*client.keys("*:transcript:*"))
        old = [("message", "old"), ("response", "1 here, 0 before")]
        assert said(await alice.transcript()) == old
        for text in "abc":
            await alice.ask(text)
        assert said(await alice.transcript())[:3] == [*old, ("message", "a")]


@pytest.mark.parametrize("user", ["alice", "a#b", "a#b#c", "a/b", "%23"])
@pytest.mark.parametrize("thread", ["t", "#", "%23", "a/b#c", "é"])
def test_a_threads_key_names_its_user_and_thread_and_no_other(user, thread):
    assert split_key(thread_key(user, thread)) == (user, thread)
    assert split_key(user) == (user, None)


async def test_no_user_can_have_a_threads_key_as_their_id():
    async with running("memory://") as guild:
        with pytest.raises(InvalidValue, match="key of a thread"):
            guild.user(thread_key("alice", "t"))


async def test_threads_without_await(redis_url):
    def use():
        with BlockingGuild.connect("test", redis_url) as client:
            thread = client.user("alice").thread("t")
            thread.ask("hello")
            thread.rename("Greeting")
            return len(thread.transcript()), client.user("alice").threads()[0].title

    async with running(redis_url):
        assert await asyncio.to_thread(use) == (2, "Greeting")

"""Each test runs against a Python agent, and against its twin in TypeScript."""

import asyncio
from contextlib import aclosing

import pytest

from guild import (
    Busy,
    Cancelled,
    Guild,
    RawMessage,
    Refused,
    RemoteError,
)
from guild.admin.check import check
from guild.testing import GuildUnderTest
from tests.children import twins as t
from tests.children.specs import twin_spec
from tests.support.waiting import eventually


class Scene:
    def __init__(self, language, url, marks):
        self.language, self.url, self.file = language, url, marks
        marks.write_text("")

    def spec(self, version="", **settings):
        return twin_spec(self.language, self.file, version, **settings)

    def run(self, version="", **settings):
        """A worker that may be followed by another, which then replays what it has left."""
        return Guild.run(self.spec(version, **settings), self.url)

    def test(self, **options):
        return GuildUnderTest(self.spec(), url=self.url, may_raise=Exception, **options)

    def marks(self):
        return self.file.read_text().splitlines()


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    return tmp_path_factory.mktemp("twins") / "marks"


@pytest.fixture(params=["python", "typescript"])
def scene(request, redis_url, marks):
    return Scene(request.param, redis_url, marks)


async def notes(guild, count=0):
    """All the notes, once there are this many."""

    async def enough():
        seen = ((await guild.state("notes")) or {"seen": []})["seen"]
        assert len(seen) >= count
        return [seen]

    return (await eventually(enough, 30))[0]


async def question(guild, user):
    return (await eventually(guild.user(user).questions, 30))[0]


async def test_state_and_order_outlast_a_worker(scene):
    async with scene.run() as guild:
        await asyncio.gather(*(guild.send("twin", t.Add(n=n)) for n in range(50)))
        await notes(guild, 50)
    async with scene.run() as guild:
        await guild.send("twin", t.Add(n=50))
        assert await guild.ask("twin", t.Seen()) == await notes(guild, 51) == list(range(51))
        assert await guild.ask("twin/other", t.Seen()) == []
        await guild.set_state("twin", {"seen": ["set"]})
        assert await guild.ask("twin", t.Seen()) == ["set"]


async def test_the_directory_has_the_handlers_and_their_schemas(scene):
    async with scene.run() as guild:
        handlers = {each.type: each for each in (await guild.directory())["twin"].handlers}
    add = handlers["Add"]
    assert (add.events, add.requests, add.json_schema["required"]) == (True, False, ["n"])
    assert add.json_schema["properties"]["n"]["type"] == "integer"
    quote = handlers["Quote"]
    assert (quote.description, quote.answer_schema["required"]) == ("What it costs.", ["amount"])
    assert handlers["Peek"].query and handlers["Seen"].requests and handlers["Go"].name == "signals"


async def test_a_handler_that_fails_changes_and_sends_nothing(scene):
    async with scene.test() as guild:
        with pytest.raises(Refused, match=r"^no thanks$"):
            await guild.ask("twin", t.Spoil(refuse=True))
        with pytest.raises(Refused, match=r"^no thanks$"):
            await guild.ask("twin", t.Escalate())
        with pytest.raises(RemoteError, match=r"^Declined: no funds$"):
            await guild.ask("twin", t.Spoil(refuse=False))
        assert await guild.ask("twin", t.Seen()) == await guild.sent(t.Note) == []


async def test_a_message_that_does_not_fit_or_has_no_handler_is_a_dead_letter(scene):
    async with scene.test() as guild:
        await guild.send("twin", RawMessage("Add", {"n": "many"}))
        await guild.send("twin", RawMessage("Subtract", {}))
        letters = {letter.reason: letter for letter in await guild.dead_letters()}
    assert "does not fit Add: n: " in letters["invalid"].error and letters["invalid"].attempts == 1
    assert "no handler for Subtract" in letters["no_handler"].error


async def test_every_outcome_of_an_ask(scene):
    async with scene.test(replay=True) as guild:

        def attempt(to, type, **payload):
            return guild.ask("twin/a", t.Try(to=to, type=type, payload=payload), timeout="1h")

        assert await attempt("twin/b", "Facts") == ["twin/b", "twin/a", None, 1, False]
        assert await attempt("twin/b", "Pass") == {"amount": 12}
        assert await attempt("twin/b", "Spoil", refuse=True) == ["Refused", ""]
        assert await attempt("twin/b", "Spoil", refuse=False) == ["RemoteError", "Declined"]
        assert await attempt("twin/a", "Seen") == ["Deadlock", ""]
        assert await attempt("nobody", "Seen") == ["UnknownAgent", ""]
        unanswered = asyncio.create_task(attempt("gate/shut", "Pass"))
        await eventually(lambda: guild.sent(t.Pass, to="gate"))
        await guild.advance("1m")
        assert await unanswered == ["AskTimeout", ""]


async def test_answers_that_come_later(scene):
    async with scene.test(replay=True) as guild:
        assert await guild.ask("twin", t.Quote(), expect=t.Price) == t.Price(amount=12)
        await guild.send("twin", t.Request())
        assert await notes(guild, 1) == [[12, True]]
        held = asyncio.create_task(guild.ask("twin/h", t.Hold()))
        await eventually(lambda: guild.state("twin/h"))
        await guild.send("twin/h", t.Release())
        assert await held == "released"
        await guild.send("gate/a", t.Open())
        assert await guild.ask("twin", t.Watch()) == ["agreed", "a"]


async def test_gather_sorts_its_targets(scene):
    async with scene.test(replay=True) as guild:
        await guild.send("gate/a", t.Open())
        survey = t.Survey(to=["gate/a", "gate/b", "notes/c"])
        asked = asyncio.create_task(guild.ask("twin", survey, timeout="1h"))
        await eventually(lambda: guild.sent(t.Pass))
        await guild.advance("1m")
        assert await asked == [{"gate/a": "a"}, ["notes/c"], ["gate/b"]]


async def test_each_kind_of_send_and_a_schedule(scene):
    async with scene.test(replay=True) as guild:
        await guild.ask("twin", t.Ordered())
        await guild.send("twin", t.Add(n=4))
        await guild.send("twin", t.Spread())
        assert await notes(guild, 6) == [1, 2, 3, 4, "published", "emitted"]
        assert await guild.state("twin") is None
        await guild.advance("31d")
        assert (await notes(guild))[6:] == ["later", "tick"]


async def test_a_replay_gets_the_results_and_errors_of_its_steps(scene):
    async with scene.run() as guild:
        await guild.send("twin", t.Steps())
        await notes(guild, 1)
        assert await guild.ask("twin", t.Peek()) == ["before"]
    async with scene.run() as guild:
        await guild.send("twin", t.Go())
        assert await notes(guild, 2) == ["waiting", [1, True, [True, "no funds", 402]]]
        assert await guild.ask("twin", t.Seen()) == ["before"]
    assert scene.marks() == ["charge", "decline"]


async def test_a_retry_repeats_only_the_step_that_failed(scene):
    async with scene.run() as guild:
        await guild.send("twin", t.Flaky())
        assert await notes(guild, 1) == [3]
        assert await guild.ask("twin", t.Retried()) == "through"
    assert scene.marks() == ["steady", *["flaky"] * 3, *["retried"] * 3]


async def test_timeouts_stop_a_step_and_a_handler(scene):
    async with scene.run() as guild:
        assert await guild.ask("twin", t.Slow()) == "StepTimeout"
        with pytest.raises(RemoteError, match="HandlerTimeout"):
            await guild.ask("twin", t.Stuck())
        await eventually(lambda: sorted(scene.marks()) == ["began", "began", "stopped", "stopped"])


async def test_a_step_cannot_send(scene):
    async with scene.run() as guild:
        with pytest.raises(RemoteError, match=r"DefinitionError: The step .nested. sends or waits"):
            await guild.ask("twin", t.Nested())


@pytest.mark.parametrize("opened", ["cab", "bca"])
async def test_a_race_replays_in_its_recorded_order(scene, opened):
    async with scene.run() as guild:
        await guild.send("twin", t.Race(keys=list("abc")))
        for key in opened:
            await guild.send(f"gate/{key}", t.Open())
            await eventually(lambda key=key: key in scene.marks())
        [first] = await notes(guild, 1)
    assert (first["all"], [key for key in first["order"] if key.islower()]) == (list("abc"), list(opened))
    async with scene.run() as guild:
        await guild.send("twin", t.Go())
        assert await notes(guild, 2) == [first, first]


async def test_results_that_come_together_replay_in_one_order(scene):
    keys = list("abcdefghijklmnopqrst")
    async with scene.run() as guild:
        await asyncio.gather(*(guild.send(f"gate/{key}", t.Open()) for key in keys))
        await guild.send("twin", t.Race(keys=keys))
        [first] = await notes(guild, 1)
    async with scene.run() as guild:
        await guild.send("twin", t.Go())
        assert await notes(guild, 2) == [first, first]


async def test_a_waiting_handler_leaves_memory_but_not_while_a_timer_of_its_own_runs(scene):
    async with scene.run(max_loaded_waiting=0) as guild:
        await guild.send("twin", t.Dawdle())
        await eventually(lambda: scene.marks() == ["late", "unwound"])
        await guild.send("gate/a", t.Open())
        await notes(guild, 1)
        await guild.send("twin", t.Go())
        assert await notes(guild, 2) == ["waiting", "done"]
    assert scene.marks().count("late") == 1


async def test_waits_for_messages_and_for_time(scene):
    async with scene.test(replay=True) as guild:
        await guild.send("twin", t.Paid(order=1))
        await guild.send("twin", t.Collect())
        await guild.send("twin", RawMessage("Paid", {"order": "two"}))
        await guild.send("twin", t.Paid(order=2))
        await guild.advance("2d")
        assert await notes(guild) == []
        await guild.advance("1h")
        assert await notes(guild) == [[2, "Paid", True]]
        assert [letter.reason for letter in await guild.dead_letters()] == ["invalid"]


async def test_questions_outlast_a_worker(scene):
    async with scene.run() as guild:
        await guild.send("twin", t.Approve())
        first = await question(guild, "ann")
        assert first.schema["type"] == "integer"
        await guild.user("ann").answer(first.id, 3)
        again = await question(guild, "ann")
        assert "it must be even" in again.text
    async with scene.run() as guild:
        await guild.user("ann").answer(again.id, 4)
        await guild.user("eve").answer((await question(guild, "eve")).id, "me")
        assert await notes(guild, 1) == [[4, "me", "eve"]]
        assert await guild.user("bob").questions() == []


async def test_the_loser_of_a_race_can_be_withdrawn(scene):
    async with scene.test(replay=True) as guild:
        await guild.send("twin", t.Withdraw())
        await question(guild, "ann")
        await guild.send("gate/a", t.Open())
        await guild.wait_idle()
        assert await guild.user("ann").questions() == []
        await guild.send("twin", t.Go())
        assert await notes(guild, 2) == ["withdrawn", "done"]


async def test_a_chat_streams_and_asks(scene):
    async with scene.run() as guild:
        ann, seen = guild.user("ann"), []
        await ann.send("Hello")
        async with aclosing(ann.events(after="0")) as events:
            async for event in events:
                seen.append((event.kind, event.text))
                if event.kind == "question":
                    await ann.answer(event.message.id, "Ann")
                if event.ends_turn:
                    break
    assert [text for kind, text in seen if kind == "chunk"] == ["one ", "two "]
    assert [text for kind, text in seen if kind == "response"] == ["aside", "Hello, Ann"]


async def test_a_busy_instance_rejects(scene):
    async with scene.test() as guild:
        first = asyncio.create_task(guild.ask("twin", t.Only()))
        await eventually(lambda: guild.sent(t.Pass))
        with pytest.raises(Busy):
            await guild.ask("twin", t.Only())
        await guild.send("gate/a", t.Open())
        assert await first == "a"


async def started(scene, guild, message):
    """A request whose step has begun, and its conversation."""
    asked = asyncio.create_task(guild.ask("twin", message))
    await eventually(lambda: "began" in scene.marks())
    return asked, scene.marks()[0]


async def test_a_cancel_stops_the_running_step(scene):
    async with scene.run() as guild:
        asked, conversation = await started(scene, guild, t.Work())
        await guild.cancel(conversation)
        with pytest.raises(Cancelled):
            await asked
        await eventually(lambda: scene.marks()[1:] == ["began", "stopped"])
        assert await guild.ask("twin", t.Seen()) == []


async def test_a_failure_is_undone_newest_first(scene):
    async with scene.run() as guild:
        with pytest.raises(Refused):
            await guild.ask("twin", t.Book(fail=True))
        assert await notes(guild, 2) == ["undo hotel", "undo flight"]


async def test_a_cancel_is_undone_once_the_running_step_has_ended(scene):
    async with scene.run() as guild:
        asked, conversation = await started(scene, guild, t.Book(fail=False))
        await guild.cancel(conversation)
        await eventually(lambda: "unwound" in scene.marks())
        assert await notes(guild) == []
        scene.file.write_text("finish\n")
        assert await notes(guild, 2) == ["undo hotel", "undo flight"]
        assert scene.marks() == ["finish", "booked"]
        with pytest.raises(Cancelled):
            await asked


async def test_changed_code_parks_a_message_until_code_comes_that_can_replay_it(scene, caplog):
    async with scene.run() as guild:
        await guild.send("twin", t.Changed())
        await notes(guild, 1)
    [finding] = (await check(scene.spec("broken"), scene.url, timeout=30)).findings
    assert (finding.verdict, "step(other) where it had called step(first)" in finding.why) == ("parks", True)
    assert (await check(scene.spec("patched"), scene.url, timeout=30)).passed
    async with scene.run("broken") as guild:
        await guild.send("twin", t.Go())
        await eventually(lambda: "Parked a message" in caplog.text)
    async with scene.run("patched") as guild:
        assert await notes(guild, 2) == ["waiting", "done"]
    assert scene.marks() == ["first"]


async def test_a_resumed_dead_letter_keeps_what_others_have_changed(scene):
    async with scene.test() as guild:
        await guild.send("twin", t.Resumable())
        [letter] = await guild.dead_letters()
        await guild.send("twin", t.Add(n=1))
        await guild.retry_dead(letter.id, resume=True)
        assert await guild.ask("twin", t.Seen()) == ["start", 1, "end"]
    assert scene.marks() == ["steady", "once", "once"]

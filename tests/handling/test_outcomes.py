"""How requests end: agreement, answers, refusals, failures, timeouts, competition and cycles."""

import asyncio

import pytest

from guild import (
    Agent,
    AskTimeout,
    Busy,
    Context,
    Deadlock,
    Failure,
    Guild,
    GuildError,
    Refused,
    RemoteError,
    Superseded,
    event,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.scripted import (
    Go,
    Note,
    Notes,
    Peer,
    Resume,
    across_a_restart,
    guild_of,
    leftovers,
    notes,
    outcome_of,
    scripted,
)
from tests.support.waiting import eventually


async def four_outcomes(asker):
    outcomes = [
        await outcome_of(asker.ask(f"peer/{text}", Note(text=text), expect=Note, timeout=timeout))
        for text, timeout in [("fine", 30), ("refuse", 30), ("fail", 30), ("hold", 0.1)]
    ]
    answer, refusal, failure, timeout = outcomes
    assert [type(outcome) for outcome in outcomes] == [Note, Refused, RemoteError, AskTimeout]
    assert (answer.text, refusal.reason, failure.error_type) == ("FINE", "not today", "KeyError")
    assert "peer/hold to answer Note" in str(timeout)
    return True


async def test_a_client_and_a_handler_can_tell_every_outcome_apart(url):
    async with Guild.run(guild_of(lambda state, message, ctx: four_outcomes(ctx)), url) as guild:
        assert await four_outcomes(guild)
        assert await guild.ask("main", Go())
        assert await guild.dead_letters() == []


async def test_nothing_is_left_when_the_exchanges_have_ended(redis_url):
    async with Guild.run(guild_of(lambda state, message, ctx: four_outcomes(ctx)), redis_url) as guild:
        await guild.ask("main", Go())
        await guild.send("peer/hold", Resume())
        await guild.wait_idle()
        assert not leftovers(redis_url)


@pytest.mark.parametrize("through_a_handler", [False, True])
@pytest.mark.parametrize("ending", ["answer", "raise"])
async def test_agreement_comes_first_and_is_not_the_outcome(url, through_a_handler, ending):
    agreed = asyncio.Event()

    async def script(state, message, ctx):
        if message.text == "ask":
            return await ctx.ask("main/responder", Go(), timeout=3600, on_agree=agreed.set)
        await ctx.agree()
        await ctx.stream("working")
        await agreed.wait()
        if ending == "raise":
            raise ConnectionError("the device is gone")
        return "done"

    async with Guild.run(guild_of(script), url) as guild:
        if through_a_handler:
            outcome = await outcome_of(guild.ask("main", Go(text="ask")))
        else:
            outcome = await outcome_of(guild.ask_stream("main", Go(), on_agree=agreed.set).result())
    if ending == "answer":
        assert outcome == "done"
    else:
        assert isinstance(outcome, RemoteError)
        assert "the device is gone" in str(outcome)


async def test_a_late_answer_never_satisfies_a_later_request(url):
    async def ask_twice(asker, key):
        first = asyncio.ensure_future(asker.ask(f"peer/{key}", Note(text="hold"), timeout=1))
        with pytest.raises(AskTimeout):
            await first
        await asker.send(f"peer/{key}", Resume())
        return await asker.ask(f"peer/{key}", Note(text="second"))

    async with Guild.run(guild_of(lambda state, message, ctx: ask_twice(ctx, "a")), url) as guild:
        assert (
            await asyncio.gather(guild.ask("main", Go()), ask_twice(guild, "b")) == [{"text": "SECOND"}] * 2
        )
        assert await notes(guild, "peer/a") == await notes(guild, "peer/b") == ["hold", "second"]


async def test_a_message_of_the_answers_type_is_no_answer(url):
    async def script(state, message, ctx):
        return await ctx.ask("peer", Note(text="hold"), expect=Note)

    async with Guild.run(guild_of(script), url) as guild:
        answer = guild.ask_stream("main", Go())
        await eventually(lambda: notes(guild))
        await guild.send("main", Note(text="foreign"))
        await guild.send("peer", Resume())
        assert await answer.result() == {"text": "HOLD"}


async def test_a_request_never_starts_after_its_timeout(url):
    async with Guild.run(spec_of(peer=Peer), url) as guild:
        held = guild.ask_stream("peer", Note(text="hold"))
        await eventually(lambda: notes(guild))
        with pytest.raises(AskTimeout):
            await guild.ask("peer", Note(text="too late"), timeout=0.01)
        await guild.send("peer", Resume(), delay=0.3)
        await held.result()
        await guild.wait_idle()
        assert await notes(guild) == ["hold"]


async def test_with_reply_to_each_outcome_arrives_once_as_a_message(url):
    class Asker(Agent):
        state: Notes

        @event
        async def go(self, message: Go, ctx: Context) -> None:
            timeout = 0.1 if message.text == "hold" else 30
            await ctx.send("peer", Note(text=message.text), reply_to=self.id, timeout=timeout)

        @event
        async def hear(self, message: Note | Failure, ctx: Context) -> None:
            self.state.texts.append(message.text if isinstance(message, Note) else message.kind)

    async with Guild.run(spec_of(asker=Asker, peer=Peer), url) as guild:
        for text in ("fine", "refuse", "fail", "hold"):
            await guild.send("asker", Go(text=text))

        async def heard_all():
            return len(await notes(guild, "asker")) == 4

        await eventually(heard_all)
        await guild.send("peer", Resume())
        await guild.wait_idle()
        assert await notes(guild, "asker") == ["FINE", "refused", "error", "timeout"]


async def work_until_resumed(state, message, ctx):
    state.texts.append(message.text)
    await ctx.wait_for(Resume)
    return message.text


@pytest.mark.parametrize(
    ("busy", "expected"),
    [("queue", ["a", "b", "c"]), ("reject", ["a", Busy, Busy]), ("supersede", [Superseded, Superseded, "c"])],
)
async def test_competing_requests_follow_the_busy_policy(url, busy, expected):
    async with Guild.run(guild_of(work_until_resumed, busy=busy), url) as guild:
        answers = [guild.ask_stream("main", Go(text="a"))]
        await eventually(lambda: notes(guild, "main"))
        answers += [guild.ask_stream("main", Go(text=text)) for text in "bc"]
        for answer, wanted in sorted(
            zip(answers, expected, strict=True), key=lambda x: isinstance(x[1], str)
        ):
            if isinstance(wanted, str):
                await guild.send("main", Resume())
                assert await answer.result() == wanted
            else:
                with pytest.raises(wanted):
                    await answer.result()
        await guild.send("main/other", Go(text="no competitor"))
        later = guild.ask_stream("main", Go(text="later"))
        await guild.send("main", Resume())
        assert await later.result() == "later"


@pytest.mark.parametrize(("busy", "expected"), [("reject", (str, Busy)), ("supersede", (Superseded, str))])
async def test_the_busy_policy_holds_across_a_restart(redis_url, busy, expected):
    spec = guild_of(work_until_resumed, busy=busy)
    async with Guild.connect(spec, redis_url) as client:
        first = client.ask_stream("main", Go(text="first"))
        async with Guild.run(spec, redis_url):
            await eventually(lambda: notes(client, "main"))
        second = client.ask_stream("main", Go(text="second"))
        await client.send("main", Resume())
        async with Guild.run(spec, redis_url):
            assert (
                type(await outcome_of(first.result())),
                type(await outcome_of(second.result())),
            ) == expected
    assert not leftovers(redis_url)


async def test_a_successor_starts_only_after_the_losers_step_has_ended(url):
    happened, release = [], asyncio.Event()

    class Motor(Agent):
        @rpc(busy="supersede")
        async def move(self, message: Go, ctx: Context) -> None:
            happened.append(f"{message.text} starts")
            await ctx.step("move", self.drive, message.text)
            happened.append(f"{message.text} goes on")

        async def drive(self, text):
            happened.append(f"{text} drives")
            await release.wait()
            happened.append(f"{text} stops")

    async with Guild.run(spec_of(motor=Motor), url) as guild:
        first = guild.ask_stream("motor", Go(text="a"))
        await eventually(lambda: "a drives" in happened)
        second, third = (guild.ask_stream("motor", Go(text=text)) for text in "bc")
        assert isinstance(await outcome_of(second.result()), Superseded)
        release.set()
        await third.result()
        assert isinstance(await outcome_of(first.result()), Superseded)
    assert happened == ["a starts", "a drives", "a stops", "c starts", "c drives", "c stops", "c goes on"]


async def test_an_agreement_is_heard_once_although_the_responder_restarts(redis_url):
    agreements = []

    async def script(state, message, ctx):
        await ctx.agree()
        await ctx.wait_for(Resume)

    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        answer = client.ask_stream("main", Go(), on_agree=lambda: agreements.append(1))
        async with Guild.run(spec, redis_url):
            await eventually(lambda: agreements)
        async with Guild.run(spec, redis_url):
            await client.send("main", Resume())
            await answer.result()
    assert agreements == [1]


async def test_a_caught_failure_is_the_same_after_a_restart(redis_url):
    async def script(state, message, ctx):
        errors = [await outcome_of(ctx.ask("peer", Note(text=text))) for text in ("refuse", "fail")]
        await ctx.wait_for(Resume)
        return [repr(error) for error in errors]

    answer = await across_a_restart(guild_of(script), redis_url)
    assert answer == ["Refused('not today')", "RemoteError(\"KeyError: 'broken'\")"]


async def follow_the_path(state, message, ctx):
    if not message.text:
        return "usable"
    way, _, rest = message.text.partition(" ")
    if way.startswith(">"):
        return await ctx.forward(f"main/{way[1:]}", Go(text=rest))
    return await ctx.ask(f"main/{way}", Go(text=rest), timeout=3600)


@pytest.mark.parametrize(
    ("path", "cycle"),
    [("a", "a a"), ("b a", "a b a"), ("b c b", "b c b"), ("b >c a", "a c a"), ("b >a", "a a")],
)
async def test_an_ask_that_would_wait_for_itself_fails_at_once_and_names_the_cycle(url, path, cycle):
    async with Guild.run(guild_of(follow_the_path), url) as guild:
        with pytest.raises(Deadlock, match=" -> ".join(f"main/{key}" for key in cycle.split())):
            await guild.ask("main/a", Go(text=path))
        assert [await guild.ask(f"main/{key}", Go()) for key in "abc"] == ["usable"] * 3


async def test_two_that_ask_each_other_at_the_same_moment_time_out_and_stay_usable(url):
    both = asyncio.Barrier(2)

    async def script(state, message, ctx):
        if not message.text:
            return "usable"
        await both.wait()
        try:
            return await ctx.ask(f"main/{message.text}", Go(), timeout=0.2)
        except GuildError as error:
            return f"{type(error).__name__}: {error}"

    async with Guild.run(spec_of(main=scripted(script)), url) as guild:
        ends = await asyncio.gather(guild.ask("main/a", Go(text="b")), guild.ask("main/b", Go(text="a")))
        assert ends != ["usable"] * 2
        for end, key in zip(ends, "ba", strict=True):
            timeout = f"AskTimeout: Waited 0.2 s for main/{key} to answer Go."
            why = f"main/{key} is waiting in ask(Go to main) for an earlier Go."
            # The other may have timed out first, and then waits no longer.
            assert end in ("usable", timeout, f"{timeout} {why} Until that ends, it answers only a @query.")
        assert [await guild.ask(f"main/{key}", Go()) for key in "ab"] == ["usable"] * 2


async def test_a_superseded_handler_whose_step_hangs_still_times_out(redis_url):
    started = asyncio.Event()

    async def hang():
        started.set()
        await asyncio.Event().wait()

    class Search(Agent):
        @rpc(busy="supersede", timeout=1)
        async def search(self, message: Go, ctx: Context) -> str:
            if message.text == "1":
                await ctx.step("hang", hang)
            return message.text

    async with Guild.run(spec_of(search=Search, settings={"grace": 0.1}), redis_url) as guild:
        first = asyncio.ensure_future(guild.ask("search", Go(text="1"), timeout=5))
        await started.wait()
        second, lost = await asyncio.gather(
            guild.ask("search", Go(text="2"), timeout=5), first, return_exceptions=True
        )
        assert second == "2"
        assert isinstance(lost, Superseded)

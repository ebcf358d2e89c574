import asyncio
from itertools import count

import pytest
from pydantic import BaseModel

from guild import Agent, Context, Refused, ReplayMismatch, Reset, rpc
from guild.testing import CheckFailed
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Job(BaseModel):
    n: int = 0


class Total(BaseModel):
    n: int = 0


class Echo(Agent):
    @rpc
    async def echo(self, message: Job, ctx: Context) -> int:
        return message.n


def guild_of(body):
    class Subject(Agent):
        state: Total

        @rpc
        async def work(self, message: Job, ctx: Context) -> object:
            return await body(self, ctx)

    return spec_of(subject=Subject, echo=Echo)


async def test_a_sound_handler_runs_twice_and_acts_once(run_guild, url):
    runs, paid = [], []

    async def body(agent, ctx):
        runs.append(ctx.attempt)
        agent.state.n += 1
        await ctx.publish("news", Job(n=1))
        await ctx.step("pay", paid.append, 5)
        answers = await asyncio.gather(ctx.ask("echo/a", Job(n=2)), ctx.ask("echo/b", Job(n=3)))
        last = await ctx.publish("news", Job(n=sum(answers)))
        return [last, str(ctx.uuid()), str(ctx.now())]

    async with run_guild(guild_of(body), url=url, replay=True) as guild:
        await guild.ask("subject", Job())
        assert (runs, paid) == ([1, 1], [5])
        assert await guild.sent(Job, to="news") == [Job(n=1), Job(n=5)]
        assert await guild.state("subject") == {"n": 1}


async def test_a_new_state_may_be_sent_as_it_is(run_guild):
    async with run_guild(guild_of(lambda agent, ctx: ctx.publish("news", agent.state)), replay=True) as guild:
        await guild.ask("subject", Job())
        assert await guild.sent(Total) == [Total()]


async def varying_answer(agent, ctx, n):
    return n


async def varying_state(agent, ctx, n):
    agent.state.n = n


async def varying_send(agent, ctx, n):
    await ctx.publish("news", Job(n=n))


async def varying_refusal(agent, ctx, n):
    if n == 1:
        raise Refused("not yet")


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        (varying_answer, "answer json: 1", "answer json: 2"),
        (varying_state, 'state: {"n":1}', 'state: {"n":2}'),
        (varying_send, 'publish Job to news/default: {"n":1}', 'publish Job to news/default: {"n":2}'),
        (varying_refusal, "refused: not yet", "answer json: null"),
    ],
)
async def test_what_differs_is_shown(run_guild, body, first, second):
    numbers = count(1)
    with pytest.raises(CheckFailed) as caught:
        async with run_guild(guild_of(lambda *call: body(*call, next(numbers))), replay=True) as guild:
            await guild.ask("subject", Job())
    assert f"first run:  {first}\n  second run: {second}\n" in str(caught.value)


async def test_a_call_that_the_journal_does_not_have_fails_the_test(run_guild):
    numbers = count()

    async def body(agent, ctx):
        await ctx.ask("echo", Job(n=next(numbers)))

    with pytest.raises(ReplayMismatch) as caught:
        async with run_guild(guild_of(body), replay=True) as guild:
            await guild.ask("subject", Job())
    assert "replayed after a crash" in caught.value.__notes__[0]


async def test_what_is_kept_outside_the_state_is_lost(run_guild):
    async def body(agent, ctx):
        agent.calls = getattr(agent, "calls", 0) + 1
        return agent.calls

    with pytest.raises(CheckFailed, match="first run:  answer json: 2"):
        async with run_guild(guild_of(body), replay=True) as guild:
            await guild.ask("subject", Job())
            await guild.ask("subject", Job())


async def test_a_race_has_the_same_winner_though_the_losers_have_answered_since(run_guild):
    decided = asyncio.Event()

    class Runner(Agent):
        state: Total

        @rpc
        async def run(self, message: Job, ctx: Context) -> None:
            if self.id.key != "fast":
                await decided.wait()
            self.state.n = 1

    async def body(agent, ctx):
        found = await ctx.gather(["echo/slow", "echo/fast", "echo/slower"], Job(), quorum=1)
        decided.set()
        await eventually(lambda: guild.state("echo/slow"))
        await eventually(lambda: guild.state("echo/slower"))
        return list(map(str, found.replies))

    async with run_guild(guild_of(body), fakes={"echo": Runner}, replay=True) as guild:
        assert await guild.ask("subject", Job()) == ["echo/fast"]


async def test_the_first_runs_pieces_are_taken_back(run_guild):
    async def body(agent, ctx):
        await ctx.stream("piece")

    async with run_guild(guild_of(body), replay=True) as guild:
        shown = ""
        async for piece in guild.ask_stream("subject", Job()):
            shown = "" if isinstance(piece, Reset) else shown + piece.text
        assert shown == "piece"


async def test_a_fake_is_not_replayed(run_guild):
    answers = [7]

    class Scripted(Agent):
        @rpc
        async def echo(self, message: Job, ctx: Context) -> int:
            return answers.pop()

    spec = guild_of(lambda agent, ctx: ctx.ask("echo", Job()))
    async with run_guild(spec, fakes={"echo": Scripted}, replay=True) as guild:
        assert await guild.ask("subject", Job()) == 7

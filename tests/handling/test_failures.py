"""The contract of retries and dead letters, on real Redis and on `memory://`."""

import asyncio
import sys

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    Guild,
    NotFound,
    RawMessage,
    Refused,
    RemoteError,
    event,
    message_handler,
    rpc,
)
from tests.support.guilds import spec_of


class Job(BaseModel):
    name: str
    failures: int = 0


class Done(BaseModel):
    names: list[str] = []


class Flaky(Agent):
    state: Done
    mended = False

    @message_handler
    async def work(self, message: Job, ctx):
        self.state.names.append(message.name)
        await ctx.send("sink", message)
        if message.name == "refuse":
            raise Refused("never")
        if message.name == "exit":
            sys.exit(1)
        if ctx.attempt <= message.failures and not self.mended:
            raise OSError(f"attempt {ctx.attempt}")


class Sink(Agent):
    state: Done

    @event
    async def take(self, message: Job, ctx):
        self.state.names.append(message.name)


async def names(guild):
    await guild.wait_idle()
    return [(await guild.state(agent) or {}).get("names") for agent in ("flaky", "sink")]


async def test_a_failed_attempt_leaves_no_change_and_no_message_and_keeps_its_place(url):
    async with Guild.run(spec_of(flaky=Flaky, sink=Sink), url) as guild:
        jobs = [Job(name="a"), Job(name="b", failures=2), Job(name="c")]
        await asyncio.gather(*(guild.send("flaky", job) for job in jobs))
        assert await names(guild) == [["a", "b", "c"]] * 2
        assert await guild.dead_letters() == []


async def test_a_dead_letter_can_be_listed_retried_and_discarded(url, monkeypatch):
    async with Guild.run(spec_of(flaky=Flaky, sink=Sink), url) as guild:
        for job in (Job(name="a", failures=3), Job(name="b", failures=3), Job(name="c")):
            await guild.send("flaky", job)
        assert await names(guild) == [["c"]] * 2
        first, second = await guild.dead_letters()
        assert (first.agent, first.type, first.payload) == (
            AgentId("flaky"),
            "Job",
            {"name": "a", "failures": 3},
        )
        assert (first.reason, first.error, first.attempts) == ("failed", "OSError: attempt 3", 3)

        monkeypatch.setattr(Flaky, "mended", True)
        twice = await asyncio.gather(
            guild.retry_dead(first.id), guild.retry_dead(first.id), return_exceptions=True
        )
        assert [type(result) for result in twice] == [type(None), NotFound]
        await guild.discard_dead(second.id)
        assert await names(guild) == [["c", "a"]] * 2
        assert await guild.dead_letters() == []
        with pytest.raises(NotFound):
            await guild.discard_dead("nonsense")


@pytest.mark.parametrize(
    ("message", "reason", "attempts", "error"),
    [
        (Job(name="refuse"), "refused", 1, "never"),
        (Job(name="exit"), "failed", 3, "SystemExit"),
        (RawMessage("Jobs", {}), "no_handler", 1, "Did you mean 'Job'?"),
        (RawMessage("Job", {}), "invalid", 1, "name: Field required"),
    ],
)
async def test_a_dead_letter_says_why(url, message, reason, attempts, error):
    async with Guild.run(spec_of(flaky=Flaky, sink=Sink), url) as guild:
        await guild.send("flaky", message)
        assert await names(guild) == [None, None]
        (letter,) = await guild.dead_letters()
        assert (letter.reason, letter.attempts) == (reason, attempts)
        assert error in letter.error


async def test_a_request_is_retried_only_if_its_handler_asks(url):
    class Patient(Agent):
        @rpc(retries=1)
        async def work(self, message: Job, ctx) -> int:
            return ctx.attempt // (ctx.attempt - 1)

    async with Guild.run(spec_of(flaky=Flaky, sink=Sink, patient=Patient), url) as guild:
        with pytest.raises(RemoteError, match="attempt 1"):
            await guild.ask("flaky", Job(name="a", failures=1))
        assert await guild.ask("patient", Job(name="a")) == 2


async def test_a_handler_that_overruns_its_timeout_fails_even_if_it_swallows_the_cancel(url):
    class Stubborn(Sink):
        @event(timeout=0.05, retries=0, match=lambda message, ctx: message.name == "slow")
        async def hang(self, message: Job, ctx):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                self.state.names.append("late")

    async with Guild.run(spec_of(sink=Stubborn), url) as guild:
        await guild.send("sink", Job(name="slow"))
        await guild.send("sink", Job(name="next"))
        await guild.wait_idle()
        assert await guild.state("sink") == {"names": ["next"]}
        assert "hang ran for over 0.05 s" in (await guild.dead_letters())[0].error


async def test_one_subscribers_retries_touch_no_other(url):
    spec = spec_of(flaky=(Flaky, {"topics": "jobs"}), sink=Sink, other=(Sink, {"topics": "jobs"}))
    async with Guild.run(spec, url) as guild:
        await guild.publish("jobs", Job(name="a", failures=2))
        assert await names(guild) == [["a"]] * 2
        assert await guild.state("other") == {"names": ["a"]}


async def test_state_that_could_not_be_read_back_fails_the_handler(url):
    class Careless(Sink):
        @rpc
        async def spoil(self, message: Job, ctx):
            self.state.names.append(7 if message.name == "type" else "x" * 2000)

    async with Guild.run(spec_of(sink=Careless, settings={"max_state_bytes": 1000}), url) as guild:
        for name, cause in (("type", "names"), ("size", "max_state_bytes")):
            with pytest.raises(RemoteError, match=cause):
                await guild.ask("sink", Job(name=name))
        await guild.send("sink", Job(name="fine"))
        await guild.wait_idle()
        assert await guild.state("sink") == {"names": ["fine"]}

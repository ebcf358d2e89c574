"""Uses each feature that talks to Redis once, and checks its result."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import Agent, BrokerError, ChatRequest, Context, Guild, Refused, UserProxyAgent, event, every, rpc
from guild.api.operations import admin_of
from tests.faults.scenes import assert_each_arrived_once_in_order, relay_spec, send_numbers
from tests.handling.puppets import Puppet, haggle, play
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

PATIENCE = 60


class Add(BaseModel):
    amount: int


class Total(BaseModel):
    amount: int = 0


class Errand(BaseModel):
    pass


class Till(Agent):
    state: Total

    @event
    async def add(self, message: Add, ctx: Context) -> None:
        if message.amount < 0:
            raise Refused("too little")
        self.state.amount += message.amount
        await ctx.publish("totals", self.state)

    @rpc
    async def read(self, message: Total, ctx: Context) -> Total:
        return self.state

    @rpc
    async def run_errand(self, message: Errand, ctx: Context) -> int:
        await ctx.agree()
        asked = await ctx.ask("till/a", Total(), expect=Total)
        await ctx.sleep(0.01)
        stepped = await ctx.step("count", lambda: 10)
        return asked.amount + stepped + (await ctx.wait_for(Add, timeout=PATIENCE)).amount

    @every(0.05)
    async def tick(self, ctx: Context) -> None:
        self.state.amount = 1


class Clerk(Agent):
    @rpc
    async def chat(self, request: ChatRequest, ctx: Context) -> str:
        await ctx.stream("One moment")
        return f"Hello, {await ctx.ask_user('Your name?')}"


def workout_spec(**settings):
    proxy = UserProxyAgent, {"properties": {"default_target": "clerk"}}
    return spec_of(till=Till, clerk=Clerk, buyer=Puppet, seller=Puppet, proxy=proxy, settings=settings)


async def work_out(url, **settings):
    async with Guild.run(workout_spec(**settings), url) as guild, asyncio.timeout(PATIENCE):
        for part in (_messages, _journal, _dialogue, _user, _dead_letters, _cancel, _membership):
            await part(guild)


async def refusal(url, error=BrokerError):
    """The text of the error with which a guild fails to start."""
    with pytest.raises(error) as raised:
        async with Guild.run(relay_spec(), url):
            pass
    return str(raised.value)


async def passes_messages(url):
    async with Guild.run(relay_spec(), url) as guild:
        await send_numbers(guild, [0])
        await assert_each_arrived_once_in_order(guild, 1)


async def _messages(guild):
    totals = guild.listen("totals")
    for _ in range(2):
        await guild.send("till/a", Add(amount=1), idempotency_key="once")
    assert (await anext(totals)).payload == {"amount": 1}
    await guild.send("till/a", Add(amount=2), delay=0.01)
    assert (await anext(totals)).payload == {"amount": 3}
    for _ in range(2):
        assert await guild.ask("till/a", Total(), idempotency_key="kept") == {"amount": 3}
    gathered = await guild.gather(["till/a", "till/b"], Total(), expect=Total)
    assert sorted(total.amount for total in gathered.replies.values()) == [0, 3]
    assert await eventually(lambda: guild.state("till"), PATIENCE) == {"amount": 1}


async def _journal(guild):
    errand, admin = asyncio.ensure_future(guild.ask("till/b", Errand())), admin_of(guild)

    async def is_waiting():
        return (await admin.status()).waiting

    await eventually(is_waiting, PATIENCE)
    await guild.send("till/b", Add(amount=100))
    assert await errand == 113


async def _dialogue(guild):
    view = await play(guild, "buyer", await haggle(guild), "accept")
    assert (view.state, len(view.history)) == ("done", 3)


async def _user(guild):
    user = guild.user("ann")
    events = user.events("0")
    turn = asyncio.ensure_future(user.ask("Hi", idempotency_key="turn"))
    (question,) = await eventually(user.questions, PATIENCE)
    await user.answer(question.id, "Ann")
    assert (await turn).text == "Hello, Ann"
    assert (await anext(events)).text == "Hi"
    await user.forget()
    assert await user.history() == []


async def _dead_letters(guild):
    receipt = await guild.send("till/a", Add(amount=-1))
    (first,) = await eventually(guild.dead_letters, PATIENCE)
    assert (await admin_of(guild).trace(receipt.conversation_id)).spans
    await guild.retry_dead(first.id)
    (second,) = await eventually(guild.dead_letters, PATIENCE)
    await guild.discard_dead(second.id)
    assert await guild.dead_letters() == []


async def _cancel(guild):
    receipt = await guild.send("till/a", Add(amount=1000), delay=3600)
    await guild.cancel(receipt.conversation_id)
    await guild.wait_idle()
    assert (await admin_of(guild).trace(receipt.conversation_id)).cancelled


async def _membership(guild):
    await guild.register("extra", Clerk)
    await guild.subscribe("extra", "news")
    assert "extra" in await guild.directory()
    await guild.remove("extra")
    assert "extra" not in await guild.directory()

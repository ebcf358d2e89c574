"""Handlers that take a list of messages."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import Agent, Context, DefinitionError, Guild, RawMessage, UserProxyAgent, event, rpc
from guild.api.operations import admin_of
from guild.core.blueprint import blueprint_of
from guild.core.users import ChatRequest
from guild.handling.undo import is_undoing
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Reading(BaseModel):
    value: int


class Other(BaseModel):
    pass


class Log(BaseModel):
    batches: list[list[int]] = []


class Sink(Agent):
    state: Log

    @event
    async def take(self, message: Reading, ctx: Context) -> None:
        self.state.batches.append([message.value])


def meter(before=None, **options):
    class Meter(Agent):
        state: Log

        @event(**{"batch": 4, **options})
        async def take(self, readings: list[Reading], ctx: Context) -> None:
            self.state.batches.append([each.value for each in readings])
            for each in readings:
                await ctx.send("sink", each)
            if before:
                await before([each.value for each in readings], ctx)

        @event
        async def other(self, message: Other | Reading, ctx: Context) -> None:
            self.state.batches.append([])

    return Meter


def plain_meter(before=None, **options):
    return spec_of(meter=meter(before, match=options.pop("match", lambda *_: True), **options), sink=Sink)


async def run_backlog(spec, url, messages):
    """The meter's batches, the values that it sent on, and the dead letters."""
    async with Guild.connect(spec, url) as client:
        for message in messages:
            await client.send("meter/m", Reading(value=message) if isinstance(message, int) else message)
        async with Guild.run(spec, url) as guild:
            await guild.wait_idle()
            return await batches(guild), await sunk(guild), await guild.dead_letters()


async def batches(guild):
    return (await guild.state("meter/m") or {"batches": []})["batches"]


async def sunk(guild):
    return [value for (value,) in (await guild.state("sink") or {"batches": []})["batches"]]


async def test_it_gets_up_to_so_many_in_order_and_other_messages_keep_their_place(url):
    found, sent, _ = await run_backlog(plain_meter(), url, [*range(6), Other(), 6])
    assert found == [[0, 1, 2, 3], [4, 5], [], [6]]
    assert sent == list(range(7))


async def test_it_never_waits_for_more_and_each_message_is_counted(url):
    async with Guild.run(plain_meter(), url) as guild:
        await guild.send("meter/m", Reading(value=1))
        assert await eventually(lambda: batches(guild)) == [[1]]
        await asyncio.gather(*(guild.send("meter/m", Reading(value=n)) for n in range(9)))
        await guild.wait_idle()
        assert (await admin_of(guild).status()).agents[0].outcomes == {"ok": 10}


async def test_match_picks_each_message(url):
    spec = plain_meter(match=lambda message, ctx: message.value != 2)
    assert (await run_backlog(spec, url, range(5)))[0] == [[0, 1], [], [3, 4]]


@pytest.mark.parametrize("bad", [{0}, {37}, {5, 6, 63}])
async def test_a_bad_message_is_found_and_fails_alone(url, bad):
    runs = []

    async def fail(values, ctx):
        runs.append(values)
        if bad & set(values):
            raise ValueError("bad")

    found, sent, letters = await run_backlog(plain_meter(fail, batch=64), url, range(64))
    good = [value for value in range(64) if value not in bad]
    assert [value for batch in found for value in batch] == sent == good
    assert {(letter.payload["value"], letter.attempts) for letter in letters} == {(each, 3) for each in bad}
    assert len(runs) <= 12 * len(bad) + 1


async def test_a_message_that_cannot_be_read_fails_alone(url):
    found, _, (letter,) = await run_backlog(plain_meter(), url, [0, 1, RawMessage("Reading", {}), 2, 3])
    assert (found, letter.reason) == ([[0, 1], [2, 3]], "invalid")


@pytest.mark.parametrize("victim", [0, 1, 2])
async def test_a_cancel_takes_out_one_message_and_spares_what_the_others_send(url, victim):
    started, go_on = asyncio.Event(), asyncio.Event()

    async def hold(values, ctx):
        started.set()
        await go_on.wait()

    spec = plain_meter(hold)
    async with Guild.connect(spec, url) as client:
        receipts = [await client.send("meter/m", Reading(value=value)) for value in range(3)]
        async with Guild.run(spec, url) as guild:
            await started.wait()
            await guild.cancel(receipts[victim].conversation_id)
            go_on.set()
            await guild.wait_idle()
            others = [value for value in range(3) if value != victim]
            assert (await batches(guild), await sunk(guild)) == ([others], others)


async def test_a_batch_never_mixes_users(url):
    class Front(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            for value in range(2):
                await ctx.send("meter/m", Reading(value=value))
            return "sent"

    users = []

    async def note(values, ctx):
        users.append((ctx.user_id, values))

    proxy = (UserProxyAgent, {"properties": {"default_target": "front"}})
    spec = spec_of(proxy=proxy, front=Front, meter=meter(note, match=lambda *_: True), sink=Sink)
    async with Guild.run(spec, url, agents=["proxy", "front"]) as front:
        for user in ("ann", "bob"):
            await front.user(user).ask("go")
        async with Guild.run(spec, url) as guild:
            await guild.wait_idle()
    assert users == [("ann", [0, 1]), ("bob", [0, 1])]


async def test_a_batch_handler_cannot_step(url):
    ran = []
    spec = plain_meter(lambda values, ctx: ctx.step("save", ran.append, values))
    found, sent, letters = await run_backlog(spec, url, range(2))
    assert (found, sent, ran) == ([], [], [])
    assert ["A batch is one commit" in letter.error for letter in letters] == [True, True]


def test_mistakes_in_its_definition_name_the_remedy():
    with pytest.raises(DefinitionError, match="Use it with @event"):
        rpc(batch=5)
    with pytest.raises(DefinitionError, match="from 1 up"):
        event(batch=0)

    class NoList(Agent):
        @event(batch=5)
        async def take(self, message: Reading, ctx: Context) -> None: ...

    class NoSize(Agent):
        @event
        async def take(self, message: list[Reading], ctx: Context) -> None: ...

    for cls, remedy in ((NoList, r"list\[YourMessage\]"), (NoSize, r"batch=500")):
        with pytest.raises(DefinitionError, match=remedy):
            blueprint_of(cls)


@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 2}, {"batch": 8}])
async def test_each_message_counts_once_towards_its_conversations_budget(url, options):
    class Source(Agent):
        @event
        async def go(self, message: Other, ctx: Context) -> None:
            for value in range(8):
                await ctx.send("meter/m", Reading(value=value))

    class Meter(Agent):
        state: Log

        @event(**options)
        async def take(self, readings: list[Reading], ctx: Context) -> None:
            if len(readings) > 2:
                raise ValueError("Its halves are tried.")
            self.state.batches += [[each.value] for each in readings]

    async with Guild.run(spec_of(settings={"message_budget": 8}, source=Source, meter=Meter), url) as guild:
        await guild.send("source", Other())
        await guild.wait_idle()
        assert (await batches(guild), await guild.dead_letters()) == ([[value] for value in range(8)], [])


async def test_what_a_batch_of_compensations_sends_is_still_part_of_an_undo(url):
    class Failing(Agent):
        @event(retries=0)
        async def go(self, message: Other, ctx: Context) -> None:
            for value in range(2):
                await ctx.compensate("meter/m", Reading(value=value))
            raise ValueError("It is undone.")

    seen = []

    async def note(values, ctx):
        seen.append((values, is_undoing({"conv": ctx.conversation_id})))

    spec = spec_of(failing=Failing, meter=meter(note, match=lambda *_: True), sink=Sink)
    async with Guild.run(spec, url) as guild:
        await guild.send("failing", Other())
        await guild.wait_idle()
    assert seen == [([1, 0], True)]

import asyncio

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    Context,
    Deferred,
    Guild,
    GuildError,
    InvalidValue,
    Protocol,
    Refused,
    RemoteError,
    event,
    rpc,
)
from tests.handling.puppets import MESSAGES, deal, pair
from tests.support.guilds import spec_of
from tests.support.processes import GuildProcess
from tests.support.waiting import eventually


class QuoteRequest(BaseModel):
    pass


class Quote(BaseModel):
    price: int


class NoStock(BaseModel):
    pass


class Gossip(BaseModel):
    pass


class Release(BaseModel):
    prices: list[int]


class Shop(BaseModel):
    seconds: float = 60
    quorum: int | None = None


class Result(BaseModel):
    replies: dict[str, int | None]
    errors: dict[str, str]
    missing: list[str]


class Results(BaseModel):
    results: list[Result] = []


class Asked(BaseModel):
    requests: list[Deferred] = []


quotes = Protocol("quotes", "1.0", {QuoteRequest: {Quote, NoStock}})


def bakery(answer):
    class Bakery(Agent):
        protocols = [quotes]

        @rpc
        async def quote(self, request: QuoteRequest, ctx: Context):
            if isinstance(answer, str):
                raise Refused(answer)
            return answer

    return Bakery


class Hesitant(Agent):
    """Answers only when it is released, and then once for each price."""

    protocols = [quotes]
    state: Asked

    @rpc
    async def quote(self, request: QuoteRequest, ctx: Context) -> None:
        self.state.requests.append(ctx.defer())

    @event
    async def release(self, order: Release, ctx: Context) -> None:
        for price in order.prices:
            await ctx.reply(self.state.requests[0], Quote(price=price))


async def shop_around(asker, order):
    found = await asker.gather(
        quotes, QuoteRequest(), expect=(Quote, NoStock), timeout=order.seconds, quorum=order.quorum
    )
    return Result(
        replies={agent.type: getattr(reply, "price", None) for agent, reply in found.replies.items()},
        errors={agent.type: type(error).__name__ for agent, error in found.errors.items()},
        missing=[agent.type for agent in found.missing],
    )


class Buyer(Agent):
    state: Results

    @rpc
    async def shop(self, order: Shop, ctx: Context) -> Result:
        self.state.results.append(await shop_around(ctx, order))
        return self.state.results[-1]


@pytest.fixture(params=["client", "handler"])
def shop(request):
    if request.param == "client":
        return lambda guild, **order: shop_around(guild, Shop(**order))
    return lambda guild, **order: guild.ask("buyer", Shop(**order), expect=Result, timeout=90)


async def until_asked(guild, agents):
    for agent in agents:
        await eventually(lambda agent=agent: guild.state(agent), 30)


async def test_it_returns_once_all_have_answered_or_failed(url, shop):
    bakeries = {"a": bakery(Quote(price=3)), "b": bakery(NoStock()), "c": bakery("closed today")}
    async with Guild.run(spec_of(buyer=Buyer, **bakeries), url) as guild:
        assert await shop(guild) == Result(replies={"a": 3, "b": None}, errors={"c": "Refused"}, missing=[])


async def test_at_the_deadline_it_says_who_stayed_silent(url, shop):
    async with Guild.run(spec_of(buyer=Buyer, a=Hesitant, b=Hesitant), url) as guild:
        assert await shop(guild, seconds=0.1) == Result(replies={}, errors={}, missing=["a", "b"])


async def test_errors_do_not_count_towards_the_quorum(url, shop):
    async with Guild.run(spec_of(buyer=Buyer, a=bakery("closed"), b=Hesitant, c=Hesitant), url) as guild:
        shopping = asyncio.ensure_future(shop(guild, quorum=1))
        await until_asked(guild, "bc")
        await guild.wait_idle()
        await guild.send("c", Release(prices=[7]))
        assert await shopping == Result(replies={"c": 7}, errors={"a": "Refused"}, missing=["b"])


async def test_five_answer_together_one_of_them_twice_and_a_sixth_too_late(url, shop):
    async with Guild.run(spec_of(buyer=Buyer, **dict.fromkeys("abcdef", Hesitant)), url) as guild:
        shopping = asyncio.ensure_future(shop(guild, quorum=5))
        await until_asked(guild, "abcdef")
        prices = {"a": [1, 99], "b": [2], "c": [3], "d": [4], "e": [5]}
        await asyncio.gather(*(guild.send(agent, Release(prices=each)) for agent, each in prices.items()))
        result = await shopping
        await guild.send("f", Release(prices=[6]))
        await guild.wait_idle()

        assert result == Result(replies={"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}, errors={}, missing=["f"])
        assert await guild.state("buyer") in (None, {"results": [result.model_dump()]})
        assert await guild.dead_letters() == []


async def test_in_a_handler_it_survives_a_crash(redis_url, tmp_path):
    spec = spec_of(buyer=Buyer, a=Hesitant, b=Hesitant, settings={"lease": 1})
    (file := tmp_path / "buyer.json").write_text(spec.model_dump_json())
    async with Guild.run(spec, redis_url, agents=["a", "b"]) as guild:
        with GuildProcess.worker(file, "--agent", "buyer", url=redis_url, ready=False) as worker:
            await worker.ready()
            shopping = asyncio.ensure_future(guild.ask("buyer", Shop(), expect=Result, timeout=90))
            await until_asked(guild, "ab")
            await guild.send("a", Release(prices=[1]))
            await guild.wait_idle()
            worker.kill()
        await guild.send("b", Release(prices=[2]))
        await guild.register("newcomer", Hesitant)
        async with Guild.run(spec, redis_url, agents=["buyer"]):
            assert await shopping == Result(replies={"a": 1, "b": 2}, errors={}, missing=[])
        assert [len((await guild.state(agent))["requests"]) for agent in "ab"] == [1, 1]
        assert await guild.state("newcomer") is None


async def test_it_takes_a_list_of_instances_or_a_digest(url):
    async with Guild.run(spec_of(a=bakery(Quote(price=3))), url) as guild:
        listed = await guild.gather(["a/x", AgentId("a", "y"), "a/x"], QuoteRequest())
        assert listed.replies == {AgentId("a", "x"): {"price": 3}, AgentId("a", "y"): {"price": 3}}
        assert list((await guild.gather(quotes.digest, QuoteRequest())).replies) == [AgentId("a")]
        with pytest.raises(InvalidValue, match="quorum="):
            await guild.gather(quotes, QuoteRequest(), quorum=0)


async def test_an_answer_outside_the_protocol_is_the_responders_error_and_is_not_delivered(url):
    async with Guild.run(spec_of(a=bakery(Gossip())), url) as guild:
        with pytest.raises(RemoteError, match="with Gossip, but its protocol allows only NoStock, Quote"):
            await guild.ask("a", QuoteRequest())


async def test_a_deferred_answer_outside_the_protocol_is_not_delivered_either(url):
    class Chatty(Hesitant):
        @event(retries=0)
        async def release(self, order: Release, ctx: Context) -> None:
            await ctx.reply(self.state.requests[0], Quote(price=1) if order.prices else Gossip())

    async with Guild.run(spec_of(a=Chatty), url) as guild:
        asking = asyncio.ensure_future(guild.ask("a", QuoteRequest()))
        await until_asked(guild, "a")
        await guild.send("a", Release(prices=[]))
        await guild.send("a", Release(prices=[1]))
        assert await asking == {"price": 1}
        assert ["ProtocolError" in letter.error for letter in await guild.dead_letters()] == [True]


async def test_broadcasting_a_request_is_not_a_silent_way_to_make_dead_letters(url):
    async with Guild.run(spec_of(a=bakery(NoStock())), url) as guild:
        receipt = await guild.broadcast(quotes, QuoteRequest())
        await guild.wait_idle()
        assert receipt.recipients == (AgentId("a"),)
        assert await guild.dead_letters() == []


async def test_a_dialogue_cannot_be_gathered(url):
    async with Guild.run(pair(), url) as guild:
        with pytest.raises(GuildError, match="start_dialogues"):
            await guild.gather(deal, MESSAGES["open"]())

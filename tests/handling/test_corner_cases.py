"""Rare meetings of features that are each tested elsewhere."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    Context,
    Deferred,
    Guild,
    InvalidMessage,
    InvalidValue,
    Route,
    Superseded,
    UserChatResponse,
    UserProxyAgent,
    event,
    rpc,
)
from guild.core.codec import codec_for
from guild.journal.journal import Journal
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Go(BaseModel):
    number: int = 0


class Stop(BaseModel):
    pass


class Start(BaseModel):
    pass


class Count(BaseModel):
    total: int = 0


class Pending(BaseModel):
    requests: list[Deferred] = []


class Desk(Agent):
    scope = "shared"
    state: Pending

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str | Deferred:
        if message.text == "later":
            self.state.requests.append(deferred := ctx.defer())
            return deferred
        await self.release(Go(), ctx)
        return "for bob"

    @event
    async def release(self, message: Go, ctx: Context) -> None:
        await ctx.reply(self.state.requests.pop(), "for alice")


def desk_spec():
    return spec_of(desk=Desk, proxy=(UserProxyAgent, {"properties": {"default_target": "desk"}}))


async def test_a_deferred_answer_is_shown_to_its_asker_whoever_prompts_it(redis_url):
    async with Guild.run(desk_spec(), redis_url) as guild:
        await guild.user("alice").send("later")
        await guild.wait_idle(timeout=10)
        await guild.user("bob").send("now")
        await guild.wait_idle(timeout=10)
        for user in ("bob", "alice"):
            await guild.user(user).send("later")  # Marks the end of the events.
            shown = []
            async with asyncio.timeout(10):
                async for each in guild.user(user).events("0"):
                    if each.kind == "response":
                        shown.append(each.message.text)
                    elif each.kind == "message" and shown:
                        break
            assert shown == [f"for {user}"]


async def test_a_deferred_answer_from_a_conversation_without_a_user_ends_the_turn(redis_url):
    async with Guild.run(desk_spec(), redis_url) as guild:
        alice = guild.user("alice")
        await alice.send("later")
        await guild.wait_idle(timeout=10)
        await guild.send("desk", Go())
        await guild.wait_idle(timeout=10)
        assert await alice.turns() == []
        assert [entry.text for entry in await alice.history()] == ["later", "for alice"]


class Job(BaseModel):
    name: str = ""
    status: Literal["new", "done"] = "new"
    numbers: list[int] = []


@pytest.mark.parametrize(("field", "value"), [("name", None), ("status", "dome"), ("numbers", [None])])
def test_a_value_that_could_not_be_read_back_is_not_written(field, value):
    job = Job()
    setattr(job, field, value)
    with pytest.raises(InvalidMessage):
        codec_for(Job).dump(job, 64)


async def test_a_superseded_handler_whose_step_hangs_still_times_out(redis_url):
    started = asyncio.Event()

    async def hang():
        started.set()
        await asyncio.Event().wait()

    class Search(Agent):
        @rpc(busy="supersede", timeout=1)
        async def search(self, message: Go, ctx: Context) -> int:
            if message.number == 1:
                await ctx.step("hang", hang)
            return message.number

    async with Guild.run(spec_of(search=Search, settings={"grace": 0.1}), redis_url) as guild:
        first = asyncio.ensure_future(guild.ask("search", Go(number=1), timeout=5))
        await started.wait()
        second, lost = await asyncio.gather(
            guild.ask("search", Go(number=2), timeout=5), first, return_exceptions=True
        )
        assert second == 2
        assert isinstance(lost, Superseded)


async def test_a_replayed_wait_that_had_lost_its_race_takes_no_message(redis_url):
    class Order(Agent):
        state: Count

        @event
        async def start(self, message: Start, ctx: Context) -> None:
            waits = [asyncio.ensure_future(ctx.wait_for(cls)) for cls in (Stop, Go)]
            _, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for loser in losers:
                loser.cancel()
            await ctx.flush()
            if ctx.attempt == 1:
                won.set()
                await stop_sent.wait()
                raise ConnectionError

        @event
        async def stop(self, message: Stop, ctx: Context) -> None:
            self.state.total += 1

    won, stop_sent = asyncio.Event(), asyncio.Event()
    async with Guild.run(spec_of(order=Order, settings={"retry_delay": 0.3}), redis_url) as guild:
        await guild.send("order", Start())
        await guild.send("order", Go())
        await won.wait()
        await guild.send("order", Stop())
        stop_sent.set()
        await guild.wait_idle(timeout=10)
        assert await guild.state("order") == {"total": 1}


async def test_a_turn_for_a_topic_survives_the_timeout_of_the_turn_before_it(redis_url):
    heard = []

    class Silent(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            await ctx.sleep(3600)
            return ""

    class Notes(Agent):
        @event
        async def note(self, message: ChatRequest, ctx: Context) -> None:
            heard.append(ctx.conversation_id)

    spec = spec_of(
        silent=Silent,
        notes=(Notes, {"topics": ["notes"]}),
        proxy=(UserProxyAgent, {"properties": {"default_target": "silent", "turn_timeout": 0.5}}),
        routes=[Route(when='text = "note"', topic="notes")],
    )
    async with Guild.run(spec, redis_url) as guild:
        alice = guild.user("alice")
        await alice.send("hello")
        receipt = await alice.send("note")
        async with asyncio.timeout(10):
            await anext(
                each
                async for each in alice.events("0")
                if each.ends_turn and each.conversation_id == receipt.conversation_id
            )
        await guild.wait_idle(timeout=10)
        assert heard == [receipt.conversation_id]


async def test_a_cancel_while_the_journal_loads_still_withdraws_its_question(redis_url, monkeypatch):
    class Asker(Agent):
        @event
        async def start(self, message: Start, ctx: Context) -> None:
            await ctx.ask_user("Well?", user_id="alice")

    loading, load = asyncio.Event(), Journal.load

    async def slow_the_first_time(journal):
        if not loading.is_set():
            journal.loading = True
            loading.set()
            await asyncio.Event().wait()
        await load(journal)

    spec = spec_of(asker=Asker, proxy=UserProxyAgent)
    async with Guild.run(spec, redis_url) as guild:
        receipt = await guild.send("asker", Start())
        await guild.wait_idle(timeout=10)
    monkeypatch.setattr(Journal, "load", slow_the_first_time)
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
        async def count(self, message: Go, ctx: Context) -> None:
            self.state.total += 1

    class Front(Agent):
        @event
        async def start(self, message: Start, ctx: Context) -> None:
            conversation = await ctx.send("counter", Stop(), detach=True)
            await ctx.send("counter", Go())
            with redis_server.client() as client:  # A cancel whose signal is still on its way.
                client.zadd(ctx._run.tenure.keys.cancelled, {conversation: 10**14})

    async with Guild.run(spec_of(counter=Counter, front=Front), redis_url) as guild:
        await guild.send("front", Start())
        await guild.wait_idle(timeout=10)
        assert await guild.state("counter") == {"total": 1}


async def test_a_retry_does_not_take_back_the_state_that_went_with_a_send(redis_url):
    def ship():
        raise ConnectionError

    class Shop(Agent):
        state: Count

        @event
        async def start(self, message: Start, ctx: Context) -> None:
            try:
                await ctx.step("ship", ship)
            except ConnectionError:
                self.state.total -= 1
                await ctx.send("customer", Go())
                await ctx.flush()
                raise

    class Customer(Agent):
        state: Count

        @event
        async def refund(self, message: Go, ctx: Context) -> None:
            self.state.total += 1

    async with Guild.run(spec_of(shop=Shop, customer=Customer), redis_url) as guild:
        await guild.send("shop", Start())
        await guild.wait_idle(timeout=10)
        assert await guild.state("customer") == {"total": 1}
        assert await guild.state("shop") == {"total": -1}


async def test_ending_a_turn_that_names_no_conversation_is_refused(url):
    class Screen(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            with pytest.raises(InvalidValue, match="names no conversation"):
                await ctx.show(
                    UserChatResponse(content="a"), ends=Deferred(message_id="a", conversation_id=None)
                )
            return "refused"

    spec = spec_of(screen=Screen, proxy=(UserProxyAgent, {"properties": {"default_target": "screen"}}))
    async with Guild.run(spec, url) as guild:
        assert (await guild.user("alice").ask("hello")).text == "refused"

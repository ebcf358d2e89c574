"""Messages for an instance that waits: queries, early signals, and requests that time out behind it."""

import asyncio
from typing import Any

import pytest

from guild import (
    Agent,
    AskTimeout,
    Context,
    DefinitionError,
    Guild,
    RemoteError,
    UserProxyAgent,
    event,
    query,
    rpc,
)
from guild.core.blueprint import blueprint_of
from guild.testing import GuildUnderTest
from tests.support.guilds import spec_of
from tests.support.scripted import Count, Go, Note, Notes, Resume, leftovers, notes, outcome_of
from tests.support.waiting import eventually


class Order(Agent):
    state: Notes
    signals = (Note, Resume)
    runs = 0
    hold = None

    @event
    async def place(self, message: Go, ctx: Context) -> None:
        Order.runs += 1
        self.state.texts.append("placed")
        if message.text == "hold":
            await ctx.flush()
            self.state.texts.append("not committed")
            await Order.hold.wait()
        elif message.text == "ask":
            self.state.texts += (await ctx.ask(self.id, Notes(), expect=Notes)).texts
        else:
            for _ in range(int(message.text or 1)):
                taken = await ctx.wait_for((Note, Resume), timeout=3600)
                self.state.texts.append(getattr(taken, "text", "resumed"))

    @query
    async def status(self, message: Notes, ctx: Context) -> Notes:
        match message.texts:
            case ["change"]:
                self.state.texts.clear()
            case ["send"]:
                await ctx.send(self.id, Go())
            case ["wait"]:
                await ctx.sleep(1)
        return self.state

    @rpc
    async def count(self, message: Count, ctx: Context) -> None:
        if message.total:
            await ctx.ask("order/1", Count(), timeout=0.2)


async def status(guild, key="1"):
    return (await guild.ask(f"order/{key}", Notes(), expect=Notes)).texts


@pytest.mark.parametrize("loaded", [0, 10])
async def test_a_query_is_answered_while_the_instance_waits_and_does_not_wake_it(url, loaded):
    async with Guild.run(spec_of(order=Order, settings={"max_loaded_waiting": loaded}), url) as guild:
        await guild.send("order/1", Go())
        await guild.wait_idle()
        runs = Order.runs
        assert await asyncio.gather(*(status(guild) for _ in range(300))) == [["placed"]] * 300
        assert (await status(guild, "new"), await guild.state("order/new")) == ([], None)
        assert Order.runs == runs
        await guild.send("order/1", Resume())
        await guild.wait_idle()
        assert await status(guild) == ["placed", "resumed"]


async def test_a_query_sees_only_what_a_running_handler_has_committed(url):
    Order.hold = asyncio.Event()
    async with Guild.run(spec_of(order=Order), url) as guild:
        await guild.send("order/1", Go(text="hold"))
        await eventually(lambda: notes(guild, "order/1"))
        assert await status(guild) == ["placed"]
        Order.hold.set()


async def test_a_handler_may_query_its_own_instance():
    async with GuildUnderTest(spec_of(order=Order), replay=True) as guild:
        await guild.send("order/1", Go(text="ask"))
        await guild.wait_idle()
        assert await status(guild) == ["placed", "placed"]


async def test_a_query_leaves_a_registered_instance_alone(url):
    async with Guild.run(spec_of(), url) as guild:
        await guild.register_instance("order/1", order := Order())
        await guild.send("order/1", Go())
        await guild.wait_idle()
        state = order.state
        assert await status(guild) == ["placed"]
        assert order.state is state


async def test_a_query_does_not_load_a_state_into_what_a_registered_instance_holds(url):
    started, may_end = asyncio.Event(), asyncio.Event()

    class Log(Agent):
        def __init__(self):
            self.lines = []

        async def save_state(self):
            return {"lines": self.lines}

        async def load_state(self, state):
            self.lines[:] = state["lines"]

        @event
        async def write(self, message: Note, ctx: Context) -> None:
            self.lines.append(message.text)
            started.set()
            await may_end.wait()

        @query
        async def count(self, message: Count, ctx: Context) -> int:
            return len(self.lines)

    async with Guild.run(spec_of(), url) as guild:
        await guild.register_instance("log/1", Log())
        await guild.send("log/1", Note(text="kept"))
        await started.wait()
        outcome = await outcome_of(guild.ask("log/1", Count()))
        may_end.set()
        await guild.wait_idle()
        assert await guild.state("log/1") == {"lines": ["kept"]}
        assert "Register its class" in str(outcome)


@pytest.mark.parametrize("act", ["change", "send", "wait"])
async def test_a_query_that_acts_fails_and_changes_nothing(url, act):
    async with Guild.run(spec_of(order=Order), url) as guild:
        await guild.send("order/1", Go())
        await guild.wait_idle()
        with pytest.raises(RemoteError, match=r"A @query only reads.*Make it an @rpc"):
            await guild.ask("order/1", Notes(texts=[act]))
        assert await status(guild) == ["placed"]


def test_a_type_is_either_a_query_or_a_request():
    class Both(Order):
        @rpc
        async def also(self, message: Notes, ctx: Context) -> None: ...

    with pytest.raises(DefinitionError, match="answers what a @query answers too"):
        blueprint_of(Both)


async def test_a_handler_for_any_type_does_not_take_a_query(url):
    """It would run beside the instance's own handler, and its change to the state would be dropped."""

    class Counter(Agent):
        state: Count

        @rpc
        async def anything(self, message: Any, ctx: Context) -> None:
            self.state.total += 1

        @query
        async def read(self, message: Count, ctx: Context) -> Count:
            return self.state

    async with Guild.run(spec_of(counter=Counter), url) as guild:
        await guild.ask("counter", Go())
        assert await guild.ask("counter", Count(), expect=Count) == Count(total=1)


async def test_a_timeout_does_not_say_whom_an_earlier_message_is_about(url):
    class Refunds(Agent):
        @event
        async def refund(self, message: Go, ctx: Context) -> None:
            await asyncio.gather(ctx.ask_user("Sure?", user_id="bob"), ctx.ask("refunds/bob", Count()))

        @rpc
        async def count(self, message: Count, ctx: Context) -> None:
            await ctx.sleep("1h")

    async with Guild.run(spec_of(refunds=Refunds, proxy=UserProxyAgent), url) as guild:
        await guild.send("refunds", Go())
        await guild.wait_idle()
        with pytest.raises(
            AskTimeout, match=r"waiting in ask_user, ask\(Count to refunds\) for an"
        ) as raised:
            await guild.ask("refunds", Count(), timeout=0.1)
        assert "bob" not in str(raised.value)


async def test_a_timeout_says_what_the_instance_waits_for(url):
    why = r"order/1 is waiting in wait_for\(Note\|Resume\) for an earlier Go"
    async with Guild.run(spec_of(order=Order), url) as guild:
        await guild.send("order/1", Go())
        await guild.wait_idle()
        with pytest.raises(AskTimeout, match=why):
            await guild.ask("order/1", Count(), timeout=0.1)
        with pytest.raises((AskTimeout, RemoteError), match=why):
            await guild.ask("order/2", Count(total=1))


async def test_signals_that_come_early_are_kept_in_order_across_a_restart(redis_url, redis_server):
    spec = spec_of(order=Order, settings={"max_loaded_waiting": 0})
    async with Guild.run(spec, redis_url) as guild:
        for message in (Note(text="first"), Resume(), Note(text="third")):
            await guild.send("order/1", message)
        await guild.wait_idle()
    async with Guild.run(spec, redis_url) as guild:
        for message in (Go(text="4"), Note(text="late")):
            await guild.send("order/1", message)
            await guild.wait_idle()
        assert await status(guild) == ["placed", "first", "resumed", "third", "late"]
        assert await guild.dead_letters() == []
    assert not leftovers(redis_url)
    assert not redis_server.call("KEYS", "*:early:*") + redis_server.call("KEYS", "*:waiting-at")


async def test_signals_are_bounded_and_go_with_their_instance(redis_url, redis_server):
    async with Guild.run(spec_of(order=Order, settings={"max_signals": 2}), redis_url) as guild:
        for text in "abc":
            await guild.send("order/1", Note(text=text))
        (letter,) = await eventually(guild.dead_letters)
        assert (letter.payload, "max_signals" in letter.error) == ({"text": "c"}, True)
        await guild.delete("order/1")
    assert not redis_server.call("KEYS", "*:early:*")


async def test_the_directory_lists_signals_as_handled(url):
    async with Guild.run(spec_of(order=Order), url) as guild:
        assert {"Note", "Resume"} < {handler.type for handler in (await guild.directory())["order"].handlers}

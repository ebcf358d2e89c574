"""Listing, correcting and removing instances."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    AskTimeout,
    BlockingGuild,
    Context,
    Guild,
    RawMessage,
    Refused,
    UserProxyAgent,
    rpc,
)
from guild.testing import GuildUnderTest
from tests.support.guilds import spec_of
from tests.support.processes import run_guild


class Tally(BaseModel):
    count: int = 0


class Add(BaseModel):
    sleep: str | None = None
    then: str = ""


class Order(Agent):
    state: Tally

    @rpc
    async def add(self, message: Add, ctx: Context) -> int:
        self.state.count += 1
        if message.sleep:
            await ctx.sleep(message.sleep)
        if "delete" in message.then:
            ctx.delete_self()
        if "refuse" in message.then:
            raise Refused("no")
        if "stall" in message.then:
            await self.gate.wait()
        return self.state.count


class Custom(Order):
    async def save_state(self):
        return {"n": self.state.count}

    async def load_state(self, state):
        self.state = Tally(count=state["n"])


class Renamed(Order):
    class State(BaseModel):
        count: list[int] = []

    state: State


def shop(cls=Order, **fields):
    return spec_of(order=(cls, fields))


async def listed(guild, **options):
    return sorted([each.key async for each in guild.instances("order", **options)])


async def test_listing_pages_through_the_agents_own_keys(url):
    keys = sorted([f"n{number}" for number in range(700)] + ["a*", "ab", "é/1"])
    async with Guild.run(shop(partitions=2), url) as guild:
        await asyncio.gather(*(guild.ask(AgentId("order", key), Add()) for key in keys))
        assert await listed(guild) == keys
        assert await listed(guild, prefix="a*") == ["a*"]
        assert await listed(guild, prefix="é") == ["é/1"]


@pytest.mark.parametrize(("cls", "state"), [(Order, Tally(count=7)), (Custom, {"n": 7})])
async def test_no_cache_undoes_a_change(url, cls, state):
    async with Guild.run(shop(cls), url) as guild:
        await guild.ask("order/1", Add())
        for key in ("order/1", "order/new"):
            await guild.set_state(key, state)
            assert await guild.ask(key, Add()) == 8
        await guild.delete("order/1")
        assert await listed(guild) == ["new"]
        assert await guild.ask("order/1", Add()) == 1


@pytest.mark.parametrize(
    ("cls", "state", "why"),
    [(Order, {"count": "x"}, "count"), (Order, {"cuont": 5}, "Did you mean 'count'"), (Custom, {}, "'n'")],
)
async def test_a_state_that_does_not_fit_changes_nothing(cls, state, why):
    async with GuildUnderTest(shop(cls)) as guild:
        await guild.ask("order/1", Add())
        for key in ("order/1", "order/new"):
            with pytest.raises(Refused, match=why):
                await guild.set_state(key, state)
        assert await listed(guild) == ["1"]
        assert await guild.ask("order/1", Add()) == 2


async def test_a_state_that_no_longer_loads_can_be_replaced(redis_url):
    async with Guild.run(shop(), redis_url) as guild:
        await guild.ask("order/1", Add())
    async with Guild.run(shop(Renamed), redis_url) as guild:
        await guild.set_state("order/1", {"count": [1]})
        assert await guild.state("order/1", expect=Renamed.State) == Renamed.State(count=[1])


async def test_a_change_that_timed_out_never_happens(redis_url):
    async with Guild.connect(shop(), redis_url) as guild:
        with pytest.raises(AskTimeout, match="No worker hosts order"):
            await guild.set_state("order/1", {"count": 7}, timeout="10ms")
    async with Guild.run(shop(), redis_url) as guild:
        assert await guild.ask("order/1", Add()) == 1


async def test_a_change_waits_behind_a_waiting_handler():
    async with GuildUnderTest(shop()) as guild:
        waiting = guild.ask_stream("order/1", Add(sleep="1s"))
        with pytest.raises(AskTimeout, match="earlier message"):
            await guild.delete("order/1", timeout="10ms")
        await guild.set_state("order/1", {"count": 7})
        assert await waiting.result() == 1
        assert await guild.state("order/1") == {"count": 7}


async def test_delete_self_goes_with_the_commit():
    async with GuildUnderTest(shop(), replay=True) as guild:
        await guild.ask("order/1", Add())
        with pytest.raises(Refused):
            await guild.ask("order/1", Add(then="delete refuse"))
        asked = [guild.ask("order/1", Add(then=then)) for then in ("", "delete", "", "delete")]
        assert await asyncio.gather(*asked) == [2, 3, 1, 2]
        assert await guild.state("order/1") is None


@pytest.mark.one_shard
async def test_a_delete_self_that_a_cancel_overtakes_is_taken_back(redis_url, redis_server, monkeypatch):
    reached, seen = asyncio.Event(), asyncio.Event()

    class Gate:
        async def wait(self):
            reached.set()
            await seen.wait()

    monkeypatch.setattr(Order, "gate", Gate(), raising=False)
    async with Guild.run(shop(), redis_url) as guild:
        await guild.ask("order/1", Add())
        stalled = asyncio.create_task(guild.ask("order/1", Add(then="delete stall")))
        await reached.wait()
        [instance] = guild._worker.tenures[0].agents["order"].scheduler.working
        with redis_server.client() as client:  # With no signal, the worker learns of it from its commit.
            client.zadd("guild:{test}:cancelled", {instance.run.head["conv"]: 1e14})
        seen.set()
        await asyncio.gather(stalled, return_exceptions=True)
        assert await guild.ask("order/1", Add()) == 2


async def test_state_ttl_counts_from_the_last_message(url):
    async with GuildUnderTest(shop(state_ttl="10d"), url=url, replay=True) as guild:
        for key in ("idle", "used"):
            await guild.ask(f"order/{key}", Add())
        await guild.ask("order/waits", Add())
        waiting = guild.ask_stream("order/waits", Add(sleep="15d"))
        await guild.advance("9d")
        await guild.ask("order/used", Add())
        for days, left in [(2, ["used", "waits"]), (7, ["used", "waits"]), (6, ["waits"]), (2, [])]:
            await guild.advance(f"{days}d")
            assert await listed(guild) == left
        assert await waiting.result() == 2
        assert await guild.sent(RawMessage) == []
        assert await guild.ask("order/idle", Add()) == 1


async def skip(guild, days):
    await guild._connection.write_everywhere(lambda batch: batch.advance_clock(days * 86_400_000))
    await guild.wait_idle()


@pytest.mark.parametrize(("later", "kept"), [("1d", False), ("5d", True), (None, True)])
async def test_state_ttl_follows_the_present_file(redis_url, later, kept):
    async with Guild.run(shop(state_ttl="1d"), redis_url) as guild:
        await guild.ask("order/1", Add())
    async with Guild.run(shop(state_ttl=later), redis_url) as guild:
        await skip(guild, 2)
        assert bool(await listed(guild)) is kept
        await skip(guild, 5)
        assert bool(await listed(guild)) is (later is None)


async def test_state_ttl_spares_what_a_worker_without_it_has_changed(redis_url):
    for ttl in ("1d", None):
        async with Guild.run(shop(state_ttl=ttl), redis_url) as guild:
            await guild.ask("order/1", Add())
    async with Guild.run(shop(state_ttl="1d"), redis_url) as guild:
        await skip(guild, 1)
        assert await listed(guild) == ["1"]


@pytest.mark.one_shard
async def test_a_forgotten_user_leaves_no_timer(redis_url, redis_server):
    spec = spec_of(order=(Order, {"state_ttl": "1d", "scope": "user"}), proxy=UserProxyAgent)
    async with Guild.run(spec, redis_url) as guild:
        await guild.ask("order/alice", Add())
        with redis_server.client() as client:
            assert client.hlen("guild:{test}:timer-data") == 1
            await guild.user("alice").forget()
            assert client.hlen("guild:{test}:timer-data") == 0


async def test_the_blocking_client_and_the_command_line(redis_url):
    def cli(command, *arguments):
        return run_guild(command, "test", *arguments, url=redis_url)

    def operate():
        with BlockingGuild.connect("test", redis_url) as guild:
            guild.set_state("order/1", Tally(count=1))
            assert json.loads(cli("state", "order/2", "--set", '{"count": 2}').stdout) == {"count": 2}
            assert guild.state("order/2", expect=Tally) == Tally(count=2)
            assert cli("instances", "order", "--prefix", "2").stdout == "order/2\n"
            assert cli("state", "order/2", "--delete").stdout == "order/2 has no stored state.\n"
            assert list(guild.instances("order")) == [AgentId("order", "1")]

    async with Guild.run(shop(), redis_url):
        await asyncio.to_thread(operate)

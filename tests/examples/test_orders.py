"""The order example, from its real file, under the virtual clock and the replay check."""

import asyncio
from importlib import import_module

import pytest

from guild import AskTimeout, GuildBuilder, StepTimeout
from tests.support.processes import ROOT
from tests.support.waiting import eventually

UNDONE = ["placed", "reserved", "charged", "refunded", "released"]
SHIPPED = ["placed", "reserved", "charged", "settled", "shipped"]


class Services:
    """The bank and the warehouse. `trouble` has, for a call's name, what its next calls raise or wait for."""

    def __init__(self):
        self.calls, self.trouble = [], {}

    def __getattr__(self, name):
        if name not in ("reserve", "charge", "ship", "release", "refund", "recall"):
            raise AttributeError(name)

        async def call(key, order, *details):
            self.calls.append((name, key))
            if trouble := self.trouble.get(name):
                if isinstance(next_one := trouble.pop(0), Exception):
                    raise next_one
                await next_one.wait()
            return f"ch_{order}"

        return call

    def keys(self, name):
        return [key for called, key in self.calls if called == name]


@pytest.fixture
def orders():
    GuildBuilder.from_file(ROOT / "config/orders.yaml").build_spec()
    return import_module("orders")


@pytest.fixture
def services():
    return Services()


@pytest.fixture
def open_shop(run_guild, services):
    resources = {"bank": services, "warehouse": services}
    return lambda **options: run_guild("config/orders.yaml", resources=resources, replay=True, **options)


@pytest.fixture
def place(orders):
    return lambda guild, number=1: guild.send(f"order/{number}", orders.Place(item="lamp", cents=2500))


@pytest.fixture
def history(orders):
    async def history(guild, number=1):
        await guild.wait_idle()
        return (await guild.ask(f"order/{number}", orders.Status())).history

    return history


async def test_an_order_is_shipped_counted_reported_and_at_last_removed(
    open_shop, orders, place, history, url
):
    async with open_shop(url=url) as guild:
        await place(guild)
        assert await history(guild) == SHIPPED[:3]
        await guild.send("order/1", orders.Settled(charge="ch_1"))
        assert await history(guild) == SHIPPED
        assert await guild.ask("sales", orders.Sold(item="lamp")) == 1

        await guild.advance("7d")
        reports = await guild.sent(orders.Takings, to="takings")
        assert [report.cents for report in reports] == [2500, 0, 0, 0, 0]
        await guild.advance("84d")
        assert [each async for each in guild.instances("order")] == []


async def test_an_answer_that_comes_first_is_kept_and_another_charges_is_not_taken(
    open_shop, orders, place, history
):
    async with open_shop() as guild:
        await guild.send("order/1", orders.Declined(charge="ch_other"))
        await guild.send("order/1", orders.Settled(charge="ch_1"))
        await guild.wait_idle()
        await place(guild)
        assert await history(guild) == SHIPPED


async def test_a_flaky_bank_is_called_again_with_the_same_key(open_shop, services, place, history):
    services.trouble["charge"] = [ConnectionError()] * 3
    async with open_shop() as guild:
        await place(guild)
        await guild.advance("7s")
        assert await history(guild) == SHIPPED[:3]
    assert services.keys("charge") == services.keys("charge")[:1] * 4


async def test_a_declined_order_is_undone_and_can_be_tried_again(open_shop, orders, services, place, history):
    async with open_shop() as guild:
        await place(guild)
        await guild.send("order/1", orders.Declined(charge="ch_1"))
        assert await history(guild) == UNDONE
        assert services.keys("refund") == services.keys("charge")

        [letter] = await guild.dead_letters()
        await guild.retry_dead(letter.id)
        await guild.send("order/1", orders.Settled(charge="ch_1"))
        assert await history(guild) == UNDONE + SHIPPED
    assert len(set(services.keys("charge"))) == 2


async def test_an_order_is_undone_after_three_silent_days_although_the_bank_is_then_down(
    open_shop, services, place, history
):
    services.trouble["refund"] = [ConnectionError()] * 15
    async with open_shop(may_raise=AskTimeout) as guild:
        await place(guild)
        await guild.advance("71h")
        assert services.keys("refund") == []
        await guild.advance("6h")
        assert await history(guild) == UNDONE


async def test_a_charge_that_never_answers_is_refunded(open_shop, services, place, history):
    services.trouble["charge"] = [asyncio.Event()] * 8
    async with open_shop(may_raise=StepTimeout, properties={"order": {"call_timeout": "10ms"}}) as guild:
        await place(guild)
        await guild.advance("5m")
        assert await history(guild) == ["placed", "reserved", "refunded", "released"]
    assert services.keys("charge") == services.keys("refund") * 8


async def test_a_cancel_during_the_shipping_undoes_that_too(open_shop, orders, services, place, history):
    services.trouble["ship"] = [loaded := asyncio.Event()]
    async with open_shop() as guild:
        receipt = await place(guild)
        await guild.send("order/1", orders.Settled(charge="ch_1"))
        await eventually(lambda: services.keys("ship"))
        await guild.cancel(receipt.conversation_id)
        loaded.set()
        assert await history(guild) == [*SHIPPED[:4], "recalled", "refunded", "released"]
        assert await guild.sent(orders.Shipped) == []


async def test_an_order_is_not_placed_twice(open_shop, orders, services, place, history):
    async with open_shop() as guild:
        await place(guild)
        await place(guild)
        await guild.send("order/1", orders.Settled(charge="ch_1"))
        [letter] = await guild.dead_letters()
        assert "placed before" in letter.error
        assert await history(guild) == SHIPPED


async def test_the_bank_gets_fifty_calls_a_minute(open_shop, services, place):
    async with open_shop() as guild:
        for number in range(53):
            await place(guild, number)
        await guild.wait_idle()
        assert len(services.keys("charge")) == 50
        await guild.advance("61s")
        assert len(services.keys("charge")) == 53

"""Paging through waiting handlers and instances, and reading their journals and state."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import Agent, Context, Guild, NotFound, Retry, StateMap, event
from guild.admin import journals
from guild.api.operations import admin_of
from guild.cli.reports.status import status_report
from guild.cli.reports.traffic import trace_report
from tests.admin.shop import Approval, Mail, Note, Order
from tests.support.guilds import spec_of


class Progress(BaseModel):
    stage: str = ""


def reserve() -> str:
    return "é" * 5000


def charge() -> None:
    raise ConnectionError("the bank is down")


class Buyer(Agent):
    state: Progress
    lines: StateMap[str, int]

    @event
    async def buy(self, message: Order, ctx: Context) -> None:
        self.state.stage = "begun"
        await self.lines.set("tea", 2)
        await ctx.compensate("mail/release", Note())
        await ctx.step("reserve", reserve)
        await ctx.compensate("mail/refund", Note())
        await ctx.step("charge", charge, retry=Retry(attempts=2, delay="1h"))


class Idler(Agent):
    state: Progress

    @event
    async def idle(self, message: Note, ctx: Context) -> None:
        self.state.stage = "idle"
        await ctx.wait_for(Approval, timeout=3600)


@pytest.fixture
async def guild(redis_url):
    async with Guild.run(spec_of(buyer=Buyer, idler=Idler, mail=Mail), redis_url) as running:
        yield running


async def everything(read, *args, **options):
    page = await read(*args, **options)
    items = list(page.items)
    while page.next:
        page = await read(*args, cursor=page.next, **options)
        items += page.items
    return items


async def test_a_journal_shows_results_errors_and_what_is_open(guild, monkeypatch):
    monkeypatch.setattr(journals, "_PAGE_SLOTS", 2)
    admin, receipt = admin_of(guild), await guild.send("buyer/7", Order(id="7"))
    await guild.wait_idle()
    instance = await admin.instance("buyer/7")
    assert (instance.state, instance.maps) == ({"stage": "begun"}, {"lines": 1})

    calls = await everything(admin.journal, instance.waiting.journal_id)
    assert [(call.kind, call.target, call.state) for call in calls] == [
        ("compensate", "Note to mail/release", "ok"),
        ("step", "reserve", "ok"),
        ("compensate", "Note to mail/refund", "ok"),
        ("step", "charge", "failed"),
        ("retry", "charge, attempt 2", "open"),
    ]
    assert (calls[1].result, calls[3].result) == (f'"{"é" * 999}…', "ConnectionError: the bank is down")
    assert calls[4].until > calls[3].ended_at

    await guild.cancel(receipt.conversation_id)
    await guild.wait_idle()
    with pytest.raises(NotFound, match="may have ended"):
        await admin.journal(instance.waiting.journal_id)


async def test_status_and_trace_list_pending_compensations_in_the_order_of_sending(guild, printed):
    admin, receipt = admin_of(guild), await guild.send("buyer/7", Order(id="7"))
    await guild.wait_idle()
    said = "If it fails or is cancelled, it sends Note to mail/refund, then Note to mail/release."
    assert said in printed(status_report(await admin.status(), "shop"))
    assert said in printed(trace_report(await admin.trace(receipt.conversation_id)))


async def test_pages_reach_every_handler_and_instance(guild):
    admin, idlers = admin_of(guild), [f"idler/{number}" for number in range(300)]
    await asyncio.gather(guild.send("buyer/7", Order(id="7")), *(guild.send(each, Note()) for each in idlers))
    await guild.wait_idle()

    handlers = await everything(admin.handlers, most=20)
    assert sorted(each.agent for each in handlers) == sorted([*idlers, "buyer/7"])
    assert len((await admin.handlers(most=20)).items) < 40
    assert [each.agent for each in await everything(admin.handlers, agent="buyer")] == ["buyer/7"]
    assert await everything(admin.handlers, state="parked") == []

    assert sorted(await everything(admin.instances, "idler", most=20)) == sorted(idlers)
    assert len(await everything(admin.instances, "idler", prefix="29")) == 11
    with pytest.raises(NotFound, match="idler/x has no state"):
        await admin.instance("idler/x")

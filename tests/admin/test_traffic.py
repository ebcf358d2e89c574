import asyncio
from datetime import UTC, datetime

import pytest

from guild import Guild, NotFound
from guild.admin import traffic
from guild.admin.trace import Span, in_tree_order
from guild.admin.traffic import FAILURES, Filter, Missed
from guild.api.operations import admin_of
from guild.streams.commands import surveys
from tests.admin import shop
from tests.admin.shop import PATIENT, Charge, Note, Order
from tests.support.waiting import eventually


def edges(trace):
    """Each span as (the instance above it, its own instance, its state)."""
    above, found = {-1: None}, set()
    for span in trace.spans:
        above[span.depth] = span.agent
        found.add((above[span.depth - 1], span.agent, span.state))
    return found


async def test_a_trace_hangs_each_message_on_the_subscriber_that_sent_it(guild, outage):
    await guild.send("checkout", Order(id="other"))
    receipt = await guild.send("checkout", Order(id="1", outage=outage))
    await guild.wait_idle()

    trace = await admin_of(guild).trace(receipt.conversation_id)
    assert edges(trace) == {
        (None, "checkout/default", "ok"),
        ("checkout/default", "billing/1", "ok"),
        ("checkout/default", "stock/1", "ok"),
        ("billing/1", "cards/1", "dead"),
        ("stock/1", "mail/default", "ok"),
    }
    (charge,) = [span for span in trace.spans if span.state == "dead"]
    assert [(each.attempt, each.outcome) for each in charge.attempts] == [
        (1, "retried"),
        (2, "retried"),
        (3, "dead"),
    ]
    assert charge.dead_letter_id == (await guild.dead_letters())[0].id


async def test_a_trace_shows_what_waits_or_is_delayed_and_then_the_cancel(guild):
    conversation = (await guild.send("refunds/9", Order(id="9"))).conversation_id
    await guild.wait_idle()
    assert edges(await admin_of(guild).trace(conversation)) == {
        (None, "refunds/9", "waiting"),
        ("refunds/9", "manager/9", "waiting"),
        ("refunds/9", "mail/default", "delayed"),
    }

    await guild.cancel(conversation)
    await guild.wait_idle()
    trace = await admin_of(guild).trace(conversation)
    assert (trace.cancelled, {span.state for span in trace.spans}) == (True, {"cancelled"})


async def test_in_an_inbox_too_long_to_search_a_trace_finds_retries_and_the_end(
    redis_url, outage, monkeypatch
):
    monkeypatch.setattr(surveys, "PAGE_ENTRIES", 2)

    async def flood():
        return await asyncio.gather(
            *(guild.send("cards/x", Charge(id="x", outage=outage)) for _ in range(300))
        )

    async with Guild.run(shop.spec(**PATIENT, partitions=1), redis_url) as guild:
        await flood()
        deep = await guild.send("cards/7", Charge(id="7", outage=outage))
        last = (await flood())[-1]

        async def retrying():
            return edges(await admin_of(guild).trace(deep.conversation_id)) == {(None, "cards/7", "retrying")}

        await eventually(retrying, 30, ignoring=NotFound)
        trace = await admin_of(guild).trace(last.conversation_id)
        assert (edges(trace), trace.searched_all) == ({(None, "cards/x", "queued")}, False)


async def test_a_trace_finds_what_is_queued_deep_at_an_unhosted_agent(redis_url):
    async def flood():
        await asyncio.gather(*(guild.send("mail", Note()) for _ in range(1200)))

    async def traced():
        return await admin_of(guild).trace(receipt.conversation_id)

    async def billed():
        return ("billing/1", "cards/1", "ok") in edges(trace := await traced()) and trace

    async with Guild.run(shop.spec(), redis_url, agents=shop.all_but("mail")) as guild:
        await flood()
        receipt = await guild.send("checkout", Order(id="1"))
        await eventually(billed, 30)
        await flood()
        trace = await traced()
        (queued,) = [span.unfinished for span in trace.spans if span.unfinished]
        assert (queued.agent, queued.unhosted, trace.finished) == ("mail/default", True, False)

        await guild.register("mail", shop.Mail)
        await guild.wait_idle()
        assert (await traced()).finished


async def test_a_trace_is_read_in_many_pages(guild, monkeypatch):
    monkeypatch.setattr(traffic, "_PAGE_ROWS", 7)
    receipt = await guild.send("mail", Note(hops_left=29))
    await guild.wait_idle()
    trace = await admin_of(guild).trace(receipt.conversation_id)
    assert [(span.depth, len(span.attempts)) for span in trace.spans] == [(depth, 1) for depth in range(30)]


def test_a_chain_deeper_than_the_recursion_limit():
    chain = [Span("mail/default", "Note", str(n), str(n - 1), None, datetime.now(UTC)) for n in range(5000)]
    assert [span.depth for span in in_tree_order(chain)] == list(range(5000))


async def test_an_unknown_conversation(guild):
    with pytest.raises(NotFound, match="Found nothing of the conversation abc"):
        await admin_of(guild).trace("abc")


async def test_filters(guild, outage):
    first = await guild.send("checkout", Order(id="1"))
    await guild.send("checkout", Order(id="2", outage=outage))
    await guild.wait_idle()

    async def seen(most=100, **wanted):
        return [(row.agent, row.outcome) for row in await admin_of(guild).recent(most, Filter(**wanted))]

    assert await seen(agents=["cards/1"]) == [("cards/1", "ok")]
    assert await seen(2, outcomes=FAILURES) == [("cards/2", "retried"), ("cards/2", "dead")]
    assert await seen(types=["Ordered"], agents=["stock"], conversation_id=first.conversation_id) == [
        ("stock/1", "ok")
    ]
    assert await seen(0) == []


async def test_following_gives_each_row_once_in_order(guild, monkeypatch):
    monkeypatch.setattr(traffic, "_PAGE_ROWS", 7)
    await guild.send("mail", Note(hops_left=4))
    await guild.wait_idle()
    rows = admin_of(guild).follow(last=2)
    assert [(await anext(rows)).number for _ in range(2)] == [4, 5]
    await asyncio.gather(*(guild.send(f"mail/{n}", Note()) for n in range(50)))
    assert [(await anext(rows)).number for _ in range(50)] == list(range(6, 56))


async def test_a_follower_that_falls_behind_the_log_is_told(url):
    async with Guild.run(shop.spec(handled_log_length=5), url) as guild:
        await guild.send("mail", Note())
        await guild.wait_idle()
        rows = admin_of(guild).follow(last=1)
        await anext(rows)
        await guild.send("mail", Note(hops_left=19))
        await guild.wait_idle()
        assert await anext(rows) == Missed(15)
        assert (await anext(rows)).number == 17

"""Counting, paging and acting on many dead letters."""

import asyncio
from collections import Counter

import pytest

from guild import Cancelled, Guild, InvalidValue, NotFound
from guild.admin import dead_letters, dead_tally
from guild.api.operations import admin_of
from guild.streams.commands import logs, surveys
from tests.admin import shop
from tests.admin.shop import Approve, Charge


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(surveys, "PAGE_ENTRIES", 10)
    monkeypatch.setattr(logs, "_PAGE_ENTRIES", 4)


@pytest.fixture
def pages_counted(monkeypatch):
    calls, count_dead = [], surveys.count_dead
    monkeypatch.setattr(surveys, "count_dead", lambda *args: calls.append(args) or count_dead(*args))
    return calls


async def kill(guild, agent, count):
    """No agent but the manager has a handler for this message."""
    receipts = await asyncio.gather(*(guild.send(f"{agent}/{n % 2}", Approve()) for n in range(count)))
    await guild.wait_idle()
    return receipts


async def counts(guild):
    status = await admin_of(guild).status()
    assert not status.sampled
    return {agent.id: agent.dead_letters for agent in status.agents if agent.dead_letters}


async def all_pages(guild, **wanted):
    pages = [await admin_of(guild).newest_dead_letters(**wanted)]
    while pages[-1].next:
        pages.append(await admin_of(guild).newest_dead_letters(cursor=pages[-1].next, **wanted))
    return [[letter.id for letter in page.items] for page in pages]


async def test_counts_stay_true_as_letters_come_and_go(guild, url):
    await kill(guild, "mail", 35)
    await kill(guild, "cards", 22)
    assert await counts(guild) == {"mail": 35, "cards": 22}
    async with Guild.connect("shop", url) as other:
        for step in (7, 3, 2, 1):
            await admin_of(other).discard_dead(letter.id for letter in (await other.dead_letters())[::step])
            await kill(guild, "stock", step)
            assert await counts(guild) == Counter(each.agent.type for each in await other.dead_letters())


async def test_counting_again_reads_only_what_has_changed(guild, pages_counted):
    await kill(guild, "mail", 95)
    await counts(guild)
    await guild.discard_dead((await guild.dead_letters(limit=1))[0].id)
    await kill(guild, "cards", 1)
    pages_counted.clear()
    assert await counts(guild) == {"mail": 94, "cards": 1}
    assert len(pages_counted) == 2


async def test_too_many_for_one_count_are_admitted_and_still_listed(guild, monkeypatch):
    monkeypatch.setattr(dead_tally, "MOST_PAGES", 1)
    await kill(guild, "mail", 25)
    status = await admin_of(guild).status()
    assert (status.sampled, status.dead_letters) == (True, 25)
    assert [len(page) for page in await all_pages(guild)] == [25]
    assert await counts(guild) == {"mail": 25}


async def test_counts_survive_a_failover_that_brings_letters_back(guild):
    await kill(guild, "mail", 3)
    broker = guild._connection.broker
    entries = await broker.call("XRANGE", broker.keys.dead, "-", "+")
    await guild.discard_dead(entries[0][0].decode())
    assert await counts(guild) == {"mail": 2}
    await broker.call("DEL", broker.keys.dead)
    for entry_id, fields in entries:
        await broker.call("XADD", broker.keys.dead, entry_id, *fields)
    assert await counts(guild) == {"mail": 3}


@pytest.mark.parametrize("steps", [2, 200])
async def test_pages_give_each_match_once_newest_first(guild, outage, monkeypatch, steps):
    monkeypatch.setattr(dead_letters, "MOST_STEPS", steps)
    await kill(guild, "cards", 7)
    await guild.send("cards/1", Charge(id="1", outage=outage))
    await kill(guild, "mail", 45)
    await kill(guild, "cards", 7)
    letters = (await guild.dead_letters())[::-1]
    for wanted, matches in [
        ({}, letters),
        ({"agent": "cards"}, [each for each in letters if each.agent.type == "cards"]),
        ({"agent": "mail/1"}, [each for each in letters if str(each.agent) == "mail/1"]),
        ({"reason": "failed"}, [each for each in letters if each.reason == "failed"]),
        ({"agent": "mail", "reason": "failed"}, []),
    ]:
        pages = await all_pages(guild, most=5, **wanted)
        assert [each for page in pages for each in page] == [letter.id for letter in matches]
        assert max(map(len, pages)) <= 5


@pytest.mark.parametrize("cursor", ["x", "1", "1-2-3", "-1-1", "9" * 30 + "-0"])
async def test_a_cursor_that_no_page_gave(guild, cursor):
    with pytest.raises(InvalidValue, match="not a cursor"):
        await admin_of(guild).newest_dead_letters(cursor=cursor)


async def test_a_trace_names_its_dead_letter_among_many(guild):
    first, *_ = await kill(guild, "mail", 40)
    (span,) = (await admin_of(guild).trace(first.conversation_id)).spans
    assert (await admin_of(guild).dead_letter(span.dead_letter_id)).message_id == first.message_id


async def test_a_letter_of_a_cancelled_conversation_is_kept_and_the_retry_says_so(guild):
    cancelled, _ = await kill(guild, "mail", 2)
    letters = await guild.dead_letters()
    (kept,) = [each for each in letters if each.conversation_id == cancelled.conversation_id]
    await guild.cancel(cancelled.conversation_id)
    with pytest.raises(Cancelled, match="not retried, because its conversation was cancelled"):
        await guild.retry_dead(kept.id)
    result = await admin_of(guild).retry_dead(letter.id for letter in letters)
    assert (len(result.done), list(result.errors)) == (1, [kept.id])
    assert kept in await guild.dead_letters()


@pytest.mark.parametrize("actions", ["retry discard", "discard retry", "discard discard"])
async def test_of_two_actions_on_one_letter_exactly_one_succeeds(redis_url, actions):
    async with Guild.run(shop.spec(), redis_url) as guild:
        await kill(guild, "mail", 1)
    async with Guild.connect("shop", redis_url) as guild:
        (letter,) = await guild.dead_letters()
        calls = (getattr(guild, f"{action}_dead")(letter.id) for action in actions.split())
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(result) for result in results} == {type(None), NotFound}
        backlog = sum(agent.backlog for agent in (await admin_of(guild).status()).agents)
        assert backlog == (actions.split()[results.index(None)] == "retry")

import asyncio
from datetime import timedelta

import pytest

from guild import Agent, Context, Guild, NotFound, event
from guild.admin import status, unfinished
from guild.api.operations import admin_of
from tests.admin import shop
from tests.admin.shop import PATIENT, Charge, Note, Order
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


def row(found, agent):
    return next(each for each in found.agents if each.id == agent)


async def once_stuck(guild, kind, **options):
    async def read():
        found = await admin_of(guild).status(**options)
        return any(each.kind == kind for each in found.stuck) and found

    return await eventually(read, 30)


async def test_counts_what_was_handled_and_what_is_dead_now(guild, outage):
    await guild.send("checkout", Order(id="1"))
    await guild.send("checkout", Order(id="2", outage=outage))
    await guild.wait_idle()

    found = await admin_of(guild).status()
    cards = row(found, "cards")
    assert (found.healthy, found.stuck, found.dead_letters, found.sampled) == (True, [], 1, False)
    assert (cards.handled, cards.failures, cards.dead_letters, cards.backlog) == (2, 3, 1, 0)
    assert cards.outcomes == {"ok": 1, "retried": 2, "dead": 1}
    assert (cards.rate, row(found, "refunds").rate) == (round(2 / 60, 2), 0)
    assert [worker.partitions for worker in found.workers] == [14]

    await guild.discard_dead((await guild.dead_letters())[0].id)
    cards = row(await admin_of(guild).status(), "cards")
    assert (cards.dead_letters, cards.failures) == (0, 3)


async def test_an_agent_that_no_worker_hosts(url):
    async with Guild.run(shop.spec(), url, agents=shop.all_but("mail")) as guild:
        await guild.send("checkout", Order(id="1"))
        await guild.send("mail/other", Note())

        async def both_wait():
            found = await admin_of(guild).status()
            return row(found, "mail").backlog == 2 and found

        found = await eventually(both_wait)
        mail, (stuck,) = row(found, "mail"), found.stuck
        assert (found.healthy, stuck.kind, stuck.agent) == (False, "unhosted", "mail")
        assert (mail.workers, mail.senders, mail.oldest_at) == (0, ["stock"], stuck.since)
        assert "2 messages wait" in stuck.why


async def test_a_retrying_instance_shows_its_error_and_is_not_also_slow(url, outage):
    async with Guild.run(shop.spec(**PATIENT), url) as guild:
        receipt = await guild.send("cards/7", Charge(id="7", outage=outage))
        await guild.send("cards/7", Charge(id="behind it"))

        found = await once_stuck(guild, "retrying", slow_after=0)
        (stuck,) = [each for each in found.stuck if each.kind == "retrying"]
        assert (stuck.agent, stuck.type, stuck.conversation_id) == (
            "cards/7",
            "Charge",
            receipt.conversation_id,
        )
        assert stuck.why == "Attempt 1 failed: ConnectionError: the card service is down"
        assert stuck.until > found.at + timedelta(minutes=20)
        found = await admin_of(guild).status(slow_after=0)
        assert (found.healthy, len(found.stuck), row(found, "cards").retrying) == (False, 1, 1)


async def test_waiting_handlers_say_for_whom_and_until_when_and_are_healthy(guild):
    await guild.send("refunds/9", Order(id="9"))
    await guild.wait_idle()

    found = await admin_of(guild).status(slow_after=0)
    asks, listens = sorted(found.stuck, key=lambda each: each.until)
    assert (found.healthy, found.waiting) == (True, 2)
    assert (asks.agent, asks.why) == ("refunds/9", "Waits for manager/9 to answer Approve.")
    assert (listens.agent, listens.why) == ("manager/9", "Waits for the message Approval.")
    assert abs(asks.until - asks.since - timedelta(hours=1)) < timedelta(minutes=1)


async def test_a_handler_that_hangs_is_slow(url):
    class Hangs(Agent):
        @event
        async def note(self, message: Note, ctx: Context) -> None:
            await asyncio.Event().wait()

    async with Guild.run(spec_of(mail=Hangs, settings={"grace": 0.01}), url) as guild:
        await guild.send("mail", Note())
        assert [each.agent for each in (await once_stuck(guild, "slow", slow_after=0)).stuck] == [
            "mail/default"
        ]
        assert (await admin_of(guild).status(slow_after=3600)).healthy


async def test_a_message_that_only_a_newer_revision_handles(redis_url):
    async with Guild.run(spec_of(desk=shop.Cards, revision=2), redis_url):
        pass
    async with Guild.run(spec_of(desk=shop.Mail, revision=1, settings={"lease": 60}), redis_url) as guild:
        await guild.send("desk", Charge(id="1"))
        (stuck,) = (await once_stuck(guild, "outdated", slow_after=0)).stuck
        assert "run revision 1, and this message may need revision 2" in stuck.why


async def test_lists_a_few_and_says_when_it_could_not_count_all(guild, monkeypatch):
    for number in range(6):
        await guild.send(f"refunds/{number}", Order(id=str(number)))
    await guild.wait_idle()

    found = await admin_of(guild).status(most=2)
    assert (len(found.stuck), found.more_stuck, row(found, "manager").waiting) == (2, 10, 6)
    for module in (status, unfinished):
        monkeypatch.setattr(module, "MOST_RECORDS", 5)
    found = await admin_of(guild).status()
    assert (found.sampled, found.waiting, sum(agent.waiting for agent in found.agents)) == (True, 12, 5)


@pytest.mark.parametrize(("count", "size"), [(5000, 1000), (40, 500_000)])
async def test_reads_only_a_little_of_a_large_backlog(redis_url, redis_server, count, size):
    def sent_by_redis():
        with redis_server.client() as client:
            return client.info("stats")["total_net_output_bytes"]

    async with Guild.connect(shop.spec(), redis_url) as guild:
        await asyncio.gather(*(guild.send("cards", Charge(id="x" * size)) for _ in range(count)))
        before = sent_by_redis()
        assert row(await admin_of(guild).status(), "cards").backlog == count
        assert sent_by_redis() - before < count * size / 10


async def test_an_unreadable_entry_still_counts(redis_url, redis_server):
    async with Guild.connect(shop.spec(), redis_url) as guild:
        redis_server.call("XADD", "guild:{shop}:inbox:mail:0", "*", "not", "ours")
        mail = row(await admin_of(guild).status(), "mail")
        assert (mail.backlog, mail.oldest_at is not None) == (1, True)


async def test_a_mistyped_guild_is_not_healthy(redis_url):
    async with Guild.connect("shpo", redis_url) as guild:
        with pytest.raises(NotFound, match="no guild 'shpo'"):
            await admin_of(guild).status()

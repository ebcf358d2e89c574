"""What reads cost, in bytes and round trips, when Redis holds much that has nothing to do with them."""

import asyncio
from contextlib import contextmanager

import orjson
import pytest
from pydantic import BaseModel

from guild import Agent, AskTimeout, Context, Guild, Refused, UserProxyAgent, event
from guild.api.operations import admin_of
from guild.core.settings import MIB
from tests.support.guilds import spec_of

LARGE = 300_000
COUNT = 20
ONE_PAGE = MIB + LARGE + 10_000


class Parcel(BaseModel):
    number: int = 0
    pad: str = "x" * LARGE


class Sink(Agent):
    @event
    async def take(self, message: Parcel, ctx: Context) -> None:
        raise Refused("no")


SPEC = spec_of(sink=Sink, user_proxy=UserProxyAgent)


def size(value):
    if isinstance(value, list | tuple):
        return sum(map(size, value))
    return len(value) if isinstance(value, bytes) else 0


@contextmanager
def replies(guild):
    """Collects the size of each reply to the guild's reads."""
    broker, sizes = guild._connection.broker, []
    call = broker.call

    def counted(*command):
        reply = call(*command)
        reply.add_done_callback(lambda done: done.cancelled() or sizes.append(size(done.result())))
        return reply

    broker.call = counted
    try:
        yield sizes
    finally:
        broker.call = call


@pytest.fixture
async def guild(url):
    """A guild with no worker, and a backlog of large messages."""
    async with Guild.connect(SPEC, url) as connected:
        for number in range(COUNT):
            await connected.send(f"sink/{number % 2}", Parcel(number=number))
        yield connected


@pytest.fixture
async def dead(guild):
    """The same guild, once its messages are dead letters."""
    await guild.remove("sink", force=True)
    return guild


async def test_a_forced_removal_moves_a_page_at_a_time(guild):
    with replies(guild) as sizes:
        await guild.remove("sink", force=True)
    assert max(sizes) < ONE_PAGE
    assert sorted(letter.payload["number"] for letter in await guild.dead_letters()) == list(range(COUNT))


@pytest.mark.parametrize("limit", [0, 1, 7, None])
async def test_dead_letters_are_read_up_to_the_limit(dead, limit):
    with replies(dead) as sizes:
        letters = await dead.dead_letters(limit=limit)
    assert len(letters) == (COUNT if limit is None else limit)
    assert max(sizes, default=0) < ONE_PAGE
    assert sum(sizes) < (len(letters) + 0.5) * LARGE


async def test_every_field_of_a_dead_letter_counts(dead):
    broker = dead._connection.broker
    fields = ("agent", "sink", "key", "k", "reason", "failed", "error", "", "attempts", 1, "head", "{}")
    for _ in range(COUNT):
        await broker.call("XADD", broker.keys.dead, "*", *fields, "journal", "j" * LARGE, "body", "1")
    with replies(dead) as sizes:
        assert len(await dead.dead_letters()) == 2 * COUNT
    assert max(sizes) < ONE_PAGE


async def test_a_filter_reads_only_the_payloads_that_match(dead):
    with replies(dead) as sizes:
        letters = [letter async for letter in admin_of(dead).dead_letters(agent="sink/1")]
    assert [letter.payload["number"] for letter in letters] == list(range(1, COUNT, 2))
    assert sum(sizes) < (COUNT / 2 + 0.5) * LARGE


async def test_a_bulk_discard_reads_no_payload(dead):
    admin = admin_of(dead)
    with replies(dead) as sizes:
        ids = [letter.id async for letter in admin.dead_letters(payloads=False)]
        result = await admin.discard_dead(["1-1", *ids, "nonsense"])
    assert (result.done, list(result.errors)) == (ids, ["1-1", "nonsense"])
    assert sum(sizes) < LARGE
    assert await dead.dead_letters() == []


async def test_a_bulk_retry_holds_a_page_at_a_time(dead, url):
    ids = [letter.id for letter in await dead.dead_letters()]
    async with Guild.connect(SPEC, url) as guild:
        await guild.register("sink", Sink)
        writer, held = guild._connection.writer, []
        submit, finished = writer.submit, []

        async def counted(effect):
            held.append(sum(sizes) - LARGE * len(finished))
            finished.append(applied := await submit(effect))
            return applied

        writer.submit = counted
        with replies(guild) as sizes:
            assert (await admin_of(guild).retry_dead(ids)).done == ids
    assert max(held) < ONE_PAGE + LARGE


async def test_status_and_trace_read_no_payload(guild):
    admin, receipt = admin_of(guild), await guild.send("sink/other", Parcel())
    with replies(guild) as sizes:
        assert sum(agent.backlog for agent in (await admin.status()).agents) == COUNT + 1
        assert [span.state for span in (await admin.trace(receipt.conversation_id)).spans] == ["queued"]
    await guild.remove("sink", force=True)
    with replies(guild) as later:
        assert (await admin.status()).dead_letters == COUNT + 1
    assert sum(sizes + later) < LARGE


@pytest.mark.parametrize(("topic", "step"), [("news", 1), ("news/0", 10)])
async def test_a_listener_reads_its_own_events_a_page_at_a_time(guild, topic, step):
    for number in range(COUNT):
        await guild.publish(f"news/{number % 10}", Parcel(number=number))
    wanted = list(range(0, COUNT, step))
    with replies(guild) as sizes:
        events = guild.listen(topic, after="0")
        assert [(await anext(events)).payload["number"] for _ in wanted] == wanted
    assert max(sizes) < ONE_PAGE
    assert sum(sizes) < (len(wanted) + 0.5) * LARGE


async def test_forgetting_reads_timers_by_the_page_and_no_payload_of_a_log(dead):
    for number in range(COUNT):
        await dead.publish("news", Parcel())
        await dead.send(f"user_proxy/{'bob' if number % 2 else 'ann'}", Parcel(), delay=600)
    with replies(dead) as sizes:
        await dead.user("ann").forget()
    assert max(sizes) < ONE_PAGE
    assert sum(sizes) < (COUNT + 0.5) * LARGE
    broker = dead._connection.broker
    left = [orjson.loads(timer)["key"] for timer in await broker.call("HVALS", broker.keys.timer_data)]
    assert left == ["bob"] * (COUNT // 2)


@pytest.mark.one_shard
async def test_waiting_handlers_are_searched_once_for_each_cancel(url):
    async with Guild.connect(SPEC, url) as guild:
        broker = guild._connection.broker
        waits = {f"j{number}": orjson.dumps({"conversation": f"c{number}"}) for number in range(3000)}
        await broker.call("HSET", broker.keys.waiting, *(part for wait in waits.items() for part in wait))

        async def round_trips():
            with replies(guild) as sizes:
                await guild.wait_idle(5)
                await asyncio.sleep(0)
            return len(sizes)

        await guild.wait_idle(5)
        assert await round_trips() == 1
        await guild.cancel("unrelated")
        assert await round_trips() > 4
        assert await round_trips() == 1

        await guild.cancel("c1234")
        with pytest.raises(AskTimeout):
            await guild.wait_idle(0.05)
        await broker.call("HDEL", broker.keys.waiting, "j1234")
        await guild.wait_idle(5)

"""Data that the release stored is carried on from. If this fails, change the code, not the sample."""

from contextlib import asynccontextmanager

import pytest

from guild import Guild
from tests.released.format_1 import outside, sample, script
from tests.released.format_1.agents import Accept, Deposit
from tests.support.waiting import eventually

YEAR_MS = 365 * 86_400_000


@pytest.fixture(params=[0, 30], ids=["today", "in 30 years"])
async def model(redis_url, redis_server, request):
    """Loads the sample, and gives the model that its assistant talks to."""
    with redis_server.client() as redis:
        sample.load(redis)
        # Its timers count from when it was written, whatever this machine's clock says.
        written_ms = int(redis.xrevrange("guild:{sample}:signals", count=1)[0][0].partition(b"-")[0])
        wanted_ms = written_ms + 60_000 + request.param * YEAR_MS
        redis.hset(script.META, "skew", max(wanted_ms - redis.time()[0] * 1000, 0))
    async with outside.fresh() as model:
        outside.mend()
        yield model


@asynccontextmanager
async def running(url):
    async with Guild.run(script.FILE, url) as guild:
        await guild.wait_idle()
        stored = {letter.id for letter in await guild.dead_letters(limit=1)}
        yield guild
        assert [letter for letter in await guild.dead_letters() if letter.id not in stored] == []


@pytest.fixture
async def guild(redis_url, model):
    async with running(redis_url) as guild:
        yield guild


async def test_handlers_that_wait_in_each_kind_of_call_go_on_and_repeat_nothing(
    redis_url, redis_server, model
):
    async with running(redis_url) as guild:
        assert await script.texts(guild, "waiter/sleep") == []
        assert await guild.state("account/bob") == {"deposits": [5]}
    with redis_server.client() as redis:
        script.end_the_nap(redis)
    async with running(redis_url) as guild:
        await script.finish(guild, model)
        assert await script.endings(guild) == script.ENDINGS
        assert await script.texts(guild, "peer/branches-quick") == ["two", "three"]
        assert await guild.state("account/flush") == {"deposits": [2]}
        assert await guild.state("account/bob") == {"deposits": [5, 6]}
        assert (len(model.requests), model.tool_results()) == (1, ['{"text":"HOLD"}'])


async def test_a_dead_letter_can_be_read_and_tried_again(guild):
    (letter,) = await guild.dead_letters()
    assert "The amount is negative." in letter.error
    await guild.retry_dead(letter.id)
    await guild.wait_idle()
    assert await guild.state("account/dave") == {"deposits": [-1]}


async def test_an_idempotency_key_is_remembered(guild):
    await guild.send("account/alice", Deposit(amount=10), idempotency_key="first")
    await guild.wait_idle()
    assert await guild.state("account/alice") == {"deposits": [10, 20, 30]}


async def test_the_logs_of_a_topic_and_of_a_user_can_be_read(guild):
    assert (await anext(aiter(guild.listen("interest", after="0")))).payload == {"amount": 2}
    events = aiter(guild.user("alice").events("0"))
    assert [(await anext(events)).message.content for _ in range(2)] == ["hello", "HELLO"]


async def test_an_open_turn_ends_and_the_one_behind_it_follows(guild):
    carol = guild.user("carol")
    assert len(await carol.turns()) == 2
    (question,) = await carol.questions()
    await carol.answer(question.id, "this")

    async def ended():
        return not await carol.turns()

    await eventually(ended)
    assert (await carol.history())[-1].text == "ask me / this / NEXT"


async def test_queued_and_delayed_messages_meet_the_stored_state(guild):
    assert await guild.state("account/alice") == {"deposits": [10, 20, 30]}
    assert await guild.state("account/bob") == {"deposits": [5]}


async def test_a_user_goes_on_from_their_history(guild):
    alice = guild.user("alice")
    assert [(entry.role, entry.text) for entry in await alice.history()] == [
        ("user", "hello"),
        ("assistant", "HELLO"),
    ]
    assert (await alice.ask("again")).text == "hello / HELLO / AGAIN"


async def test_a_waiting_handler_goes_on_and_repeats_nothing(guild):
    manager = guild.user("manager")
    (question,) = await manager.questions()
    await manager.answer(question.id, True)
    await guild.wait_idle()

    notes = ["reserved 30", "deposits so far: [10]", "approved: True"]
    assert await guild.state("refund/order-7") == {"notes": notes}
    assert await guild.state("account/fees") == {"deposits": [1]}
    assert outside.steps_run("refund") == []


async def test_an_open_dialogue_goes_on(guild):
    await guild.send("trader/buyer", Accept())
    await guild.wait_idle()
    assert (await guild.state("trader/seller"))["moves"] == ["request", "offer", "accept"]

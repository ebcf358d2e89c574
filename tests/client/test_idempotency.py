"""Each use of an idempotency key is a message of its own, and a repeat gets what the use got."""

import asyncio

import pytest
from pydantic import BaseModel

from guild import Agent, AskTimeout, Guild, event, rpc
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Bill(BaseModel):
    amount: int = 1


class Quote(BaseModel):
    amount: int = 1
    slow: bool = False


class Biller(Agent):
    charges = None

    @event
    async def bill(self, message: Bill, ctx):
        self.charges.append((message.amount, ctx.idempotency_key("charge")))

    @rpc
    async def quote(self, message: Quote, ctx) -> int:
        self.charges.append((message.amount, ctx.idempotency_key("charge")))
        await ctx.stream("thinking")
        if message.slow:
            await gates[message.amount].wait()
        return message.amount


gates = {}


@pytest.fixture(autouse=True)
def charges(monkeypatch):
    monkeypatch.setattr(Biller, "charges", [])
    gates.update({1: asyncio.Event(), 2: asyncio.Event()})
    return Biller.charges


def expire_keys(redis_server):
    assert redis_server.call("DEL", *redis_server.call("KEYS", "*:once:*"))


async def test_repeats_get_the_first_receipt_even_in_one_batch_or_with_other_content(url, charges):
    async with Guild.run(spec_of(biller=Biller), url) as guild:
        sends = [guild.send("biller", Bill(amount=amount), idempotency_key="rent") for amount in (1, 1, 2)]
        receipts = [*await asyncio.gather(*sends), await guild.send("biller", Bill(), idempotency_key="rent")]
        await guild.wait_idle(10)
    assert receipts == [receipts[0]] * 4
    assert [amount for amount, _ in charges] == [1]


async def test_a_key_that_has_expired_names_a_new_message_in_a_new_conversation(url, charges):
    async with Guild.run(spec_of(settings={"idempotency_ttl": "50ms"}, biller=Biller), url) as guild:
        first = await guild.send("biller", Bill(), idempotency_key="rent")
        await guild.wait_idle(10)
        await guild.cancel(first.conversation_id)

        async def is_new():
            second = await guild.send("biller", Bill(), idempotency_key="rent")
            return second.message_id != first.message_id and second.conversation_id != first.conversation_id

        await eventually(is_new)
        await guild.wait_idle(10)
    assert len(set(charges)) == len(charges) == 2


async def test_the_next_use_of_a_key_gets_neither_the_kept_nor_a_late_answer_of_the_last(
    redis_url, redis_server, charges
):
    async with Guild.run(spec_of(biller=Biller), redis_url) as guild:

        def ask(amount, slow=True):
            quote = Quote(amount=amount, slow=slow)
            return asyncio.ensure_future(guild.ask("biller", quote, idempotency_key="rent"))

        assert await ask(7, slow=False) == 7
        expire_keys(redis_server)
        late = ask(1)
        await eventually(lambda: len(charges) == 2)
        expire_keys(redis_server)
        latest, repeat = ask(2), ask(2)
        await eventually(lambda: redis_server.call("KEYS", "*:once:*"))
        gates[1].set()
        assert await late == 1
        assert not redis_server.call("KEYS", "*:kept:*")
        gates[2].set()
        assert (await latest, await repeat, await ask(2)) == (2, 2, 2)
    assert [amount for amount, _ in charges] == [7, 1, 2]


async def test_a_key_that_the_first_release_recorded_gives_the_id_derived_from_it(redis_url, redis_server):
    async with Guild.run(spec_of(biller=Biller), redis_url) as guild:
        await guild.send("biller", Bill(), idempotency_key="rent")
        [record] = redis_server.call("KEYS", "*:once:*")
        redis_server.call("SET", record, "1")
        repeat = await guild.send("biller", Bill(amount=2), idempotency_key="rent")
    assert record.endswith(f":once:{repeat.message_id}")


async def test_a_request_that_expired_unstarted_frees_its_key(redis_url, redis_server, charges):
    spec = spec_of(biller=Biller)
    async with Guild.connect(spec, redis_url) as guild:
        with pytest.raises(AskTimeout):
            await guild.ask("biller", Quote(), timeout=0.2, idempotency_key="rent")
    async with Guild.run(spec, redis_url) as guild:
        await guild.wait_idle(10)
        assert not redis_server.call("KEYS", "*:once:*")
        assert await guild.ask("biller", Quote(amount=2), idempotency_key="rent") == 2
    assert [amount for amount, _ in charges] == [2]

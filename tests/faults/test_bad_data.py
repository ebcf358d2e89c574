"""Redis holds something that this code cannot read."""

import json

import pytest
from pydantic import BaseModel

from guild import Agent, Guild, RemoteError, message_handler
from tests.support.guilds import spec_of

INBOX, STATE = "guild:{test}:inbox:counter:0", "guild:{test}:state:counter:0"


class Add(BaseModel):
    amount: int = 1


class Sum(BaseModel):
    total: int = 0


class Counter(Agent):
    state: Sum

    @message_handler
    async def add(self, message: Add, ctx) -> int:
        self.state.total += message.amount
        return self.state.total


SPEC = spec_of(counter=(Counter, {"partitions": 1}))


def entry(key="default", body="{}", **head):
    return {
        "key": key,
        "head": json.dumps({"v": 1, "id": "m", "conv": "c", "type": "Add", **head}),
        "body": body,
    }


async def dead_letters_after(entries, server):
    async with Guild.run(SPEC, server.url) as guild:
        with server.client() as client:
            for fields in entries:
                client.xadd(INBOX, fields)
        assert await guild.ask("counter", Add(), timeout=20) == 1
        await guild.wait_idle()
        return await guild.dead_letters()


async def test_entries_that_cannot_be_handled_become_dead_letters_and_the_next_message_is_handled(
    redis_url, redis_server
):
    foreign = [{b"\xff": b"\xfe\x00"}, entry(body='{"amount":'), entry(type="Subtract"), entry(v=3)]
    letters = await dead_letters_after(foreign, redis_server)

    assert len(letters) == 4
    for reason, words, payload in [
        ("unreadable", "does not have the fields key, head and body", "\\xff \\xfe\x00"),
        ("invalid", "Invalid JSON", '{"amount":'),
        ("no_handler", "no handler for Subtract", {}),
        ("unreadable", "it has format 3, and this release reads 2", {}),
    ]:
        assert [(each.reason, each.payload) for each in letters if words in each.error] == [(reason, payload)]


@pytest.mark.parametrize(
    "fields",
    [
        entry(key=b"\xff"),
        entry(key=""),
        entry(body=b'{"amount": "\xff"}'),
        entry(body="[" * 100_000),
        entry(reply={"id": "r", "journal": "j"}),
        entry(reply={"id": "r", "journal": "j", "inbox": "counter/a"}),
        entry(type="Subtract", hops=10**30),
        entry(move={"session": "s"}),
    ],
    ids=["key", "no key", "body", "deep body", "reply", "two replies", "huge number", "move"],
)
async def test_no_odd_entry_stops_the_worker(redis_url, redis_server, fields):
    assert len(await dead_letters_after([fields], redis_server)) == 1


@pytest.mark.parametrize("stored", ['{"total": "many"}', "[1, 2", "null"])
async def test_state_that_no_longer_fits_fails_its_instance_alone_and_is_left_untouched(
    redis_url, redis_server, stored
):
    async with Guild.connect(SPEC, redis_url) as client:
        redis_server.call("HSET", STATE, "odd", stored)
        async with Guild.run(SPEC, redis_url):
            await client.send("counter/odd", Add(amount=5))
            with pytest.raises(RemoteError, match="The stored state of counter/odd cannot be loaded"):
                await client.ask("counter/odd", Add())
            assert await client.ask("counter/sound", Add()) == 1
        assert redis_server.call("HGET", STATE, "odd") == stored

        # Once the state is mended, the message that met it can be tried again.
        (letter,) = await client.dead_letters()
        assert letter.reason == "bad_state"
        redis_server.call("HSET", STATE, "odd", '{"total": 100}')
        await client.retry_dead(letter.id)
        async with Guild.run(SPEC, redis_url):
            assert await client.ask("counter/odd", Add()) == 106

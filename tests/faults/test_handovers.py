"""Partitions that change hands between live workers, at awkward moments."""

import asyncio
from collections import Counter

import pytest
from pydantic import BaseModel

from guild import Agent, Guild, message_handler
from tests.faults.scenes import PATIENCE, Traffic, call_of, holders, key_in, relay_spec
from tests.support.guilds import spec_of
from tests.support.relay import Relay
from tests.support.waiting import eventually

FIRST, SECOND = key_in(0, 2), key_in(1, 2)


class Visit(BaseModel):
    stay: bool = False
    sleep: bool = False


@pytest.fixture
def inn():
    """An agent whose visitors can stay until `closing` is set."""

    class Inn(Agent):
        closing = asyncio.Event()
        runs = Counter()

        @message_handler
        async def visit(self, message: Visit, ctx) -> str:
            self.runs[self.id.key] += 1
            if message.stay:
                await self.closing.wait()
            if message.sleep:
                await ctx.sleep(3600)
            return "welcome"

    return Inn


def inn_spec(inn, **settings):
    return spec_of(inn=(inn, {"partitions": 2}), settings=settings)


async def test_workers_join_and_leave_under_load_long_before_a_lease_runs_out(redis_url, redis_server):
    spec = relay_spec(lease=3600, blocked_loop_limit=3600)
    async with Guild.run(spec, redis_url) as guild, Traffic(guild) as traffic:
        for _ in range(3):
            async with Guild.run(spec, redis_url):
                await eventually(lambda: [*Counter(holders(redis_server).values()).values()] == [8, 8], 30)
                await traffic.flows()
            await traffic.flows()


async def test_a_stopping_worker_hands_over_its_idle_partitions_while_a_slow_handler_finishes(redis_url, inn):
    spec = inn_spec(inn, grace=3600)
    old = await Guild.run(spec, redis_url).__aenter__()
    await old.send(f"inn/{SECOND}", Visit(stay=True))
    await eventually(lambda: inn.runs[SECOND])
    stopping = asyncio.create_task(old.__aexit__())
    try:
        async with Guild.run(spec, redis_url) as new:
            assert await new.ask(f"inn/{FIRST}", Visit(), timeout=10) == "welcome"
            assert not stopping.done()
    finally:
        inn.closing.set()
        await stopping
    assert inn.runs[SECOND] == 1


async def test_a_cancel_that_meets_a_release_disturbs_no_other_partition(redis_url, redis_server, inn):
    spec = inn_spec(inn, lease=60)
    with Relay(redis_server) as relay:
        async with Guild.run(spec, relay.url) as old, Guild.connect(spec, redis_url) as client:
            await client.send(f"inn/{FIRST}", Visit(stay=True))
            await client.send(f"inn/{SECOND}", Visit(sleep=True))
            queued = await client.send(f"inn/{SECOND}", Visit())
            await eventually(lambda: inn.runs[FIRST] and redis_server.call("HLEN", "guild:{test}:waiting"))
            tenure = old._worker.tenures[0]
            await eventually(lambda: not tenure.committer.queue)

            # The release reaches Redis, and its reply is held up until the worker has heard of the cancel.
            relay.refuse()
            released = relay.drop_reply("roster_changed")
            async with Guild.run(spec, redis_url):
                await eventually(released.is_set)
                await client.cancel(queued.conversation_id)
                await eventually(lambda: queued.conversation_id in tenure.cancelled)
                relay.resume()
                await eventually(lambda: tenure.tasks.failed.done() or not tenure.committer.queue)
                await eventually(lambda: old._worker.healthy)
                inn.closing.set()
                await client.ask(f"inn/{FIRST}", Visit())
    assert inn.runs[FIRST] == 2  # The visitor who stayed, and the one who asked.


async def test_a_cancelled_message_that_a_new_owner_finds_behind_a_waiting_handler_goes(redis_url, inn):
    spec = inn_spec(inn)
    async with Guild.connect(spec, redis_url) as client:
        await client.send("inn", Visit(sleep=True))
        await client.cancel((await client.send("inn", Visit())).conversation_id)
        async with Guild.run(spec, redis_url):
            await client.wait_idle(10)
    assert inn.runs == {"default": 1}


async def test_a_worker_that_misses_its_lease_while_it_joins_still_takes_its_partitions(
    redis_url, redis_server, inn
):
    def is_overdue():
        seconds, microseconds = map(int, redis_server.call("TIME"))
        now = seconds * 1000 + microseconds // 1000
        return redis_server.call("ZCOUNT", "guild:{test}:heartbeats", "-inf", now - 1)

    with Relay(redis_server) as relay:
        # Its look at the roster is held up for longer than the lease, and its heartbeats for longer still.
        beats = []

        async def stall():
            await eventually(lambda: redis_server.call("ZCARD", "guild:{test}:heartbeats"), interval=0)
            beats.extend(relay.drop_command(call_of("heartbeat")) for _ in range(12))

        for _ in range(8):
            relay.drop_command(call_of("roster"))
        stalling = asyncio.create_task(stall())
        async with Guild.run(inn_spec(inn, lease=0.2), relay.url) as guild:
            await stalling
            assert is_overdue()
            await eventually(lambda: beats[-1].is_set() and not is_overdue(), PATIENCE)
            assert await guild.ask("inn", Visit(), timeout=10) == "welcome"

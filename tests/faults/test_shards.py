"""A shard that is down, full or moving holds up only what needs it."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel

from guild import Agent, Context, Guild, RemoteError, SendUncertain, event
from guild.api.operations import admin_of
from guild.streams.keys import Keys
from guild.telemetry import metrics
from tests.faults.agents.relay import Last, Numbered
from tests.support.guilds import spec_of
from tests.support.scripted import Go, scripted
from tests.support.shards import key_in
from tests.support.topologies import Cluster
from tests.support.waiting import eventually

PATIENCE = 60
KEYS = [Keys("test", shard, 3) for shard in range(3)]


class Spread(BaseModel):
    number: int


class Spreader(Agent):
    @event
    async def spread(self, message: Spread, ctx: Context) -> None:
        for shard in range(3):
            await ctx.send(f"last/{key_in(shard)}", Numbered(number=message.number))


SPEC = spec_of(shards=3, settings={"partitions": 2, "redis_timeout": 2}, spreader=Spreader, last=Last)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(cluster_node_timeout=600_000) as started:  # No node is given up, so the others serve on.
        yield started


@pytest.fixture
async def guild(cluster):
    for node in cluster.nodes:
        node.call("FLUSHALL")
    assert len({cluster.owner(keys.prefix) for keys in KEYS}) == 3
    async with Guild.run(SPEC, cluster.url) as running:
        yield running


@asynccontextmanager
async def down(cluster, keys):
    await asyncio.to_thread((node := cluster.owner(keys.prefix)).kill)
    try:
        yield
    finally:
        await asyncio.to_thread(node.start)
        await asyncio.to_thread(cluster.settle)


@asynccontextmanager
async def full(cluster, *keys):
    nodes = [cluster.owner(each.prefix) for each in keys]
    for node in nodes:
        node.call("CONFIG", "SET", "maxmemory", 1)
    try:
        yield
    finally:
        for node in nodes:
            node.call("CONFIG", "SET", "maxmemory", 0)


@asynccontextmanager
async def moving(cluster, keys):
    move = await asyncio.to_thread(cluster.begin_move, keys.prefix)
    try:
        yield
    finally:
        await asyncio.to_thread(move.abandon)


async def until_counted(guild, shard, count):
    async def counted():
        wanted = {"count": count, "total": sum(range(count)), "out_of_order": 0}
        assert await guild.state(f"last/{key_in(shard)}") == wanted
        return True

    await eventually(counted, PATIENCE, interval=0.05)


@pytest.mark.parametrize(("trouble", "troubled"), [(down, 0), (down, 2), (full, 2), (moving, 2)])
async def test_its_messages_wait_in_the_outbox_and_the_others_go_on(cluster, guild, trouble, troubled):
    async with trouble(cluster, KEYS[troubled]):
        for number in range(20):
            await guild.send(f"spreader/{key_in(1)}", Spread(number=number))
        for shard in {0, 1, 2} - {troubled}:
            await until_counted(guild, shard, 20)
        assert "spreader" in await guild.directory()

        status = await admin_of(guild).status(slow_after=0)
        assert [shard.reachable for shard in status.shards].count(False) == (trouble is not full)
        (outbox,) = [each for each in status.shards[1].outboxes if each.target == troubled]
        assert outbox.oldest_at < status.at and not status.healthy
        scraped = metrics.render(metrics.of_guild("test", status)).decode()
        assert f'guild_outbox_bytes{{guild="test",shard="1"}} {float(outbox.bytes)}' in scraped
    await until_counted(guild, troubled, 20)
    assert await guild.dead_letters() == []


async def test_shards_that_are_all_full_still_drain(cluster):
    for node in cluster.nodes:
        node.call("FLUSHALL")
    async with Guild.connect(SPEC, cluster.url) as client:
        for number in range(5):
            await client.send(f"spreader/{key_in(1)}", Spread(number=number))
    async with full(cluster, *KEYS), Guild.run(SPEC, cluster.url) as guild:
        for shard in range(3):
            await until_counted(guild, shard, 5)


async def test_a_process_has_a_fixed_number_of_connections_at_each_node(cluster, guild):
    async def connections_after(rounds):
        for number in range(rounds):
            await asyncio.gather(*(guild.send(f"spreader/{n}", Spread(number=number)) for n in range(30)))
        await guild.wait_idle()
        return [len(node.call("CLIENT", "LIST").splitlines()) for node in cluster.nodes]

    assert max(await connections_after(5)) <= 12


async def test_a_request_that_timed_out_on_its_way_to_a_shard_never_starts(cluster):
    started = []

    async def script(state, message, ctx):
        if message.text == "ask":
            await ctx.ask(f"main/{key_in(2)}", Go(text="late"), timeout=0.3)
        else:
            started.append(message.text)

    for node in cluster.nodes:
        node.call("FLUSHALL")
    async with Guild.run(spec_of(shards=3, main=scripted(script)), cluster.url) as guild:
        async with moving(cluster, KEYS[2]):
            with pytest.raises(RemoteError, match="Waited"):
                await guild.ask(f"main/{key_in(1)}", Go(text="ask"))
        await guild.wait_idle(PATIENCE)
    assert started == []


def with_topic(cluster, **settings):
    """A guild that Redis does not have yet, and a topic whose events cross from shard 0 to shard 1."""
    for node in cluster.nodes:
        node.call("FLUSHALL")
    spec = spec_of(shards=3, settings=settings, last=(Last, {"topics": [key_in(0)]}))
    return spec, f"{key_in(0)}/{key_in(1)}"


async def test_a_publish_that_got_no_reply_holds_up_no_other_shard(cluster):
    spec, topic = with_topic(cluster, redis_timeout=0.5, send_timeout=0.1)
    async with Guild.connect(spec, cluster.url) as client:
        (node := cluster.owner(KEYS[0].prefix)).call("CLIENT", "PAUSE", 60_000, "WRITE")
        try:
            with pytest.raises(SendUncertain):
                await client.publish(topic, Numbered(number=0))
            await client.send(f"last/{key_in(1)}", Numbered(number=0))
        finally:
            node.call("CLIENT", "UNPAUSE")


async def test_a_cancel_reaches_a_full_shard_that_a_publish_waits_for(cluster):
    spec, topic = with_topic(cluster)
    async with Guild.connect(spec, cluster.url) as client, full(cluster, KEYS[1]):
        conversation = (await client.publish(topic, Numbered(number=0))).conversation_id
        await client.cancel(conversation)
        assert cluster.owner(KEYS[1].prefix).call("ZSCORE", KEYS[1].cancelled, conversation)


async def test_an_agent_can_be_added_while_a_shard_other_than_the_first_is_away(cluster, guild):
    async with moving(cluster, KEYS[2]), asyncio.timeout(15):
        await guild.register("added", Last)
        await guild.send(f"added/{key_in(1)}", Numbered(number=0))
        await eventually(lambda: guild.state(f"added/{key_in(1)}"))
    await guild.send(f"added/{key_in(2)}", Numbered(number=0))
    await eventually(lambda: guild.state(f"added/{key_in(2)}"), PATIENCE)

"""What is particular to a guild of several shards. `pytest --shards 3` runs the other tests on one too."""

import asyncio
from collections import Counter
from itertools import count

import pytest
from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    Context,
    DefinitionError,
    Guild,
    InvalidValue,
    Overloaded,
    Unavailable,
    UserProxyAgent,
    event,
    rpc,
)
from guild.api.operations import admin_of
from guild.core.shards import key_digest, shard_of
from guild.core.threads import thread_key
from guild.outbound.courier import Courier
from guild.streams.keys import Keys, slot_of
from guild.streams.shards import Shards
from tests.support.guilds import spec_of
from tests.support.shards import key_in
from tests.support.waiting import eventually


class Pass(BaseModel):
    to: str
    numbers: list[int]
    padding: str = ""


class Number(BaseModel):
    number: int
    padding: str = ""


class Seen(BaseModel):
    numbers: list[int] = []


class Passer(Agent):
    @event
    async def pass_on(self, message: Pass, ctx: Context) -> None:
        for number in message.numbers:
            await ctx.send(message.to, Number(number=number, padding=message.padding))

    @rpc
    async def ask_on(self, message: Number, ctx: Context) -> int:
        return await ctx.ask(f"keeper/{message.padding}", Seen())


class Keeper(Agent):
    state: Seen

    @event
    async def keep(self, message: Number, ctx: Context) -> None:
        self.state.numbers.append(message.number)

    @rpc
    async def count(self, message: Seen, ctx: Context) -> int:
        return len(self.state.numbers)


def sharded(shards=3, **settings):
    keeper = (Keeper, {"topics": ["numbers"]})
    return spec_of(shards=shards, settings={"partitions": 2, **settings}, passer=Passer, keeper=keeper)


async def numbers(guild, key):
    return (await guild.state(f"keeper/{key}") or {"numbers": []})["numbers"]


def test_keys_spread_evenly_and_a_thread_stays_with_its_user():
    shares = Counter(shard_of(f"user-{n}", 4) for n in range(4000))
    assert sorted(shares) == [0, 1, 2, 3]
    assert max(shares.values()) < 1100
    assert {shard_of(thread_key("ann", str(n)), 16) for n in range(50)} == {shard_of("ann", 16)}
    assert key_digest(thread_key("ann", "1")) != key_digest(thread_key("ann", "2"))


def test_the_shard_of_a_key_never_changes():
    assert [shard_of(key, 16) for key in ("default", "alice", "bob", "7")] == [3, 15, 0, 2]


@pytest.mark.parametrize("guild_id", ["test", "shop", "a"])
def test_equal_nodes_get_equal_numbers_of_shards(guild_id):
    tags = [Keys(guild_id, shard, 8).prefix[len("guild:{") : -2] for shard in range(8)]
    assert tags[0] == guild_id
    assert Counter(slot_of(tag) // 4096 for tag in tags) == dict.fromkeys(range(4), 2)


async def test_one_shard_has_no_outbox_and_one_tag(redis_url, redis_server):
    async with Guild.run(sharded(1), redis_url) as guild:
        await guild.send("passer/a", Pass(to="keeper/b", numbers=[1]))
        await guild.wait_idle()
    keys = redis_server.call("KEYS", "*")
    assert all(key.startswith("guild:{test}:") for key in keys)
    assert not [key for key in keys if "outbox" in key or "marks" in key]


async def test_messages_cross_once_and_in_order_while_others_carry_them_too(redis_url):
    here, there = key_in(0), key_in(2)
    async with Guild.run(sharded(), redis_url) as guild:
        brokers = Shards(shard.broker for shard in guild._connection.shards)
        rivals = [Courier(brokers, guild.settings) for _ in range(3)]

        async def interfere(courier):
            while len(await numbers(guild, there)) < 300:
                await courier.carry(0, 2)

        async with asyncio.TaskGroup() as tasks:
            for rival in rivals:
                tasks.create_task(interfere(rival))
            for start in range(0, 300, 3):
                await guild.send(
                    f"passer/{here}", Pass(to=f"keeper/{there}", numbers=range(start, start + 3))
                )
        await guild.wait_idle()
        assert await numbers(guild, there) == list(range(300))


async def test_workers_that_each_serve_one_shard_make_a_whole_guild(url):
    spec = sharded(2)
    async with Guild.run(spec, url, shards=[0]) as first:
        answer = asyncio.ensure_future(
            first.ask(f"passer/{key_in(0, 2)}", Number(number=0, padding=key_in(1, 2)))
        )
        await until_backlogs(first, [1, 1])
        status = await admin_of(first).status()
        assert [shard.workers for shard in status.shards] == [1, 0]
        assert any("In shard 1: No live worker" in each.why for each in status.stuck)
        async with Guild.run(spec, url, shards=[1]):
            assert await answer == 0


async def backlogs(guild):
    return [shard.backlog for shard in (await admin_of(guild).status()).shards]


async def until_backlogs(guild, wanted):
    async def reached():
        assert await backlogs(guild) == wanted
        return True

    await eventually(reached)


@pytest.mark.parametrize("shards", [[], [3], [-1]])
def test_a_worker_cannot_serve_a_shard_that_the_guild_lacks(shards):
    with pytest.raises(InvalidValue, match="from 0 to 2"):
        Guild.run(sharded(), "memory://", shards=shards)


@pytest.mark.parametrize(("stored", "wanted"), [(1, 3), (3, 1), (3, 2)])
async def test_another_number_of_shards_is_refused_with_the_remedy(redis_url, stored, wanted):
    async with Guild.connect(sharded(stored), redis_url):
        pass
    for open_guild in (Guild.connect, Guild.run):
        with pytest.raises(DefinitionError, match=f"`shards: {stored}`.*restore --shards {wanted}"):
            async with open_guild(sharded(wanted), redis_url):
                pass


async def test_a_client_that_has_only_the_id_learns_the_number(url):
    async with Guild.run(sharded(), url), Guild.connect("test", url) as client:
        assert await client.ask(f"passer/{key_in(1)}", Number(number=0, padding=key_in(2))) == 0


async def test_a_publish_reaches_other_shards_with_no_worker_and_is_not_overtaken(url):
    keys = [key_in(shard) for shard in range(3)]
    async with Guild.connect(sharded(), url) as client:
        for key in keys:
            await client.publish(f"numbers/{key}", Number(number=1))
            await client.send(f"keeper/{key}", Number(number=2))
        assert await backlogs(client) == [2, 2, 2]
        async with Guild.run(sharded(), url) as guild:
            await guild.wait_idle()
            assert [await numbers(guild, key) for key in keys] == [[1, 2]] * 3


async def test_a_publish_respects_the_backlog_of_another_shard(url):
    elsewhere = key_in((shard_of("numbers", 3) + 1) % 3)
    async with Guild.connect(sharded(max_backlog=2), url) as client:
        for number in range(2):
            await client.publish(f"numbers/{elsewhere}", Number(number=number))
        with pytest.raises(Overloaded, match="max_backlog is 2"):
            await client.publish(f"numbers/{elsewhere}", Number(number=2))
        assert sum(await backlogs(client)) == 2


async def test_a_full_outbox_holds_up_only_those_who_add_to_it(redis_url, redis_server, caplog):
    blocked, free = (key_in(0, skip=n) for n in range(2))
    marks, padding = Keys("test", 1, 3).marks, "x" * 1000
    async with Guild.run(sharded(max_outbox_bytes=4096), redis_url) as guild:
        redis_server.call("SET", marks, "Shard 1 can apply nothing while this has the wrong type.")
        for number in count():
            await guild.send(
                f"passer/{blocked}", Pass(to=f"keeper/{key_in(1)}", numbers=[number], padding=padding)
            )
            if "its outbox is full" in caplog.text:
                break
        size = (await admin_of(guild).status()).shards[0].outboxes[0].bytes
        last = await guild.send(f"passer/{blocked}", Pass(to=f"keeper/{key_in(1)}", numbers=[number + 1]))
        await guild.send(f"passer/{free}", Pass(to=f"keeper/{key_in(2)}", numbers=[7]))
        assert await eventually(lambda: numbers(guild, key_in(2))) == [7]

        status = await admin_of(guild).status(slow_after=0)
        assert [(outbox.target, outbox.bytes) for outbox in status.shards[0].outboxes] == [(1, size)]
        assert f"outbox for shard 1 holds {size:,} bytes" in status.stuck[0].why
        assert [span.state for span in (await admin_of(guild).trace(last.conversation_id)).spans] == [
            "queued"
        ]
        redis_server.call("DEL", marks)
        await guild.wait_idle()
        assert await numbers(guild, key_in(1)) == list(range(number + 2))


async def test_a_trace_shows_a_message_that_waits_in_an_outbox(redis_url, redis_server):
    async with Guild.run(sharded(), redis_url) as guild:
        redis_server.call("SET", Keys("test", 1, 3).marks, "wrong")
        sent = await guild.send(f"passer/{key_in(0)}", Pass(to=f"keeper/{key_in(1)}", numbers=[1]))
        await until_backlogs(guild, [0, 0, 0])
        trace = await admin_of(guild).trace(sent.conversation_id)
        assert [span.state for span in trace.spans] == ["ok", "queued"]
        assert (trace.spans[1].unfinished.why, trace.finished) == ("It is in the outbox for shard 1.", False)


async def test_a_cancel_that_overtakes_a_delayed_send_still_removes_it(redis_url, redis_server):
    class Delayer(Agent):
        @event
        async def delay(self, message: Pass, ctx: Context) -> None:
            await ctx.send(message.to, Number(number=1), delay="30d")

    there = Keys("test", 1, 3)
    async with Guild.run(spec_of(shards=3, delayer=Delayer, keeper=Keeper), redis_url) as guild:
        redis_server.call("SET", there.marks, "wrong")
        sent = await guild.send(f"delayer/{key_in(0)}", Pass(to=f"keeper/{key_in(1)}", numbers=[]))
        await eventually(lambda: redis_server.call("XLEN", Keys("test").outbox(1)))
        await guild.cancel(sent.conversation_id)
        redis_server.call("DEL", there.marks)
        await guild.wait_idle()
        assert redis_server.call("ZCARD", there.timers) == 0


async def test_a_mirror_that_is_behind_makes_no_dead_letter(redis_url, redis_server):
    mirror = Keys("test", 1, 3)
    async with Guild.connect(spec_of(shards=3, passer=Passer), redis_url):
        old_version = redis_server.call("HGET", mirror.meta, "version")
    async with Guild.connect(sharded(), redis_url) as client:
        async with Guild.run(sharded(), redis_url, shards=[0]):
            redis_server.call("HSET", mirror.meta, "version", old_version)
            assert redis_server.call("HDEL", mirror.directory, "keeper") == 1
            await client.send(f"passer/{key_in(0)}", Pass(to=f"keeper/{key_in(1)}", numbers=[1]))
            await until_backlogs(client, [0, 1, 0])
        assert await client.dead_letters() == []


async def test_an_idle_courier_asks_redis_nothing(redis_url, redis_server):
    async with Guild.run(sharded(lease=0.25), redis_url) as guild:
        await guild.send(f"passer/{key_in(0)}", Pass(to=f"keeper/{key_in(1)}", numbers=[1]))
        await guild.wait_idle()

        def beats():
            return float(redis_server.call("ZSCORE", Keys("test").heartbeats, guild._worker.id))

        looks = []
        for _ in range(2):
            before = beats()
            await eventually(lambda before=before: beats() > before + 300)
            looks.append(redis_server.call("HGET", Keys("test").outboxes, "collected"))
        assert looks[0] == looks[1] is not None


async def test_concurrency_and_limits_hold_across_shards(url):
    running, peaks = Counter(), Counter()

    async def work(what):
        running[what] += 1
        peaks[what] = max(peaks[what], running[what])
        await asyncio.sleep(0.01)
        running[what] -= 1

    class Slow(Agent):
        @event
        async def plain(self, message: Number, ctx: Context) -> None:
            await work("slots")

        @event
        async def limited(self, message: Seen, ctx: Context) -> None:
            await ctx.step("work", work, "permits", limit="bank")

    spec = spec_of(shards=3, slow=(Slow, {"concurrency": 2}), limited=Slow)
    spec = type(spec).model_validate({**dict(spec), "limits": {"bank": {"concurrency": 1}}})
    async with Guild.run(spec, url, shards=[1, 2]) as guild:
        keys = [key_in(shard, skip=n) for shard in (1, 2) for n in range(5)]
        await asyncio.gather(*(guild.send(f"slow/{key}", Number(number=1)) for key in keys))
        await asyncio.gather(*(guild.send(f"limited/{key}", Seen()) for key in keys))
        await until_backlogs(guild, [0, 0, 0])
    assert peaks == {"slots": 2, "permits": 1}


async def test_a_users_turn_crosses_no_shard(redis_url, redis_server):
    class Echo(Agent):
        scope = "thread"

        @rpc
        async def reply(self, message: ChatRequest, ctx: Context) -> str:
            await ctx.stream("one moment")
            return message.text

    proxy = (UserProxyAgent, {"properties": {"default_target": "echo"}})
    async with Guild.run(spec_of(shards=3, proxy=proxy, echo=Echo), redis_url) as guild:
        for shard in range(3):
            assert (await guild.user(key_in(shard)).thread("t").ask("hello")).text == "hello"
    assert redis_server.call("KEYS", "*:outbox:*") == []


async def test_forget_takes_what_was_on_its_way_to_the_users_shard(redis_url, redis_server):
    user, marks = key_in(1), Keys("test", 1, 3).marks
    proxy = (UserProxyAgent, {"properties": {"default_target": "keeper"}})
    spec = spec_of(shards=3, proxy=proxy, passer=Passer, keeper=(Keeper, {"scope": "user"}))
    async with Guild.run(spec, redis_url, shards=[0]) as guild:
        redis_server.call("SET", marks, "wrong")
        await guild.send(f"passer/{key_in(0)}", Pass(to=f"keeper/{user}", numbers=[1]))
        await eventually(lambda: redis_server.call("XLEN", Keys("test").outbox(1)))
    redis_server.call("DEL", marks)
    async with Guild.run(spec, redis_url, shards=[1]) as guild:
        await guild.user(user).forget()
        await guild.wait_idle()
        assert await guild.state(f"keeper/{user}") is None


async def test_a_worker_that_is_stopping_keeps_its_permits_until_its_steps_end(redis_url, redis_server):
    running, go_on = [], asyncio.Event()

    async def work(number):
        running.append(number)
        await go_on.wait()

    class Slow(Agent):
        @event
        async def limited(self, message: Number, ctx: Context) -> None:
            await ctx.step("work", work, message.number, limit="bank")

    async def has_reached_the_limit():
        return len(running) > 1 or (await admin_of(other).status()).limits[0].waiting

    spec = spec_of(shards=3, slow=Slow)
    spec = type(spec).model_validate({**dict(spec), "limits": {"bank": {"concurrency": 1}}})
    async with (
        Guild.run(spec, redis_url, shards=[1]) as guild,
        Guild.run(spec, redis_url, shards=[2]) as other,
    ):
        await guild.send(f"slow/{key_in(1)}", Number(number=1))
        await eventually(lambda: running)
        stopping = asyncio.create_task(guild._worker.stop())
        await eventually(lambda: guild._worker.tenures[0]._leases._handovers.leaving)
        await other.send(f"slow/{key_in(2)}", Number(number=2))
        await eventually(has_reached_the_limit)
        seen = list(running)
        go_on.set()
        await stopping
        await other.wait_idle()
    assert (seen, running) == ([1], [1, 2])


async def test_a_worker_that_cannot_start_in_the_first_shard_joins_no_other(url, monkeypatch):
    reached = []

    async def check_server(broker):
        reached.append(broker.keys.shard)
        if broker.keys.shard == 0:
            await asyncio.sleep(0)
            raise Unavailable("The first shard is away.")
        return []

    monkeypatch.setattr("guild.worker.shard_worker.check_server", check_server)
    with pytest.raises(Unavailable, match="first shard"):
        async with Guild.run(spec_of(passer=Passer).model_copy(update={"shards": 3}), url):
            pass
    assert reached == [0]

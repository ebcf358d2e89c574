import asyncio
import gzip
import stat
from itertools import count, islice

import pytest

from guild import AgentId, BrokerError, Guild, GuildBuilder, GuildError, InvalidValue, NotFound, RawMessage
from guild.admin.backup import back_up, restore_from
from guild.client.calls import Call
from guild.core.directory import WorkerInfo
from guild.streams.backup import export
from guild.streams.backup import file as backup_file
from guild.streams.backup.file import BackupReader, BackupWriter
from guild.streams.keys import Keys
from guild.streams.rights import NEEDED
from tests.faults.agents.relay import First, Last, Numbered
from tests.released.format_1 import outside, sample, script
from tests.released.format_1.agents import Accept
from tests.support.guilds import spec_of
from tests.support.processes import Processes, run_guild
from tests.support.scripted import Go, Resume, guild_of, notes, parked, scripted
from tests.support.servers import RedisServer
from tests.support.shards import key_in
from tests.support.topologies import Cluster, SentinelSet
from tests.support.waiting import eventually

SPEC = spec_of(id="relay", first=First, last=Last)
KEY = "guild:{relay}:"
FILE = """
id: relay
settings: {lease: 1s, send_timeout: 500ms}
agents:
  - {id: first, class_name: tests.faults.agents.relay.Crossing}
  - {id: last, class_name: tests.faults.agents.relay.Last}
"""


@pytest.fixture
def target():
    with RedisServer() as server:
        yield server


@pytest.fixture
def file(tmp_path):
    return tmp_path / "relay.backup"


@pytest.fixture
async def source(redis_url, redis_server):
    """A client of a server with a small guild, and no process on it."""
    async with Guild.run(SPEC, redis_url) as guild:
        await guild.send("first/a", Numbered(number=0))
        await guild.wait_idle()
    with redis_server.client() as redis:
        yield redis


def while_reading(monkeypatch, action):
    """Run `action` once, when a backup has read its first records."""
    write, actions = BackupWriter.write, [action]

    def interrupted(self, records):
        write(self, records)
        if len(records) > 1 and actions:
            actions.pop()()

    monkeypatch.setattr(BackupWriter, "write", interrupted)


@pytest.mark.parametrize("counts", [[None], [3], [4, 3], [3, 1]], ids=str)
async def test_a_guild_in_the_middle_of_everything_goes_on_at_another_server(redis_url, target, file, counts):
    """It is restored with each of these numbers of shards in turn."""
    async with outside.fresh() as model:
        await sample.live(redis_url)
        before = {case: outside.steps_run(case) for case in script.CASES}
        for number, shards in enumerate(counts):
            await back_up("sample", file, target.url if number else redis_url)
            target.call("FLUSHALL")
            assert await restore_from(file, target.url, shards) == "sample"
        outside.mend()
        spec = GuildBuilder.from_file(script.FILE).set_shards(counts[-1] or 1).build_spec()
        with target.client() as redis:
            for shard in range(spec.shards):
                script.end_the_nap(redis, Keys("sample", shard, spec.shards).meta)
        async with Guild.run(spec, target.url) as guild:
            await guild.wait_idle()
            assert await guild.state("account/alice") == {"deposits": [10, 20, 30]}
            assert await guild.state("account/bob") == {"deposits": [5, 6]}
            assert (await guild.user("alice").ask("again")).text == "hello / HELLO / AGAIN"

            (question,) = await guild.user("manager").questions()
            await guild.user("manager").answer(question.id, True)
            await guild.send("trader/buyer", Accept())
            (letter,) = await guild.dead_letters()
            await guild.retry_dead(letter.id)
            await script.finish(guild, model)

            assert (await guild.state("refund/order-7"))["notes"][-1] == "approved: True"
            assert (await guild.state("trader/seller"))["moves"] == ["request", "offer", "accept"]
            assert await guild.state("account/dave") == {"deposits": [-1]}
            assert await script.endings(guild, before) == script.ENDINGS


async def test_a_kept_answer_survives_two_changes_of_the_number_of_shards(redis_url, redis_server, file):
    runs = count()

    async def script(state, message, ctx):
        return next(runs)

    for shards, following in ((1, 3), (3, 2), (2, None)):
        async with Guild.run(spec_of(shards=shards, main=scripted(script)), redis_url) as guild:
            assert await guild.ask("main", Go(), idempotency_key="once") == 0
        if following:
            await back_up("test", file, redis_url)
            redis_server.call("FLUSHALL")
            await restore_from(file, redis_url, following)


async def test_an_open_call_gets_its_outcome_in_its_users_new_shard(redis_url, redis_server, file):
    async def script(state, message, ctx):
        return "done"

    user = key_in(1)
    async with Guild.connect(spec_of(shards=1, main=scripted(script)), redis_url) as guild:
        await Call(guild.user(user), "ticket").send(AgentId("main", "default"), RawMessage("Go", {}), 3600)
    await back_up("test", file, redis_url)
    redis_server.call("FLUSHALL")
    await restore_from(file, redis_url, 3)
    async with Guild.run(spec_of(shards=3, main=scripted(script)), redis_url) as guild, asyncio.timeout(10):
        outcome, _ = await anext(Call(guild.user(user), "ticket").events("0"))
    assert outcome.body == b'"done"'


async def test_a_mirror_that_is_behind_brings_no_removed_agent_back(redis_url, redis_server, file):
    mirror = Keys("relay", 1, 2).directory
    async with Guild.connect(spec_of(id="relay", shards=2, first=First, last=Last), redis_url) as guild:
        described = redis_server.call("HGET", mirror, "last")
        await guild.remove("last")
    redis_server.call("HSET", mirror, "last", described)
    await back_up("relay", file, redis_url)
    redis_server.call("FLUSHALL")
    await restore_from(file, redis_url, 3)
    async with Guild.connect("relay", redis_url) as guild:
        assert [agent.id for agent in await guild.directory()] == ["first"]


async def test_a_parked_handler_is_finished_by_the_right_code_behind_sentinels(redis_url, file):
    async def original(state, message, ctx):
        await ctx.step("first", int)
        await ctx.wait_for(Resume, timeout=3600)
        state.texts.append("finished")

    async def changed(state, message, ctx):
        await ctx.step("other", int)

    async with Guild.run(guild_of(original), redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(changed), redis_url) as guild:
        await guild.send("main", Resume())
        await eventually(lambda: parked(guild))
        await back_up(guild_of(changed), file, redis_url)
    with SentinelSet() as sentinels:
        await restore_from(file, sentinels.url)
        async with Guild.run(guild_of(original), sentinels.url) as guild:
            assert await eventually(lambda: notes(guild, "main")) == ["finished"]


async def test_the_rights_that_the_manual_names_are_enough(source, redis_url, target, file):
    source.sadd(KEY + "delayed:conversation", "timer")
    source.pexpire(KEY + "delayed:conversation", 600_000)
    await back_up("relay", file, redis_url)
    for user, more in (("in", "scan pexpireat xsetid"), ("out", "scan sscan pexpiretime xinfo|stream")):
        rights = [f"+{right}" for right in (*NEEDED, "info", *more.split())]
        target.call("ACL", "SETUSER", user, "on", ">secret", f"~{KEY}*", *rights)
    await restore_from(file, target.url.replace("//", "//in:secret@"))
    await back_up("relay", file, target.url.replace("//", "//out:secret@"))
    assert b"delayed:conversation" in gzip.decompress(file.read_bytes())


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2)])
async def test_backups_under_load_restore_to_exact_counts_and_disturb_nothing(
    redis_url, redis_server, target, file, tmp_path, before, after
):
    (spec := tmp_path / "relay.yaml").write_text(f"{FILE}shards: {before}")
    keys, rounds, stop = range(10), count(), asyncio.Event()
    # Ballast makes the reading take many calls, between which the worker would commit.
    with redis_server.client() as redis:
        redis.hset(KEY + "state:retired:0", mapping=dict.fromkeys(range(30_000), "{}"))

    async def load():
        while not stop.is_set():
            number = next(rounds)
            await asyncio.gather(*(guild.send(f"first/{key}", Numbered(number=number)) for key in keys))

    async def exact_count(guild):
        await guild.wait_idle(60)
        firsts = [await guild.state(f"first/{key}") for key in keys]
        assert firsts == [await guild.state(f"last/to-{key}") for key in keys]
        counts = [state["count"] for state in firsts]
        assert firsts == [{"count": each, "total": sum(range(each)), "out_of_order": 0} for each in counts]
        sent = min(counts)
        assert max(counts) - sent <= (before > 1), (
            "Only a round of sends to several shards can be cut in two."
        )
        return sent

    with Processes() as processes:
        async with Guild.connect(spec, redis_url) as guild:
            await processes.worker(spec, url=redis_url, ready=False).ready()
            loading = asyncio.create_task(load())
            await eventually(lambda: guild.state("last/to-0"))
            leases = redis_server.call("HGETALL", KEY + "leases")
            done = await asyncio.to_thread(run_guild, "backup", "relay", file, url=redis_url)
            stop.set()
            await loading
            assert done.returncode == 0, done.stderr
            assert await exact_count(guild) == (sent := next(rounds))
            assert redis_server.call("HGETALL", KEY + "leases") == leases

    done = await asyncio.to_thread(run_guild, "restore", file, "--shards", str(after), url=target.url)
    assert "Restored relay" in done.stdout, done.stderr
    spec.write_text(f"{FILE}shards: {after}")
    async with Guild.run(spec, target.url) as copy:
        assert 0 < await exact_count(copy) < sent


async def test_every_type_of_key_is_copied_into_a_cluster_and_out_again(source, redis_url, target, file):
    many = [b"\xff\r\n%d" % number for number in range(6000)]
    source.hset(KEY + "new:hash", mapping=dict.fromkeys(many, b"\0"))
    source.sadd(KEY + "new:set", *many)
    source.rpush(KEY + "new:list", *many)
    source.zadd(KEY + "new:zset", {item: 1e13 + number / 4 for number, item in enumerate(many)})
    source.set(KEY + "new:string", bytes(3_000_000), px=600_000)
    for number in range(1, 5):
        source.xadd(KEY + "new:stream", {"body": bytes(600_000)}, f"{number}-1")
    source.xdel(KEY + "new:stream", "4-1")
    source.xadd(KEY + "new:emptied", {"a": "b"}, "7-7", maxlen=0, approximate=False)
    source.hset(KEY + "leases", "first:0", "41 worker tenure")
    for name in ("line:bank:", "outcomes:client", "workers"):
        source.hset(KEY + name, "a", "b")
    source.set("guild:{other}:meta", "other")

    await back_up("relay", file, redis_url)
    with Cluster() as cluster:
        await restore_from(file, cluster.url)
        await back_up("relay", file, cluster.url)
    await restore_from(file, target.url)

    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with target.client() as copy:
        for read in (
            lambda redis: redis.hgetall(KEY + "new:hash"),
            lambda redis: redis.smembers(KEY + "new:set"),
            lambda redis: redis.lrange(KEY + "new:list", 0, -1),
            lambda redis: redis.zrange(KEY + "new:zset", 0, -1, withscores=True),
            lambda redis: (redis.get(KEY + "new:string"), redis.pexpiretime(KEY + "new:string")),
            lambda redis: (redis.xrange(KEY + "new:stream"), redis.xrange(KEY + "new:emptied")),
            lambda redis: redis.xinfo_stream(KEY + "new:stream")["last-generated-id"],
            lambda redis: redis.xinfo_stream(KEY + "new:emptied")["last-generated-id"],
        ):
            assert read(copy) == read(source)
        assert int(copy.hget(KEY + "leases", "first:0")) == 41
        assert not copy.exists(KEY + "line:bank:", KEY + "outcomes:client", KEY + "workers")
        assert not copy.exists("guild:{other}:meta")


async def test_a_send_outlasts_the_pause_of_a_backup_that_died(source, redis_url):
    spec = spec_of(id="relay", first=First, last=Last, settings={"send_timeout": 0.2})
    async with Guild.run(spec, redis_url) as guild:
        until = source.time()[0] + 2
        source.hset(KEY + "meta", "pause", f"{until}000 killed")
        await guild.send("first/a", Numbered(number=1))
        assert source.time()[0] >= until
        await guild.wait_idle()
        assert (await guild.state("last/a"))["count"] == 2


def old_worker_joins(redis):
    info = WorkerInfo(id="old", host="host", pid=1, revision=0, agents=())
    redis.hset(KEY + "workers", "old", info.model_dump_json())
    redis.zadd(KEY + "heartbeats", {"old": 1e14})


@pytest.mark.parametrize(
    ("disturb", "error"),
    [
        (old_worker_joins, "cannot pause for a backup: old"),
        (lambda redis: redis.xadd(KEY + "inbox:first:0", {"key": "a"}), "changed during the backup"),
        (lambda redis: redis.zadd(KEY + "timers", {"late": 1}), "changed during the backup"),
        (lambda redis: redis.hdel(KEY + "meta", "pause"), "went on without it"),
    ],
)
async def test_a_disturbed_backup_fails_and_keeps_the_last_one(
    source, redis_url, file, monkeypatch, disturb, error
):
    await back_up("relay", file, redis_url)
    earlier = file.read_bytes()
    while_reading(monkeypatch, lambda: disturb(source))
    with pytest.raises(BrokerError, match=error):
        await back_up("relay", file, redis_url)
    assert [each.read_bytes() for each in file.parent.iterdir()] == [earlier]
    assert not source.hexists(KEY + "meta", "pause")


async def test_a_stalled_backup_learns_that_a_client_went_on(source, redis_url, file, monkeypatch):
    monkeypatch.setattr(export, "PAUSE_MS", 50)
    send = ("send", "relay", "first/a", "Numbered", '{"number": 1}')
    while_reading(monkeypatch, lambda: run_guild(*send, url=redis_url).check_returncode())
    with pytest.raises(BrokerError, match="went on without it"):
        await back_up("relay", file, redis_url)


async def test_a_backup_is_refused_with_its_reason(source, redis_url, file):
    with pytest.raises(NotFound, match="no guild 'other'"):
        await back_up("other", file, redis_url)
    with pytest.raises(GuildError, match="Cannot write"):
        await back_up("relay", file / "missing", redis_url)
    source.hset(KEY + "meta", "pause", pause := f"{10**14} other")
    with pytest.raises(BrokerError, match="Another backup"):
        await back_up("relay", file, redis_url)
    assert source.hstrlen(KEY + "meta", "pause") == len(pause)
    file.write_text(FILE)
    with pytest.raises(InvalidValue, match="is no backup"):
        await back_up("relay", file, redis_url)


async def test_a_bad_file_or_clock_or_a_used_guild_is_refused_before_any_write(
    source, redis_url, target, file, monkeypatch
):
    await back_up("relay", file, redis_url)
    with pytest.raises(BrokerError, match="already holds this guild"):
        await restore_from(file, redis_url)
    whole = file.read_bytes()
    unended = gzip.decompress(whole).rpartition(b"*2\r\n")[0]
    flipped = whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]
    for bad in (b"", b"id: relay", gzip.compress(b"hello"), whole[:-1], gzip.compress(unended), flipped):
        file.write_bytes(bad)
        with pytest.raises(InvalidValue, match="not a whole backup"):
            await restore_from(file, target.url)
    with backup_file.create_backup(ahead := file.with_name("ahead"), "relay") as writer:
        writer.finish((source.time()[0] + 3600) * 1000)
    with pytest.raises(BrokerError, match="in the future"):
        await restore_from(ahead, target.url)
    monkeypatch.setattr(backup_file, "VERSION", 0)
    with pytest.raises(InvalidValue, match="newer release"):
        await restore_from(ahead, target.url)
    assert target.call("DBSIZE") == 0


async def test_nothing_runs_on_a_restore_that_was_cut_off_and_it_can_be_repeated(
    source, redis_url, target, file, monkeypatch
):
    source.rpush(KEY + "moves:long", *range(20_000))
    await back_up("relay", file, redis_url)
    records = BackupReader.records

    def cut_off(self):
        yield 0, [b"string", b"once:of-another-backup", b"1"]
        yield from islice(records(self), 1000)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(BackupReader, "records", cut_off)
        await restore_from(file, target.url)
    assert target.call("EXISTS", KEY + "once:of-another-backup")
    with pytest.raises(BrokerError, match="restore of this guild has not finished"):
        async with Guild.run(SPEC, target.url):
            pass

    await restore_from(file, target.url)
    assert target.call("LLEN", KEY + "moves:long") == 20_000
    assert not target.call("EXISTS", KEY + "once:of-another-backup")
    async with Guild.run(SPEC, target.url) as guild:
        assert (await guild.state("last/a"))["count"] == 1

"""`@cron`."""

from datetime import UTC, datetime, timedelta

import orjson
import pytest

from guild import Agent, Context, DefinitionError, Guild, cron
from guild.core.workflows.cron import next_ms, schedule_of
from guild.streams.keys import Keys
from guild.testing import GuildUnderTest
from tests.support.guilds import spec_of
from tests.support.waiting import eventually

KEYS, TIMER, DAY_MS = Keys("test"), "cron:clock.tick", 86_400_000


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        ("0 9 * * 1-5", "03-27T09:00+01", ["03-30T09:00+02", "03-31T09:00+02"]),
        ("0,30 2 * * *", "03-29T00:00+01", ["03-29T03:00+02", "03-30T02:00+02"]),
        ("30 * * * *", "03-29T01:00+01", ["03-29T01:30+01", "03-29T03:30+02"]),
        ("30 2 * * *", "10-25T00:00+02", ["10-25T02:30+02", "10-26T02:30+01"]),
        ("30 2 * * *", "10-25T02:10+01", ["10-26T02:30+01"]),
        ("30 * * * *", "10-25T02:00+02", ["10-25T02:30+02", "10-25T02:30+01", "10-25T03:30+01"]),
    ],
)
def test_changes_of_clocks(expression, after, expected):
    times = [int(datetime.fromisoformat(f"2026-{each}").timestamp()) * 1000 for each in (after, *expected)]
    assert [next_ms([schedule_of(expression, "Europe/Berlin")], each) for each in times[:-1]] == times[1:]


@pytest.mark.parametrize(
    ("expression", "tz", "said"),
    [
        ("@daily", "UTC", "five fields"),
        ("0 0 9 * * *", "UTC", "five fields"),
        (print, "UTC", "five fields"),
        ("0 25 * * *", "UTC", "Bad hour"),
        ("0 0 30 2 *", "UTC", "Bad day-of-month"),
        ("0 0 */20 * 1#2", "UTC", "never run"),
        *[("0 9 * * *", tz, "time zone") for tz in ("Berlin", "Europe", "../UTC", "", "UTC 0", None)],
    ],
)
def test_mistakes_are_named(expression, tz, said):
    with pytest.raises(DefinitionError, match=said):
        cron(expression, tz=tz)


def clock(ticks, *hours):
    """An agent that ticks daily, about this many hours from now."""

    async def tick(self, ctx: Context) -> None:
        ticks.append(ctx.now())

    for each in hours:
        when = datetime.now(UTC) + timedelta(hours=each)
        tick = cron(f"{when.minute} {when.hour} * * *")(tick)
    return spec_of(clock=type("Clock", (Agent,), {"tick": tick}), settings={"instance_idle": 0.1})


async def skip(guild, ms):
    await guild._connection.write_everywhere(lambda batch: batch.advance_clock(ms))


async def test_it_follows_the_virtual_clock():
    ticks, start = [], datetime.now(UTC)
    async with GuildUnderTest(clock(ticks, 2, 5)) as guild:
        await guild.advance("2d")
    assert [round((each - start) / timedelta(hours=1)) for each in ticks] == [2, 5, 26, 29]


async def test_after_downtime_it_runs_once_however_many_workers_there_are(redis_url):
    spec = clock(ticks := [], 2)
    async with Guild.run(spec, redis_url):
        pass
    async with Guild.connect("test", redis_url) as guild:
        await skip(guild, 3 * DAY_MS)
        async with Guild.run(spec, redis_url), Guild.run(spec, redis_url):
            for count in (1, 2):
                await guild.wait_idle()
                assert len(ticks) == count
                await skip(guild, DAY_MS)


@pytest.mark.parametrize("hours", [(1,), (5,), ()])
async def test_a_deploy_changes_or_removes_it(redis_url, redis_server, hours):
    ticks, start = [], datetime.now(UTC)
    async with Guild.run(clock(ticks, 2), redis_url):
        pass
    async with Guild.run(clock(ticks, *hours), redis_url) as guild:
        for _ in range(6):
            await skip(guild, DAY_MS // 24)
            await guild.wait_idle()
    assert tuple(round((each - start) / timedelta(hours=1)) for each in ticks) == hours
    with redis_server.client() as redis:
        assert (redis.zcard(KEYS.timers), redis.hlen(KEYS.schedule)) == (len(hours), 2 * len(hours))


async def test_format_1_may_drop_the_timer_and_rewrite_the_directory(redis_url, redis_server):
    async with Guild.run(clock(ticks := [], 2), redis_url) as guild:
        with redis_server.client() as redis:
            record = orjson.loads(redis.hget(KEYS.directory, "clock"))
            del record["crons"]
            with redis.pipeline() as both:
                both.hset(KEYS.directory, "clock", orjson.dumps(record)).hset(KEYS.meta, "version", "other")
                both.hincrby(KEYS.meta, "skew", DAY_MS).zrem(KEYS.timers, TIMER).hdel(KEYS.timer_data, TIMER)
                assert both.execute()[-1] == 1
        await eventually(lambda: ticks)
        await skip(guild, DAY_MS)
        await guild.wait_idle()
        assert len(ticks) == 2

"""`sleep_until`, and `at=` on a send."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from guild import Guild, InvalidValue, RemoteError
from guild.testing import GuildUnderTest
from tests.support.scripted import Go, Note, guild_of, leftovers, notes

HOUR = timedelta(hours=1)


async def test_both_go_by_the_guilds_clock_and_replay():
    when = datetime.now(timezone(-7 * HOUR)) + 50 * HOUR

    async def script(state, message, ctx):
        for text in "abc":
            await ctx.send("peer", Note(text=text), at=when)
        await ctx.sleep_until(when - 100 * HOUR)
        await ctx.sleep_until(when)
        state.texts.append(str(when <= ctx.now() < when + HOUR))

    async with GuildUnderTest(guild_of(script), replay=True) as guild:
        await guild.advance("48h")
        await guild.send("main", Go())
        await guild.send("peer", Note(text="client"), at=when + HOUR)
        await guild.send("peer", Note(text="past"), at=when - 10 * HOUR)
        await guild.advance("119m")
        assert (await notes(guild), await notes(guild, "main")) == (["past"], [])
        await guild.advance("62m")
        assert (await notes(guild), await notes(guild, "main")) == (["past", *"abc", "client"], ["True"])


async def test_a_past_time_keeps_its_place_in_the_order_and_a_future_one_can_be_cancelled(redis_url):
    async def script(state, message, ctx):
        await ctx.send("peer", Note(text="a"), at=datetime.min.replace(tzinfo=UTC))
        await ctx.send("peer", Note(text="b"))
        await ctx.send("peer", Note(text="never"), at=ctx.now() + HOUR)

    async with Guild.run(guild_of(script), redis_url) as guild:
        receipt = await guild.send("main", Go())
        await guild.wait_idle()
        await guild.cancel(receipt.conversation_id)
        assert await notes(guild) == ["a", "b"]
        assert not leftovers(redis_url)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"at": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"at": "2030-01-01T00:00Z"}, "time zone"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "100 years"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 0}, "not both"),
    ],
)
async def test_mistakes_are_named(options, said):
    async def script(state, message, ctx):
        await (ctx.send("peer", Note(), **options) if "delay" in options else ctx.sleep_until(options["at"]))

    async with Guild.run(guild_of(script), "memory://") as guild:
        with pytest.raises(InvalidValue, match=said):
            await guild.send("peer", Note(), **options)
        with pytest.raises(RemoteError, match=said):
            await guild.ask("main", Go())

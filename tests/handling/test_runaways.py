"""Conversations that would never end."""

import pytest

from guild import Agent, Context, Failure, Guild, RemoteError, event
from tests.support.guilds import spec_of
from tests.support.scripted import Go, Note, Notes, guild_of, notes
from tests.support.waiting import eventually


class Parrot(Agent):
    @event
    async def repeat(self, message: Go, ctx: Context) -> None:
        if ctx.topic:
            await ctx.publish(ctx.topic, message)
        else:
            await ctx.send(ctx.sender or "b", message)


async def test_two_agents_that_answer_each_other_stop_at_the_default_hop_limit(redis_url):
    async with Guild.run(spec_of(a=Parrot, b=Parrot), redis_url) as guild:
        await guild.send("a", Go())
        await guild.wait_idle()
        (letter,) = await guild.dead_letters()
    assert letter.reason == "runaway"
    assert "over 1000 hops" in letter.error
    assert "settings.max_hops" in letter.error


async def test_three_agents_on_one_topic_stop_at_the_default_budget(redis_url, caplog):
    caplog.set_level("CRITICAL", "guild")
    parrot = Parrot, {"topics": ["chatter"]}
    async with Guild.run(spec_of(a=parrot, b=parrot, c=parrot), redis_url) as guild:
        await guild.publish("chatter", Go())
        await guild.wait_idle(100)
        letters = await guild.dead_letters(limit=100)
    assert {letter.reason for letter in letters} == {"runaway"}
    assert "settings.message_budget" in letters[0].error


async def test_an_asker_is_told_that_its_conversation_ran_away(url):
    async def script(state, message, ctx):
        return await ctx.forward("main")

    async with Guild.run(guild_of(script, settings={"max_hops": 5}), url) as guild:
        with pytest.raises(RemoteError, match="over 5 hops"):
            await guild.ask("main", Go())


@pytest.mark.parametrize("limit", ["max_hops", "message_budget"])
@pytest.mark.parametrize("pause", ["delay", "sleep"])
async def test_a_delay_starts_the_count_afresh(url, limit, pause):
    async def script(state, message, ctx):
        if len(message.text) == 12:
            return await ctx.send("peer", Note(text="done"))
        if pause == "sleep":
            await ctx.sleep(0.001)
        return await ctx.send("main", Go(text=message.text + "."), delay=0.001 if pause == "delay" else None)

    async with Guild.run(guild_of(script, settings={limit: 3}), url) as guild:
        await guild.send("main", Go())
        assert await eventually(lambda: notes(guild)) == ["done"]


@pytest.mark.parametrize("limit", ["max_hops", "message_budget"])
async def test_a_timeout_starts_the_count_afresh(limit):
    class Poller(Agent):
        state: Notes

        @event
        async def poll(self, message: Go | Failure, ctx: Context) -> None:
            if len(self.state.texts) < 12:
                self.state.texts.append("polled")
                await ctx.send("silent", Go(), reply_to=self.id, timeout=0.02)
                await ctx.send(self.id, Note())

        @event
        async def note(self, message: Note, ctx: Context) -> None:
            pass

    spec = spec_of(settings={limit: 3}, poller=Poller, silent=Parrot)
    async with Guild.run(spec, "memory://", agents=["poller"]) as guild:
        await guild.send("poller", Go())

        async def polled_enough():
            return len(await notes(guild, "poller")) == 12

        await eventually(polled_enough)
        assert await guild.dead_letters() == []

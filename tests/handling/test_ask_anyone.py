"""One question to several people."""

import asyncio

import pytest

from guild import Guild, QuestionClosed, RemoteError
from guild.testing import GuildUnderTest
from tests.handling.test_questions import Address, the_question
from tests.support.scripted import Go, guild_of, leftovers, notes
from tests.support.waiting import eventually

NAMES = ("ann", "bob", "cy")


def asking(users=NAMES, **options):
    async def script(state, message, ctx):
        answer = await ctx.ask_anyone("Well?", users, **options)
        await ctx.flush()
        state.texts.append(f"{answer.user_id}: {answer.value}")

    return guild_of(script)


async def ask(guild):
    await guild.send("main", Go())
    users = [guild.user(name) for name in NAMES]
    return users, [await the_question(user) for user in users]


async def test_only_one_answer_counts_even_with_no_worker(redis_url):
    async with Guild.run(asking([*NAMES, "ann"]), redis_url) as guild:
        _, questions = await ask(guild)
    async with Guild.connect("test", redis_url) as guild:
        users = [guild.user(name) for name in NAMES]
        tries = [users[n].answer(questions[n].id, "yes") for n in (1, 2)]
        first, second = await asyncio.gather(*tries, return_exceptions=True)
        assert first is None
        assert isinstance(second, QuestionClosed)
        assert [await user.questions() for user in users] == [[], [], []]
    async with Guild.run(asking(), redis_url) as guild:
        assert await eventually(lambda: notes(guild, "main")) == ["bob: yes"]
        assert not leftovers(redis_url)


@pytest.mark.parametrize("replay", [False, True])
async def test_a_refused_answer_asks_everybody_again_but_the_forgotten(replay):
    async with GuildUnderTest(asking(expect=Address), replay=replay) as guild:
        (ann, bob, cy), questions = await ask(guild)
        await ann.forget()
        await bob.answer(questions[1].id, {"street": "Nowhere", "number": 1})
        await guild.wait_idle()
        assert "no such street" in (await the_question(bob)).text
        assert await ann.questions() == []
        again = await the_question(cy)
        assert again.text == "Well?"
        await cy.answer(again.id, Address(street="High", number=1))
        await guild.wait_idle()
        assert await notes(guild, "main") == ["cy: street='High' number=1"]
        assert await bob.questions() == []


async def test_a_retry_after_the_timeout_asks_everybody_again():
    async with GuildUnderTest(asking(timeout=3600), may_raise=Exception) as guild:
        users, first = await ask(guild)
        await guild.advance("61m")
        second = [await the_question(user) for user in users]
        assert {each.id for each in first}.isdisjoint(each.id for each in second)
        await users[2].answer(second[2].id, "late")
        await guild.wait_idle()
        assert await notes(guild, "main") == ["cy: late"]


async def test_it_ends_when_everybody_is_forgotten():
    async with Guild.run(asking(["ann"]), "memory://") as guild:
        answer = guild.ask_stream("main", Go())
        await the_question(guild.user("ann"))
        await guild.user("ann").forget()
        with pytest.raises(RemoteError, match="has been forgotten"):
            await answer.result()


@pytest.mark.parametrize(
    ("users", "said"), [([], "nobody"), ("ann", "a list"), (None, "a list"), (["ann", None], "user id")]
)
async def test_mistakes_are_named(users, said):
    async with Guild.run(asking(users), "memory://") as guild:
        with pytest.raises(RemoteError, match=said):
            await guild.ask("main", Go())
        assert await guild.user("ann").questions() == []

"""Questions to people."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from guild import (
    Agent,
    AskTimeout,
    ChatRequest,
    Context,
    Guild,
    InvalidMessage,
    QuestionClosed,
    RemoteError,
    UserProxyAgent,
    rpc,
)
from tests.support.guilds import spec_of
from tests.support.scripted import Go, guild_of, leftovers, outcome_of
from tests.support.waiting import eventually


class Address(BaseModel):
    street: str
    number: int

    @field_validator("street")
    @classmethod
    def known(cls, street):
        if street == "Nowhere":
            raise ValueError("there is no such street")
        return street


def asking(**options):
    async def script(state, message, ctx):
        return repr(await ctx.ask_user("Well?", user_id="ann", **options))

    return guild_of(script)


async def the_question(user):
    (question,) = await eventually(user.questions)
    return question


@pytest.mark.parametrize(
    ("expect", "wrong", "right", "received"),
    [
        (str, 5, "five", "five"),
        (bool, "yes", False, False),
        (Literal["tea", "milk"], "wine", "tea", "tea"),
        (Address, {"street": "High"}, {"street": "High", "number": 1}, Address(street="High", number=1)),
    ],
)
async def test_an_answer_is_checked_against_the_expected_type(url, expect, wrong, right, received):
    async with Guild.run(asking(expect=expect), url) as guild:
        answer, ann = guild.ask_stream("main", Go()), guild.user("ann")
        question = await the_question(ann)
        with pytest.raises(InvalidMessage, match="does not fit the question"):
            await ann.answer(question.id, wrong)
        await ann.answer(question.id, right)
        assert await answer.result() == repr(received)
        assert await ann.questions() == []


async def test_an_answer_that_only_a_validator_rejects_is_asked_for_again(url):
    async with Guild.run(asking(expect=Address), url) as guild:
        answer, ann = guild.ask_stream("main", Go()), guild.user("ann")
        await ann.answer((await the_question(ann)).id, {"street": "Nowhere", "number": 1})
        again = await the_question(ann)
        assert "there is no such street" in again.text
        await ann.answer(again.id, Address(street="High", number=1))
        assert "High" in await answer.result()


async def test_of_answers_from_several_clients_only_one_counts(redis_url):
    async with Guild.run(asking(), redis_url) as guild, Guild.connect("test", redis_url) as other:
        answer = guild.ask_stream("main", Go())
        question = await the_question(other.user("ann"))
        tries = [
            client.user("ann").answer(question.id, str(n)) for n, client in enumerate([guild, other] * 3)
        ]
        errors = await asyncio.gather(*tries, return_exceptions=True)
        assert sum(isinstance(error, QuestionClosed) for error in errors) == 5
        assert await answer.result() == repr(str(errors.index(None)))
        assert not leftovers(redis_url)


async def test_another_user_can_neither_see_nor_answer_it(url):
    async with Guild.run(asking(), url) as guild:
        await guild.send("main", Go())
        question = await the_question(guild.user("ann"))
        assert await guild.user("ben").questions() == []
        with pytest.raises(QuestionClosed):
            await guild.user("ben").answer(question.id, "mine")
        assert await guild.user("ann").questions() == [question]


async def test_a_question_times_out_and_its_user_sees_it_come_and_go(url):
    async with Guild.run(asking(timeout=0.05), url) as guild:
        with pytest.raises(RemoteError, match=r"AskTimeout: Waited 0\.05 s for the user 'ann'"):
            await guild.ask("main", Go())
        events = guild.user("ann").events("0")
        opened, closed = await anext(events), await anext(events)
        assert (opened.kind, closed.kind, closed.message) == ("question", "question_closed", opened.message)
        with pytest.raises(QuestionClosed):
            await guild.user("ann").answer(opened.message.id, "late")


async def test_a_repeated_answer_around_a_restart_leaves_the_next_question_open(redis_url):
    async def script(state, message, ctx):
        return [await ctx.ask_user("Sure?", user_id="ann") for _ in range(2)]

    spec = guild_of(script)
    async with Guild.connect(spec, redis_url) as client:
        answer, ann = client.ask_stream("main", Go()), client.user("ann")
        async with Guild.run(spec, redis_url):
            first = await the_question(ann)
        await ann.answer(first.id, "one")
        async with Guild.run(spec, redis_url):
            second = await the_question(ann)
            with pytest.raises(QuestionClosed):
                await ann.answer(first.id, "one")
        async with Guild.run(spec, redis_url):
            await client.wait_idle()
            assert await ann.questions() == [second]
            await ann.answer(second.id, "two")
            assert await answer.result() == ["one", "two"]


async def test_a_question_is_withdrawn_when_its_branch_is_cancelled(url):
    async def script(state, message, ctx):
        question = asyncio.create_task(ctx.ask_user("Well?", user_id="ann"))
        await ctx.sleep(0.01)
        question.cancel()
        await ctx.ask_user("And you?", user_id="ben")

    async with Guild.run(guild_of(script), url) as guild:
        await guild.send("main", Go())
        await the_question(guild.user("ben"))
        await guild.wait_idle()
        assert await guild.user("ann").questions() == []


class Clerk(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        if message.text == "forward":
            return await ctx.forward("other_clerk", message.model_copy(update={"text": message.user_id}))
        said = await ctx.ask_user("Well?", user_id=message.text)
        if said == "hang":
            await ctx.sleep(3600)
        return said


DESK = spec_of(
    clerk=Clerk,
    other_clerk=Clerk,
    proxy=(UserProxyAgent, {"properties": {"default_target": "clerk", "turn_timeout": 1}}),
)


async def test_a_turns_timeout_pauses_only_while_its_own_user_is_asked(url):
    async with Guild.run(DESK, url) as guild:
        own = {"ann": "ann", "ben": "forward", "cy": "cy"}
        turns = {user: asyncio.ensure_future(guild.user(user).ask(text)) for user, text in own.items()}
        questions = {user: await the_question(guild.user(user)) for user in own}

        # This turn begins after the others, so when it has timed out, their time would be up too.
        with pytest.raises(AskTimeout):
            await guild.user("dee").ask("manager")
        await guild.wait_idle()
        assert await guild.user("manager").questions() == []

        for user, said in {"ann": "fine", "ben": "good", "cy": "hang"}.items():
            await guild.user(user).answer(questions[user].id, said)
        assert [(await turns[user]).text for user in ("ann", "ben")] == ["fine", "good"]
        assert "No answer came in time" in str(await outcome_of(turns["cy"]))

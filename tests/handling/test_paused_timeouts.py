"""`pause_timeouts`: no turn and no ask times out while a person decides. The guild's clock is moved."""

import pytest
from pydantic import BaseModel

from guild import Agent, ChatRequest, Context, ToolUse, UserProxyAgent, rpc
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Pass(BaseModel):
    """Each agent does the first of these, and hands on the rest."""

    moves: list[str]


class Link(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        await ctx.show(ToolUse(id="1", name="outer", status="running"))
        return await self.go(Pass(moves=message.text.split()), ctx)

    @rpc
    async def go(self, message: Pass, ctx: Context) -> str:
        for done, move in enumerate(message.moves, 1):
            to, rest = f"link/{len(message.moves) - done}", Pass(moves=message.moves[done:])
            match move.rstrip("!"):
                case "ask":
                    return await ctx.ask(to, rest, pause_timeouts="!" in move)
                case "forward":
                    return await ctx.forward(to, rest)
                case "question":
                    await ctx.ask_anyone("Well?", ["max", "mia"], pause_timeouts="!" in move)
                case "show":
                    await ctx.show(ToolUse(id="2", name="inner", status="running"))
                case "hang":
                    await ctx.sleep("100d")
        return "done"


SPEC = spec_of(link=Link, proxy=(UserProxyAgent, {"properties": {"default_target": "link"}}))


@pytest.fixture
async def guild(run_guild):
    async with run_guild(SPEC) as guild:
        yield guild


async def ending(user):
    async for event in user.events("0"):
        if event.ends_turn:
            return event.text
    raise AssertionError


async def answer_after_days(guild, moves):
    await guild.user("ann").send(moves)
    (question,) = await eventually(guild.user("mia").questions)
    await guild.advance("3d")
    await guild.user("mia").answer(question.id, "yes")


@pytest.mark.parametrize(
    "moves",
    [
        "question!",
        "ask ask question!",
        "ask ask! ask question",
        "ask! forward question forward",
        "ask question! forward",
    ],
)
async def test_nothing_times_out_while_a_person_decides(guild, moves):
    await answer_after_days(guild, moves)
    assert await ending(guild.user("ann")) == "done"


async def test_timeouts_on_other_shards_pause_too(run_guild):
    async with run_guild(SPEC.model_copy(update={"shards": 4})) as guild:
        await answer_after_days(guild, "ask ask! ask ask question")
        assert await ending(guild.user("ann")) == "done"


async def test_the_time_runs_on_afterwards_however_many_were_asked(guild):
    await answer_after_days(guild, "question! hang")
    await guild.advance("1m")
    assert await guild.user("ann").turns()
    await guild.advance("1m")
    assert "No answer came in time" in await ending(guild.user("ann"))


async def test_tool_use_is_shown_to_whoever_sees_the_stream_and_is_not_transcribed(guild):
    ann = guild.user("ann")
    await ann.ask("ask show")
    events = ann.events("0")
    _, tool, answer = [await anext(events) for _ in range(3)]
    assert (tool.kind, tool.message.name, tool.text, answer.text) == ("tool", "outer", "", "done")
    assert [entry.kind for entry in await ann.transcript()] == ["message", "response"]

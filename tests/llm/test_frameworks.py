"""What the adapters do beside surviving kills. Each handler runs twice, as after a crash."""

import json

import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel

import agents
from guild import Agent, ChatRequest, Context, Guild, UserProxyAgent, rpc
from guild.integrations.openai_agents import durable
from guild.integrations.pydantic_ai import GuildDurability
from tests.builtin.scripted_model import calls, says
from tests.llm.screens import first_turn, the_question
from tests.support.guilds import spec_of

PAID = []


class Receipt(BaseModel):
    amount: int


async def pay(amount: int) -> Receipt:
    PAID.append(amount)
    return Receipt(amount=amount)


def chat_model():
    return agents.OpenAIChatCompletionsModel("m", AsyncOpenAI())


async def with_pydantic_ai(text, needs_approval=False, **options):
    tools = [pydantic_ai.Tool(pay, requires_approval=needs_approval)]
    agent = pydantic_ai.Agent("openai-chat:m", tools=tools, capabilities=[GuildDurability(**options)])
    async with agent.run_stream_events(text) as events:
        return [each async for each in events][-1].result.output


async def with_openai_agents(text, needs_approval=False, **options):
    tools = [agents.function_tool(pay, needs_approval=needs_approval, timeout=30)]
    result = agents.Runner.run_streamed(
        durable(agents.Agent("a", model=chat_model(), tools=tools), **options), text
    )
    async for _ in result.stream_events():
        pass
    return result.final_output


either = pytest.mark.parametrize("ask", [with_pydantic_ai, with_openai_agents])


def desk_that(answer):
    class Desk(Agent):
        @rpc
        async def chat(self, message: ChatRequest, ctx: Context) -> str:
            return await answer(message.text)

    return spec_of(desk=Desk, proxy=(UserProxyAgent, {"properties": {"default_target": "desk"}}))


@pytest.fixture
def running(model, run_guild):
    PAID.clear()
    return lambda answer: run_guild(desk_that(answer), replay=True)


@either
async def test_an_approval_outlasts_a_deploy_that_changes_the_approvers(model, redis_url, ask):
    model.will(calls(("pay", {"amount": 5})), says("Paid."))
    async with Guild.run(desk_that(lambda text: ask(text, True, approval=["max"])), redis_url) as guild:
        await guild.user("ann").send("hi")
        question = await the_question(guild.user("max"))
    async with Guild.run(desk_that(lambda text: ask(f"{text}!", True, approval=["mia"])), redis_url) as guild:
        await guild.user("max").answer(question.id, True)
        screen = await first_turn(guild.user("ann"))
    assert screen.answer == "Paid."
    assert [status for _, status in screen.tools] == ["waiting", "running", "done"]


@either
async def test_a_cancel_withdraws_the_approval_and_frees_the_agent(model, running, ask):
    model.will(calls(("pay", {"amount": 5})), says("Next."))
    async with running(lambda text: ask(text, True, approval=["max"])) as guild:
        await guild.user("ann").send("hi")
        await the_question(guild.user("max"))
        await guild.user("ann").cancel()
        assert (await guild.user("ann").ask("hi")).text == "Next."
        assert (await guild.user("max").questions(), PAID) == ([], [])


@either
async def test_a_refusal_after_days_goes_back_to_the_model(model, running, ask):
    model.will(calls(("pay", {"amount": 5})), says("Sorry."))
    async with running(lambda text: ask(text, True, approval=["max"])) as guild:
        await guild.user("ann").send("hi")
        question = await the_question(guild.user("max"))
        await guild.advance("3d")
        await guild.user("max").answer(question.id, False)
        screen = await first_turn(guild.user("ann"))
    assert (screen.answer, screen.tools) == ("Sorry.", [("pay", "waiting"), ("pay", "refused")])
    assert "not approved" in model.tool_results()[0] and not PAID


@either
async def test_a_handler_may_run_an_agent_twice_with_calls_side_by_side(model, running, ask):
    async def twice(text):
        return await ask(text) + await ask(text)

    model.will(*[calls(("pay", {"amount": 1}), ("pay", {"amount": 2})), says("ok")] * 2)
    async with running(twice) as guild:
        await guild.user("ann").send("hi")
        screen = await first_turn(guild.user("ann"))
    assert (screen.answer, screen.draft, sorted(PAID)) == ("okok", "ok\n\nok", [1, 1, 2, 2])
    assert [result.strip("}")[-1] for result in model.tool_results()] == ["1", "2"]


@either
async def test_outside_a_handler_an_agent_runs_as_it_did(model, ask):
    model.will(calls(("pay", {"amount": 1})), says("ok"))
    assert await ask("hi") == "ok"


@pytest.mark.parametrize(("amount", "asked"), [(5, False), (500, True), ("500", True)])
async def test_the_agents_sdks_own_rule_decides_unless_it_would_misread_the_call(
    model, running, amount, asked
):
    async def rule(context, arguments, call_id):
        return arguments["amount"] == 500

    model.will(calls(("pay", {"amount": amount})), says("ok"))
    async with running(lambda text: with_openai_agents(text, rule)) as guild:
        await guild.user("ann").send("hi")
        if asked:
            await guild.user("ann").answer((await the_question(guild.user("ann"))).id, True)
        assert (await first_turn(guild.user("ann"))).answer == "ok"
    assert [int(amount)] == PAID


async def test_the_agents_that_one_hands_off_to_are_durable_too(model, running):
    async def answer(text):
        first = agents.Agent("first", model=chat_model())
        third = agents.Agent(
            "third", model=chat_model(), tools=[agents.function_tool(pay)], output_type=Receipt
        )
        first.handoffs.append(
            agents.Agent("second", model=chat_model(), handoffs=[first, agents.handoff(third)])
        )
        result = await agents.Runner.run(durable(first), text)
        return (
            f"{result.last_agent.name} {result.final_output.amount} {result.context_wrapper.usage.requests}"
        )

    model.will(calls(("transfer_to_second", {}), id="a"), calls(("transfer_to_third", {}), id="b"))
    model.will(says_whole({"tool_calls": [PAY]}), says_whole({"content": json.dumps({"amount": 3})}))
    async with running(answer) as guild:
        assert (await guild.user("ann").ask("hi")).text == "third 3 4"
    assert PAID == [3]


PAY = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": '{"amount": 3}'}}


def says_whole(message):
    """A typed output is not streamed."""
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}

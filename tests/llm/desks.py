"""One help desk in each of the three frameworks, which looks an invoice up and then refunds it.

A case's name is its user's id and their message, and comes back as the tools' argument. With `HOLD` in its
environment, a worker stops for ever at the place that the case names, so that it can be killed there.
"""

import asyncio
import os
from pathlib import Path

import pydantic_ai
from openai import AsyncOpenAI

import agents
from guild import Agent, ChatRequest, Context, LLMAgent, rpc, tool
from guild.integrations.openai_agents import durable
from guild.integrations.pydantic_ai import GuildDurability


async def reach(case: str, place: str) -> None:
    held = "HOLD" in os.environ and case.endswith(f"before {place}")
    with Path(os.environ["DESK_FOLDER"], case).open("a") as log:  # noqa: ASYNC230
        log.write("held\n" if held else f"{place}\n")
    if held:
        await asyncio.Event().wait()


async def find(case: str) -> str:
    await reach(case, "find")
    return "found"


async def refund(case: str) -> str:
    await reach(case, "refund")
    return "refunded"


class Own(LLMAgent):
    @tool
    async def find(self, case: str) -> str:
        return await find(case)

    @tool(approval=lambda case: [f"manager of {case}"])
    async def refund(self, case: str) -> str:
        return await refund(case)

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        answer = await super().chat(message, ctx)
        await ctx.step("end", reach, message.text, "end")
        return answer


def manager(name, arguments):
    return [f"manager of {arguments['case']}"]


PYDANTIC = pydantic_ai.Agent(
    "openai-chat:m",
    tools=[find, pydantic_ai.Tool(refund, requires_approval=True)],
    capabilities=[GuildDurability(approval=manager)],
)
OPENAI = agents.Agent(
    "desk",
    model=agents.OpenAIChatCompletionsModel("m", AsyncOpenAI()),
    tools=[agents.function_tool(find), agents.function_tool(refund, needs_approval=True)],
)


class Pydantic(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        result = await PYDANTIC.run(message.text)
        await ctx.step("end", reach, message.text, "end")
        return result.output


class OpenAI(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        result = await agents.Runner.run(durable(OPENAI, approval=manager), message.text)
        await ctx.step("end", reach, message.text, "end")
        return result.final_output

"""The agent that answers users with a language model, and lends it other agents as tools.

All that can differ between two runs (the directory, the properties, the model) is read inside a step,
and what follows depends on the step's result alone. So a turn survives a crash, and a deploy too.
"""

import asyncio
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING

from pydantic import BaseModel

from guild.builtin.llm_messages import Message, opening_messages, tool_messages
from guild.builtin.llm_props import LLMAgentProps
from guild.builtin.llm_tools import ToolCall, find_tools, plan_call, run_call
from guild.core.agent import Agent
from guild.core.context import Context
from guild.core.errors import Refused
from guild.core.handlers import rpc
from guild.core.users import ChatRequest

if TYPE_CHECKING:
    from guild.builtin.llm_server import ModelServer

_PARAGRAPH = "\n\n"


class Round(BaseModel):
    """What one call of the model came to."""

    text: str
    calls: list[ToolCall]


class _Answer:
    """The text of all rounds so far, as the user has been shown it."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._pieces: list[str] = []
        self._round_has_text = False

    async def show(self, piece: str) -> None:
        if self._pieces and not self._round_has_text:
            piece = _PARAGRAPH + piece
        self._round_has_text = True
        self._pieces.append(piece)
        await self._ctx.stream(piece)

    async def end_round(self, text: str) -> None:
        # A round that came from the journal has streamed nothing in this run.
        if text and not self._round_has_text:
            await self.show(text)
        self._round_has_text = False

    def __str__(self) -> str:
        return "".join(self._pieces)


class LLMAgent(Agent):
    """Answers with a model on any server that has OpenAI's chat completions API."""

    props: LLMAgentProps
    _server: "ModelServer"

    async def on_start(self) -> None:
        # The SDK takes about a second to import, for which the worker's other agents should not wait.
        module = await asyncio.to_thread(import_module, "guild.builtin.llm_server")
        self._server = module.ModelServer.acquire(self.props)

    async def close(self) -> None:
        await self._server.release()

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        """Answer a question in words."""
        messages, answer = opening_messages(message, self.props), _Answer(ctx)
        user_id = ctx.user_id or message.user_id
        for number in count(1):
            # Not as the step's arguments, which would have to be the same on every run.
            async def consult(messages: list[Message] = messages, number: int = number) -> Round:
                return await self._consult(messages, number, user_id, answer, ctx)

            round = await ctx.step(f"model {number}", consult)
            await answer.end_round(round.text)
            if not round.calls:
                break
            results = [await run_call(call, ctx, self.props.tool_timeout) for call in round.calls]
            messages += tool_messages(round.text, round.calls, results)
        if not str(answer):
            raise Refused("The model gave no answer. Try again, or put it another way.")
        return str(answer)

    async def _consult(
        self, messages: list[Message], number: int, user_id: str, answer: _Answer, ctx: Context
    ) -> Round:
        props, last = self.props, number >= self.props.max_rounds
        tools = await find_tools(props.tools, ctx)
        completion = await self._server.complete(
            props, messages, [tool.offer() for tool in tools.values()], may_call=not last, show=answer.show
        )
        ctx.logger.info(
            "The model answered",
            model=props.model,
            round=number,
            finish_reason=completion.finish_reason,
            prompt_tokens=completion.prompt_tokens,
            completion_tokens=completion.completion_tokens,
        )
        if completion.calls and last:
            ctx.logger.warning("The model still wanted tools", max_rounds=props.max_rounds)
            raise Refused("That took too many steps, so it was left unfinished. Ask for one thing at a time.")
        calls = [
            plan_call(call.id or f"call_{number}_{index}", call.name, call.arguments, tools, user_id)
            for index, call in enumerate(completion.calls)
        ]
        return Round(text=completion.text, calls=calls)

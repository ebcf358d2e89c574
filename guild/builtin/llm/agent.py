"""The agent that answers with a language model."""

from typing import Any, TypeVar, overload

from guild.builtin.llm.completion import Usage
from guild.builtin.llm.connections import Connections
from guild.builtin.llm.functions import functions_of
from guild.builtin.llm.output import Output
from guild.builtin.llm.props import LLMAgentProps
from guild.builtin.llm.run import Host, ModelRun
from guild.core.agent import Agent
from guild.core.context import Context
from guild.core.handlers import rpc
from guild.core.outcomes import Forwarded
from guild.core.users import ChatRequest

T = TypeVar("T")


class LLMAgent(Agent):
    """Answers with a model on any server that has OpenAI's chat completions API."""

    props: LLMAgentProps
    _connections: Connections

    async def on_start(self) -> None:
        functions_of(type(self))  # A mistake in a tool shows before the model is called.
        self._connections = await Connections.acquire(self.props)

    async def close(self) -> None:
        await self._connections.release()

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str | Forwarded:
        """Answer a question in words."""
        if (holder := message.handoffs.get(self.id.type)) and holder in self.props.handoffs:
            handoffs = message.handoffs | {self.id.type: None}  # If it is handed back, it stays here.
            return await ctx.forward(holder, message.model_copy(update={"handoffs": handoffs}))
        return await ModelRun(self._host(), ctx, message).chat()

    @overload
    async def complete(self, ctx: Context, prompt: str | ChatRequest, *, stream: bool = False) -> str: ...

    @overload
    async def complete(self, ctx: Context, prompt: str | ChatRequest, *, output: type[T]) -> T: ...

    @overload
    async def complete(self, ctx: Context, prompt: str | ChatRequest, *, output: Any) -> Any: ...

    async def complete(
        self, ctx: Context, prompt: str | ChatRequest, *, output: Any = str, stream: bool = False
    ) -> Any:
        """Have the model answer, with this agent's prompt and tools, as text or as the type `output`.

        It hands nothing off, and adds nothing to a user's history. It raises `Refused` if the model does not
        finish, and `ModelError` if its server fails or its output still does not fit after `output_retries`.
        """
        request = ChatRequest(user_id="", text=prompt) if isinstance(prompt, str) else prompt
        run = ModelRun(self._host(), ctx, request)
        return await run.complete(None if output is str else Output(output), stream=stream)

    async def on_usage(self, usage: Usage, ctx: Context) -> None:
        """Runs after each call of the model, as a part of the handler, so its changes count once."""

    def _host(self) -> Host:
        return Host(self, self.props, self._connections, self.on_usage)

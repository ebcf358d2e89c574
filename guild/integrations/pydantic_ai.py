"""`GuildDurability`, the capability that makes a Pydantic AI agent durable inside a handler."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from copy import copy
from typing import Any, ClassVar

from guild.builtin.model_turns import Answer
from guild.core.context import QUESTION_TIMEOUT, Context
from guild.core.durations import Duration
from guild.core.users import ToolUse
from guild.core.workflows.limits import LimitName
from guild.handling.context import current_context
from guild.integrations.common import Approval, Options, require, step

require("pydantic_ai", "pydantic-ai")

from pydantic_ai import durable_exec, messages
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT, DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied

__all__ = ["GuildDurability"]

_answer: ContextVar[Answer | None] = ContextVar("guild_answer", default=None)
"""Where the present run's text goes. Unlike `current_context`, it reaches into the model's step."""
_tool_call: ContextVar[str] = ContextVar("guild_tool_call", default="")


class GuildDurability(durable_exec.BaseDurabilityCapability[AgentDepsT]):
    """In a handler, each of the agent's model and tool calls is a step, and each approval a question.

    Outside a handler, and inside a step, the agent runs as it would without this.
    """

    engine_spec: ClassVar = durable_exec.DurabilityEngineSpec(
        engine_name="Guild",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=durable_exec.JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
    )

    def __init__(
        self,
        *,
        approval: Approval = "user",
        approval_timeout: Duration = QUESTION_TIMEOUT,
        limit: LimitName | None = None,
        stream: bool = True,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        """`approval` says who decides on the calls for which the agent wants approval.

        It is a list of user ids, or "user", or a function of the tool's name and arguments that returns
        either, or None to let the call pass. The last three parameters are Pydantic AI's own.
        """
        self._options = Options(approval, approval_timeout, limit, stream)
        self._own_handler = event_stream_handler
        super().__init__(models=models, name=name, event_stream_handler=self._relay)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        """An agent needs no name here, since steps that have the same one are numbered."""
        if self.name or agent.name:
            return super().for_agent(agent)
        named = copy(self)
        named.name = "agent"
        return named.for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return current_context() is not None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Pydantic AI streams the model's answer only if this is true."""
        ctx = current_context()
        return self._own_handler is not None or (ctx is not None and self._options.streams_to(ctx))

    def get_durable_operation_backend(self) -> durable_exec.DurableOperationBackend[Any]:
        return _Steps(self, self._options.limit, records_events=self._own_handler is not None)

    async def durable_sleep(self, seconds: float) -> None:
        await _handler().sleep(max(seconds, 0))

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: Any) -> Any:
        guild = current_context()
        token = _answer.set(Answer(guild) if guild and self._options.streams_to(guild) else None)
        try:
            return await super().wrap_run(ctx, handler=handler)
        finally:
            _answer.reset(token)

    async def after_model_request(
        self, ctx: RunContext[AgentDepsT], *, request_context: Any, response: messages.ModelResponse
    ) -> messages.ModelResponse:
        if answer := _answer.get():
            await answer.end_round(
                "".join(p.content for p in response.parts if isinstance(p, messages.TextPart))
            )
        return response

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: messages.ToolCallPart, **rest: Any
    ) -> Any:
        if (guild := current_context()) is None:
            return await super().wrap_tool_execute(ctx, call=call, **rest)
        await guild.show(use := _use_of(call))
        token = _tool_call.set(f" {call.tool_call_id}")
        try:
            result = await super().wrap_tool_execute(ctx, call=call, **rest)
        except Exception as error:
            if not isinstance(error, ApprovalRequired | CallDeferred):
                await guild.show(use.model_copy(update={"status": "failed"}))
            raise
        finally:
            _tool_call.reset(token)
        await guild.show(use.model_copy(update={"status": "done"}))
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if (guild := current_context()) is None:
            return None
        results = DeferredToolResults()
        for call in requests.approvals:
            refusal = await self._options.refusal_of(_use_of(call), guild)
            results.approvals[call.tool_call_id] = ToolDenied(refusal) if refusal else True
        return results

    async def _relay(
        self, ctx: RunContext[AgentDepsT], events: AsyncIterable[messages.AgentStreamEvent]
    ) -> None:
        async def shown() -> AsyncIterator[messages.AgentStreamEvent]:
            async for event in events:
                if answer := _answer.get():
                    await answer.show(_text_of(event))
                yield event

        stream = shown()
        if self._own_handler:
            await self._own_handler(ctx, stream)
        async for _ in stream:
            pass


class _Steps(durable_exec.JournalCallableOperationBackend[None]):
    def __init__(self, owner: GuildDurability[Any], limit: LimitName | None, *, records_events: bool) -> None:
        config = durable_exec.RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=owner.name, default_model_id=owner.default_model_id, config=config)
        self._limit, self._records_events = limit, records_events

    async def execute(
        self,
        *,
        operation_id: durable_exec.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        async def run() -> Any:
            return await body()

        ctx = current_context()
        if ctx is None or (
            isinstance(operation_id, durable_exec.EventStreamHandlerId) and not self._records_events
        ):
            return await body()
        limit = self._limit if isinstance(operation_id, durable_exec.ModelRequestId) else None
        # With its call's id in the name, a tool's step cannot be taken for that of a call beside it.
        return await step(ctx, name + _tool_call.get(), run, limit=limit)


def _handler() -> Context:
    ctx = current_context()
    assert ctx
    return ctx


def _use_of(call: messages.ToolCallPart) -> ToolUse:
    return ToolUse(id=call.tool_call_id, name=call.tool_name, arguments=call.args_as_dict(), status="running")


def _text_of(event: messages.AgentStreamEvent) -> str:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return ""

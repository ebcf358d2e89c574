"""`durable`, which makes an agent of the OpenAI Agents SDK durable inside a handler."""

import inspect
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from jsonschema import Draft202012Validator
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError

from guild.builtin.model_turns import Answer
from guild.core.context import QUESTION_TIMEOUT, Context
from guild.core.durations import Duration
from guild.core.users import ToolUse
from guild.core.workflows.limits import LimitName
from guild.handling.context import current_context
from guild.integrations.common import Approval, Options, require, step

require("agents", "openai-agents")

from agents.items import TResponseStreamEvent
from agents.models.default_models import get_default_model_settings
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext
from openai.types import responses

import agents

__all__ = ["durable"]

AgentT = TypeVar("AgentT", bound=agents.Agent[Any])

_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)
_USAGE = TypeAdapter(agents.Usage)
_CONTENT = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)


def durable(
    agent: AgentT,
    *,
    approval: Approval = "user",
    approval_timeout: Duration = QUESTION_TIMEOUT,
    limit: LimitName | None = None,
    stream: bool = True,
    model_provider: agents.ModelProvider | None = None,
) -> AgentT:
    """A copy of the agent, for `Runner`. In a handler, each of its model and tool calls is a step.

    So are those of the agents that it hands off to. `approval` says who decides on the calls of a tool with
    `needs_approval`: a list of user ids, or "user", or a function of the tool's name and arguments that
    returns either, or None to let the call pass. `model_provider` finds a model that is given by name.
    """
    options = Options(approval, approval_timeout, limit, stream)
    return _Team(options, model_provider or agents.MultiProvider()).member(agent)


class _Team:
    """An agent and those that it hands off to, each of which is copied once."""

    def __init__(self, options: Options, provider: agents.ModelProvider) -> None:
        self._options, self._provider = options, provider
        self._copies: dict[int, tuple[object, Any]] = {}

    def member(self, agent: AgentT) -> AgentT:
        if isinstance(agent.model, _Model):
            return agent
        if id(agent) not in self._copies:
            self._copies[id(agent)] = agent, (made := copy(agent))
            made.__class__ = self._subclass(type(agent))
            made.model = _Model(agent.model, self._provider, self._options)
            made.handoffs = list(map(self._handoff, agent.handoffs))
        member: AgentT = self._copies[id(agent)][1]
        return member

    def _subclass(self, cls: type[AgentT]) -> type[AgentT]:
        """Tools are wrapped when a run asks for them, since those of MCP servers are not known before."""

        async def get_all_tools(agent: AgentT, run_context: Any) -> list[agents.Tool]:
            tools = await cls.get_all_tools(agent, run_context)
            if (ctx := current_context()) is None:
                return tools
            return [
                _Tool(each, self._options, ctx).wrapped() if isinstance(each, agents.FunctionTool) else each
                for each in tools
            ]

        return type(cls.__name__, (cls,), {"get_all_tools": get_all_tools})

    def _handoff(self, given: Any) -> Any:
        if not isinstance(given, agents.Handoff):
            return self.member(given)

        async def invoke(run_context: Any, arguments: str) -> Any:
            return self.member(await given.on_invoke_handoff(run_context, arguments))

        return replace(given, on_invoke_handoff=invoke)


class _Reply(BaseModel):
    """A model's response as the journal has it. Part of the storage format."""

    output: list[dict[str, Any]]
    usage: dict[str, Any]
    response_id: str | None
    request_id: str | None = None

    def items(self) -> list[responses.ResponseOutputItem]:
        # As the SDK reads a server's response: it keeps the fields that it does not know.
        return responses.Response.model_construct(output=self.output).output

    def text(self) -> str:
        parts = (part for item in self.output if item.get("type") == "message" for part in item["content"])
        return "".join(part["text"] for part in parts if part.get("type") == "output_text")


class _Model(agents.Model):
    def __init__(
        self, given: agents.Model | str | None, provider: agents.ModelProvider, options: Options
    ) -> None:
        self._given, self._provider, self._options = given, provider, options

    @cached_property
    def _model(self) -> agents.Model:
        return self._given if isinstance(self._given, agents.Model) else self._provider.get_model(self._given)

    def get_default_model_settings(self) -> agents.ModelSettings | None:
        if isinstance(self._given, agents.Model):
            return self._given.get_default_model_settings()
        return get_default_model_settings(self._given)

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)

    async def get_response(self, *args: Any, **named: Any) -> agents.ModelResponse:
        if (ctx := current_context()) is None:
            return await self._model.get_response(*args, **named)
        reply = await self._reply(ctx, args, named)
        usage = _USAGE.validate_python(reply.usage)
        return agents.ModelResponse(reply.items(), usage, reply.response_id, reply.request_id)

    async def stream_response(self, *args: Any, **named: Any) -> AsyncIterator[TResponseStreamEvent]:
        """In a handler, the events come once the step has ended, since a replay must give the same ones."""
        if (ctx := current_context()) is None:
            async for event in self._model.stream_response(*args, **named):
                yield event
            return
        reply = await self._reply(ctx, args, named)
        if text := reply.text():
            yield responses.ResponseTextDeltaEvent.model_construct(
                type="response.output_text.delta", delta=text
            )
        response = responses.Response.model_construct(
            id=reply.response_id, output=reply.output, usage=reply.usage, status="completed"
        )
        yield responses.ResponseCompletedEvent.model_construct(type="response.completed", response=response)

    async def _reply(self, ctx: Context, args: tuple[Any, ...], named: dict[str, Any]) -> _Reply:
        schema = (
            inspect.signature(agents.Model.get_response).bind(self, *args, **named).arguments["output_schema"]
        )
        streams = self._options.streams_to(ctx) and (schema is None or schema.is_plain_text())
        answer = Answer(ctx)

        async def call() -> _Reply:
            if streams:
                with suppress(NotImplementedError):  # Many models of people's own cannot stream.
                    return await _streamed(self._model.stream_response(*args, **named), answer)
            whole = await self._model.get_response(*args, **named)
            return _recorded(whole.output, whole.usage, whole.response_id, whole.request_id)

        reply = await step(ctx, "model", call, limit=self._options.limit)
        if streams:
            await answer.end_round(reply.text())
        return reply


async def _streamed(events: AsyncIterator[TResponseStreamEvent], answer: Answer) -> _Reply:
    response, done = None, []
    async for event in events:
        if event.type == "response.output_text.delta":
            await answer.show(event.delta)
        elif event.type == "response.output_item.done":
            done.append(event.item)
        elif event.type == "response.completed":
            response = event.response
    if response is None:
        raise agents.ModelBehaviorError("The model did not finish its response.")
    counts = response.usage.to_dict(warnings=False) if response.usage else {}
    usage = _USAGE.validate_python({"requests": 1} | {name: n for name, n in counts.items() if n is not None})
    return _recorded(response.output or done, usage, response.id, None)


def _recorded(
    output: list[Any], usage: agents.Usage, response_id: str | None, request_id: str | None
) -> _Reply:
    return _Reply(
        output=[
            item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False) for item in output
        ],
        usage=_USAGE.dump_python(usage, mode="json", warnings=False),
        response_id=response_id,
        request_id=request_id,
    )


class _Tool:
    """It asks for approval itself, where the SDK would end the run with an interruption."""

    def __init__(self, tool: agents.FunctionTool, options: Options, ctx: Context) -> None:
        self._tool, self._options, self._ctx = tool, options, ctx

    def wrapped(self) -> agents.FunctionTool:
        tool = copy(self._tool)
        # The tool's timeout still applies inside the step, and so not to the wait for an approval.
        tool.on_invoke_tool, tool.needs_approval, tool.timeout_seconds = self._invoke, False, None
        return tool

    async def _invoke(self, context: ToolContext[Any], written: str) -> Any:
        ctx, tool, arguments = self._ctx, self._tool, _arguments(written)
        use = ToolUse(id=context.tool_call_id, name=tool.name, arguments=arguments, status="running")

        async def needs_approval() -> bool:
            if not callable(tool.needs_approval):
                return tool.needs_approval
            # The rule would not see what the tool gets, if a value were converted or a default filled in.
            fields, validator = (
                tool.params_json_schema.get("properties", {}),
                Draft202012Validator(tool.params_json_schema),
            )
            if fields.keys() - arguments.keys() or not validator.is_valid(arguments):
                return True
            needed = tool.needs_approval(context, arguments, use.id)
            return bool(await needed if inspect.isawaitable(needed) else needed)

        async def run() -> Any:
            return _storable(
                await invoke_function_tool(function_tool=tool, context=context, arguments=written)
            )

        needed = tool.needs_approval and await step(ctx, f"check {tool.name} {use.id}", needs_approval)
        if needed and (refusal := await self._options.refusal_of(use, ctx)):
            return refusal
        await ctx.show(use)
        try:
            result = await step(ctx, f"tool {tool.name} {use.id}", run)
        except Exception:
            await ctx.show(use.model_copy(update={"status": "failed"}))
            raise
        await ctx.show(use.model_copy(update={"status": "done"}))
        return result


def _arguments(written: str) -> dict[str, Any]:
    """Text that is no JSON object is shown as it is, since a tool may still make something of it."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(written or "{}"), dict):
            return arguments
    return {"input": written}


def _storable(result: Any) -> Any:
    """A step can record a model or JSON data. Of anything else, the SDK would give the model its text."""
    if isinstance(result, list | tuple) and result and all(isinstance(each, _CONTENT) for each in result):
        return [each.model_dump(mode="json", exclude_none=True) for each in result]
    try:
        return result if isinstance(result, BaseModel) else _JSON.validate_python(result, strict=True)
    except ValidationError:
        return str(result)

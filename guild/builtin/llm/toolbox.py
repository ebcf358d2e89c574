"""All of an agent's tools: what the model is offered, what its calls come to, and the running of those."""

from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any

import orjson
from pydantic import ValidationError

from guild.builtin.llm.calls import Result, Tool, ToolCall
from guild.builtin.llm.completion import RequestedCall
from guild.builtin.llm.connections import Connections
from guild.builtin.llm.functions import functions_of, tool_context
from guild.builtin.llm.handlers import ask_handler, find_tools
from guild.builtin.llm.props import LLMAgentProps
from guild.builtin.llm.schemas import function_name, problems, written_out
from guild.builtin.model_turns import approver_ids, seek_approval
from guild.core.context import Context
from guild.core.errors import AskTimeout, DefinitionError, Refused, StepTimeout, did_you_mean
from guild.core.users import ToolUse, shortened

_DEEPEST = 32
"""Arguments that are nested deeper are left out of what the user is shown."""
_LARGEST_SHARE = 8
"""A result takes at most this fraction of `max_message_bytes`, which leaves room for JSON's escapes."""


class Toolbox:
    def __init__(
        self, agent: object, props: LLMAgentProps, connections: Connections, ctx: Context, user_id: str
    ) -> None:
        self._agent, self._props, self._mcp, self._ctx = agent, props, connections.mcp, ctx
        self._functions = functions_of(type(agent))
        self._user_id = user_id

    # Inside the model's step

    async def tools(self, *, handoffs: bool) -> dict[str, Tool]:
        found = [function.tool for function in self._functions.values()]
        found += await find_tools(self._props, self._ctx, self._user_id)
        found += [tool async for tool in self._mcp_tools()]
        tools: dict[str, Tool] = {}
        for tool in found:
            if tools.setdefault(tool.name, tool) is not tool:
                raise DefinitionError(f"Two tools would have the name {tool.name!r}. Rename or drop one.")
        return {name: tool for name, tool in tools.items() if handoffs or tool.kind != "handoff"}

    async def _mcp_tools(self) -> AsyncIterator[Tool]:
        for server, props in self._props.mcp_servers.items():
            listed = {each.name: each for each in await self._mcp[server].tools(self._props.tool_timeout)}
            approvals = self._props.mcp_approvals(server)
            for name in (*approvals, *(props.only or ())):
                if name not in listed:
                    hint = did_you_mean(name, listed) or f" It has: {', '.join(listed) or 'none'}."
                    raise DefinitionError(f"The MCP server {server!r} has no tool {name!r}.{hint}")
            for name in listed if props.only is None else props.only:
                about = listed[name].description or "", written_out(listed[name].input_schema)
                yield Tool(
                    function_name(server, name), *about, "mcp", server, name, approval=approvals.get(name)
                )

    def plan(
        self, requested: Sequence[RequestedCall], tools: Mapping[str, Tool], spare_ids: Sequence[str]
    ) -> list[ToolCall]:
        calls: dict[str, ToolCall] = {}
        handed_off = False
        for each, spare_id in zip(requested, spare_ids, strict=True):
            id = each.id if each.id and each.id not in calls else spare_id
            calls[id] = call = ToolCall(id=id, name=each.name, attached=each.attached)
            call.problem = self._plan(call, each.arguments.strip() or "{}", tools)
            if call.hands_off and handed_off:
                call.problem = "The conversation can be handed to only one agent."
            handed_off |= call.hands_off
        return list(calls.values())

    def _plan(self, call: ToolCall, written: str, tools: Mapping[str, Tool]) -> str:
        """Fill in the call, and return what is wrong with it."""
        try:
            arguments = orjson.loads(written)
        except orjson.JSONDecodeError as error:
            return f"The arguments are not JSON: {error}."
        if not isinstance(arguments, dict):
            return "The arguments must be one JSON object."
        call.arguments = written
        if (tool := tools.get(call.name)) is None:
            return f"There is no tool {call.name!r}. There are: {', '.join(tools) or 'none'}."
        try:
            call.payload = orjson.dumps(arguments := tool.prepare(arguments)).decode()
        except ValidationError as error:
            return f"The arguments do not fit: {problems(error)}."
        except orjson.JSONEncodeError:
            return "The arguments are nested too deeply."
        call.kind, call.to, call.type = tool.kind, tool.to, tool.type
        call.approvers = approver_ids(
            tool.approval(arguments) if callable(tool.approval) else tool.approval, self._ctx
        )
        return ""

    # In the handler

    async def run(self, call: ToolCall, step: str, id: str) -> str:
        """Run a call, once it is approved, and return its result for the model."""
        ctx, props, arguments = self._ctx, self._props, orjson.loads(call.arguments)
        use = ToolUse(id=id, name=call.name, arguments=_shallow(arguments, _DEEPEST), status="running")
        if call.problem:
            result = Result.failed(call.problem)
        elif refusal := await seek_approval(
            ctx, use, call.approvers, props.approval_timeout, orjson.loads(call.payload)
        ):
            result = Result.refused(refusal)
        else:
            await ctx.show(use)
            result = await self._told(call, self._dispatch(call, step))
        shown = result.text if props.show_tool_results else None
        await ctx.show(use.model_copy(update={"status": result.status, "result": shown}))
        return result.text

    async def _dispatch(self, call: ToolCall, step: str) -> Result:
        async def run_in_step() -> Result:
            return await self._told(call, self._invoke(call, step))

        match call.kind:
            case "handoff":
                return Result(text=f"The conversation is now with {call.to}.")
            case "handler":
                return await ask_handler(call, self._ctx, self._props.tool_timeout)
            case "inline":
                return await self._invoke(call, step)
            case "step" | "mcp":
                return await self._ctx.step(step, run_in_step, timeout=self._props.tool_timeout)

    async def _invoke(self, call: ToolCall, step: str) -> Result:
        arguments = orjson.loads(call.payload)
        if call.to not in (self._mcp if call.kind == "mcp" else self._functions):
            return Result.failed("The tool has been removed, and did not run.")
        if call.kind == "mcp":
            return await self._mcp[call.to].call(call.type, arguments)
        return Result(
            text=await self._functions[call.to].call(self._agent, arguments, tool_context(self._ctx, step))
        )

    async def _told(self, call: ToolCall, running: Awaitable[Result]) -> Result:
        """Like a user, the model learns a refusal's reason, but not an exception's text."""
        try:
            result = await running
        except Refused as refusal:
            result = Result.refused(refusal.reason)
        except (AskTimeout, StepTimeout):
            result = Result.unknown()
        except Exception:
            self._ctx.logger.exception("A tool failed", tool=call.name)
            result = Result.failed("The tool failed.")
        result.text = shortened(result.text, self._ctx.settings.max_message_bytes // _LARGEST_SHARE)
        return result


def _shallow(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return {name: _shallow(each, depth - 1) for name, each in value.items()} if depth else None
    if isinstance(value, list):
        return [_shallow(each, depth - 1) for each in value] if depth else None
    return value

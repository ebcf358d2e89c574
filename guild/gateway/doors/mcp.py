"""The MCP door: the handlers in `gateway.mcp_tools` as tools, called in the name of the token's user."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from guild.core.errors import GuildError
from guild.core.outcomes import Chunk
from guild.core.users import Question
from guild.gateway.caller import Gateway
from guild.gateway.doors import mcp_sessions
from guild.gateway.doors.exchange import Exchange
from guild.gateway.doors.mcp_calls import Position, ToolCall, as_mcp_errors, has_forms, tools_of
from guild.gateway.doors.mcp_forms import request_for

_Context = ServerRequestContext[Any, Any]
_Result = types.CallToolResult | types.InputRequiredResult


@asynccontextmanager
async def serve(gateway: Gateway) -> AsyncIterator[ASGIApp]:
    server = Server(gateway.access.guild.id, version="1", on_list_tools=_list_tools, on_call_tool=_call_tool)
    # The gateway's own guard checks hosts and origins.
    sdk = StreamableHTTPSessionManager(
        server, stateless=True, max_request_body_size=gateway.limits.max_body_bytes
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = await Exchange.begin(gateway, scope, receive, send)
        if mcp_sessions.is_wanted(exchange):
            await mcp_sessions.serve(exchange, sdk.handle_request)
        elif exchange.json().get("method") == "tools/call":
            await exchange.stream(sdk.handle_request)
        else:
            await exchange.answer(sdk.handle_request)

    async with sdk.run():
        yield app


async def _list_tools(ctx: _Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
    assert ctx.request
    with as_mcp_errors():
        tools = await tools_of(Exchange.of(ctx.request))
    return types.ListToolsResult(tools=[tool.describe() for tool in tools.values()])


async def _call_tool(ctx: _Context, params: types.CallToolRequestParams) -> _Result:
    assert ctx.request
    exchange, state = Exchange.of(ctx.request), params.request_state
    position = Position.new() if state is None else Position.read(state, exchange.caller.user.id)
    if position is None:
        raise MCPError(types.INVALID_PARAMS, "That is not a requestState of yours. Send it back unchanged.")
    call = ToolCall(exchange, position)
    try:
        with as_mcp_errors():
            if state is None:
                await call.start(params)
            else:
                for question in await call.questions():
                    await call.answer(question, (params.input_responses or {}).get(question.id))
            return await _follow(ctx, call)
    except asyncio.CancelledError:
        # A client cancels by closing its connection.
        with anyio.CancelScope(shield=True), suppress(GuildError):
            await call.cancel()
        raise


async def _follow(ctx: _Context, call: ToolCall) -> _Result:
    async for event in call.follow(may_ask=has_forms(ctx.session.client_capabilities)):
        if isinstance(event, Chunk):
            await ctx.session.report_progress(call.position.progress, message=event.text)
        elif isinstance(event, Question):
            return types.InputRequiredResult(
                input_requests={event.id: request_for(event)}, request_state=call.state
            )
        else:
            return event
    # This gateway is stopping. A state with no request makes the client call again, and go on at another.
    return types.InputRequiredResult(request_state=call.state)

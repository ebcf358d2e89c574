"""Tool calls for clients of MCP 2025-11-25 and earlier, which expect a session.

The SDK keeps a session in one process's memory, and without one it can neither ask, cancel nor resume. Here
the ids that the client echoes carry all that is needed, so each of its requests may go to another gateway:

- The session's id is random, and says whether the client has forms. With a request's id, it labels a call.
- The id of a question's request has that label, and the question's id.
- The id of an event in a call's stream is the call's position.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, TypeVar

from mcp import MCPError, types
from mcp.server.streamable_http import LAST_EVENT_ID_HEADER, MCP_SESSION_ID_HEADER
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from pydantic import BaseModel, ValidationError
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guild.core.errors import InvalidValue
from guild.core.ids import derive_id
from guild.core.outcomes import Chunk
from guild.core.users import Question
from guild.gateway.doors.exchange import Exchange
from guild.gateway.doors.mcp_calls import Position, ToolCall, as_mcp_errors, has_forms
from guild.gateway.doors.mcp_forms import request_for

_Model = TypeVar("_Model", bound=BaseModel)

_HAS_FORMS = "-forms"
_RECONNECT_MS = 1000
_LONGEST_ID = 256


def is_wanted(exchange: Exchange) -> bool:
    return exchange.request.headers.get(MCP_PROTOCOL_VERSION_HEADER) in (None, *HANDSHAKE_PROTOCOL_VERSIONS)


async def serve(exchange: Exchange, sdk: ASGIApp) -> None:
    """Whatever is not a part of a tool call, or is malformed, goes to the SDK."""
    request = exchange.request
    if request.method == "GET" and LAST_EVENT_ID_HEADER in request.headers:
        position = Position.read(request.headers[LAST_EVENT_ID_HEADER], exchange.caller.user.id)
        if position is None or position.request_id is None:
            raise InvalidValue("Last-Event-ID is not the id of an event of yours. Send it back unchanged.")
        return await exchange.stream(_stream(exchange, position, None))
    match _read(exchange) if request.method == "POST" else None:
        case types.JSONRPCRequest(method="initialize", params=params):
            sdk = _with_session(sdk, _parsed(types.InitializeRequestParams, params))
        case types.JSONRPCRequest(method="tools/call", id=request_id, params=params):
            call = _parsed(types.CallToolRequestParams, params)
            if call is None:
                return await exchange.answer(sdk)
            position = Position.new(_label(exchange, request_id))
            position.request_id, position.progress_token = request_id, (call.meta or {}).get("progress_token")
            if max(len(str(request_id)), len(str(position.progress_token))) > _LONGEST_ID:
                raise InvalidValue(
                    f"A request's id and progress token may have {_LONGEST_ID} characters each."
                )
            return await exchange.stream(_stream(exchange, position, call))
        case types.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request_id}):
            await ToolCall(exchange, Position.new(_label(exchange, request_id))).cancel()
        case types.JSONRPCResponse(id=str(request_id), result=result):
            await _answer(exchange, request_id, _parsed(types.ElicitResult, result))
            sdk = Response(status_code=202)
        case types.JSONRPCError(id=str(request_id)):
            await _answer(exchange, request_id, types.ElicitResult(action="cancel"))
            sdk = Response(status_code=202)
    return await exchange.answer(sdk)


def _read(exchange: Exchange) -> types.JSONRPCMessage | None:
    with suppress(ValidationError):
        return types.jsonrpc_message_adapter.validate_python(exchange.json(), by_name=False)
    return None


def _parsed(model: type[_Model], data: dict[str, Any] | None) -> _Model | None:
    with suppress(ValidationError):
        return model.model_validate(data, by_name=False)
    return None


def _with_session(sdk: ASGIApp, client: types.InitializeRequestParams | None) -> ASGIApp:
    session = secrets.token_hex(16) + (_HAS_FORMS if client and has_forms(client.capabilities) else "")

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_session(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[MCP_SESSION_ID_HEADER] = session
            await send(message)

        await sdk(scope, receive, send_with_session)

    return app


def _label(exchange: Exchange, request_id: object) -> str | None:
    session = exchange.request.headers.get(MCP_SESSION_ID_HEADER)
    return session and derive_id(f"{session} {request_id!r}")


async def _answer(exchange: Exchange, request_id: str, response: types.ElicitResult | None) -> None:
    label, _, rest = request_id.partition(" ")
    call = ToolCall(exchange, Position.new(label))
    for question in await call.questions():
        if question.id == rest.partition(" ")[0]:
            await call.answer(question, response)


def _stream(exchange: Exchange, position: Position, params: types.CallToolRequestParams | None) -> ASGIApp:
    events = _events(exchange, ToolCall(exchange, position), params)
    return EventSourceResponse(events, ping=exchange.caller.gateway.limits.keepalive)


async def _events(
    exchange: Exchange, call: ToolCall, params: types.CallToolRequestParams | None
) -> AsyncIterator[ServerSentEvent]:
    """Start the call if there are `params`, and follow it. If this ends early, the client reconnects."""
    headers, position = exchange.request.headers, call.position
    may_ask = headers.get(MCP_SESSION_ID_HEADER, "").endswith(_HAS_FORMS)
    try:
        with as_mcp_errors():
            if params:
                await call.start(params)
            # Earlier clients fail on an event with no data.
            if headers.get(MCP_PROTOCOL_VERSION_HEADER) == LATEST_HANDSHAKE_VERSION:
                yield ServerSentEvent("", id=call.state, retry=_RECONNECT_MS)
            async for event in call.follow(may_ask=may_ask):
                if isinstance(event, types.CallToolResult):
                    yield _response(position, event)
                elif isinstance(event, Question) or position.progress_token is not None:
                    yield _event(_report(position, event), call.state)
    except MCPError as error:
        yield _event(types.JSONRPCError(jsonrpc="2.0", id=position.request_id, error=error.error))


def _report(position: Position, event: Chunk | Question) -> types.JSONRPCMessage:
    if isinstance(event, Question):
        request_id = f"{position.ticket.partition('.')[0]} {event.id} {position.cursor}"
        return types.JSONRPCRequest(jsonrpc="2.0", id=request_id, **_fields(request_for(event)))
    params = {"progressToken": position.progress_token, "progress": position.progress, "message": event.text}
    return types.JSONRPCNotification(jsonrpc="2.0", method="notifications/progress", params=params)


def _response(position: Position, result: types.CallToolResult) -> ServerSentEvent:
    assert position.request_id is not None
    fields = _fields(result)
    del fields["resultType"]
    return _event(types.JSONRPCResponse(jsonrpc="2.0", id=position.request_id, result=fields))


def _fields(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _event(message: types.JSONRPCMessage, event_id: str | None = None) -> ServerSentEvent:
    return ServerSentEvent(
        message.model_dump_json(by_alias=True, exclude_none=True), event="message", id=event_id
    )

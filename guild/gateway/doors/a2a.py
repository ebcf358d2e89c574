"""The A2A door. A task is a turn and a context is a thread, so tasks live in Redis and not in a gateway."""

import asyncio
import heapq
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NoReturn

from a2a import types
from a2a.helpers import get_data_parts, get_message_text
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.task import (
    ListTasksCursor,
    apply_history_length,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_history_length,
    validate_page_size,
)
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guild.builtin.a2a.parts import read_parts
from guild.core.errors import GuildError, InvalidValue, LimitExceeded
from guild.core.ids import derive_id
from guild.core.users import Question
from guild.gateway.caller import Caller, Gateway
from guild.gateway.doors.a2a_card import agent_card
from guild.gateway.doors.a2a_tasks import STATES, split_task_id, task_id_of, task_of, updates
from guild.gateway.doors.exchange import Exchange
from guild.gateway.doors.turns import Turn, follow, read_turns
from guild.gateway.problems import Rejected, problem_for
from guild.gateway.schemas import Chat

_QUICK = ("GetTask", "CancelTask", "tasks/get", "tasks/cancel")
_OWN_CONTEXT = "a2a-"
"""The start of the id of a context that the door made, for a message that named none."""
_TAKEN_WITHIN = 30.0
_THREADS_AT_ONCE = 16


@asynccontextmanager
async def serve(gateway: Gateway) -> AsyncIterator[ASGIApp]:
    [route] = create_jsonrpc_routes(_Handler(), "/", _ContextBuilder(), enable_v0_3_compat=True)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await route.endpoint(Request(scope, receive))
        except _TurnedAway as refusal:
            raise refusal.error from None
        await response(scope, receive, send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].endswith(AGENT_CARD_WELL_KNOWN_PATH):
            if scope["method"] not in ("GET", "HEAD"):
                raise HTTPException(405, headers={"Allow": "GET, HEAD"})
            card = await agent_card(gateway, Request(scope).url)
            return await JSONResponse(agent_card_to_dict(card))(scope, receive, send)
        exchange = await Exchange.begin(gateway, scope, receive, send)
        exchange.allow_only_post()
        if not (request := exchange.json()):
            # The SDK's own parser lets broken Unicode through, and then cannot write its answer.
            mistake = JSONParseError(message="Send one JSON-RPC request, as a JSON object in UTF-8.")
            return await exchange.answer(JSONResponse(build_error_response(None, mistake)))
        return await (exchange.answer if request.get("method") in _QUICK else exchange.stream)(dispatch)

    yield app


class _ContextBuilder(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        state = {"headers": dict(request.headers), "exchange": Exchange.of(request)}
        return ServerCallContext(state=state)


class _TurnedAway(HTTPException):
    """Carries an error past the SDK, which lets only this class through, to be answered with its status."""

    def __init__(self, error: GuildError, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.error = error


@contextmanager
def _serving(context: ServerCallContext) -> Iterator[Exchange]:
    """The SDK would send the text of any error to the client, and some name Redis's address."""
    try:
        yield context.state["exchange"]
    except GuildError as error:
        problem = problem_for(error)
        if problem.retry_after is not None:
            raise _TurnedAway(error, problem.status, problem.detail) from None
        mistake = errors.InvalidParamsError if problem.status < 500 else errors.InternalError
        raise mistake(problem.detail) from None


class _Handler(RequestHandler):
    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with _serving(context) as exchange:
            turn, cursor = await _receive(exchange, params)
            if not params.configuration.return_immediately:
                async for _ in follow(exchange, turn, cursor):
                    pass
            return apply_history_length(task_of(turn), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _serving(context) as exchange:
            turn, cursor = await _receive(exchange, params)
            yield apply_history_length(task_of(turn), params.configuration)
            async for update in _updates(exchange, turn, cursor):
                yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _serving(context) as exchange:
            turn, cursor = await _find(exchange, params.id)
            if turn.ending:
                raise errors.UnsupportedOperationError("The task has ended. Get it to see how.")
            yield task_of(turn)
            async for update in _updates(exchange, turn, cursor):
                yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        validate_history_length(params)
        with _serving(context) as exchange:
            turn, _ = await _find(exchange, params.id)
            return apply_history_length(task_of(turn), params)

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _serving(context) as exchange:
            turn, _ = await _find(exchange, params.id)
            if not turn.ending:
                await exchange.caller.user.thread(turn.thread_id).cancel(turn.id)
                turn, _ = await _find(exchange, params.id)
            if turn.ending and turn.state != "cancelled":
                raise errors.TaskNotCancelableError("The task has ended already.")
            return task_of(turn)

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        validate_history_length(params)
        size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
        validate_page_size(size)
        last = decode_list_tasks_cursor(params.page_token) if params.page_token else None
        if params.page_token and not last:
            raise errors.InvalidParamsError("That is not a page token. Use the last page's nextPageToken.")
        page: list[Turn] = []
        total = 0
        with _serving(context) as exchange:
            async for turns in _matching(exchange, params):
                total += len(turns)
                page += [turn for turn in turns if not last or _place(turn).sort_key() < last.sort_key()]
                page = heapq.nlargest(size + 1, page, key=lambda turn: _place(turn).sort_key())
        return types.ListTasksResponse(
            tasks=[apply_history_length(task_of(turn), params) for turn in page[:size]],
            next_page_token=encode_list_tasks_cursor(_place(page[size - 1])) if len(page) > size else "",
            page_size=size,
            total_size=total,
        )

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is only the public card.")

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push


async def _updates(exchange: Exchange, turn: Turn, cursor: str) -> AsyncIterator[Event]:
    async for event in follow(exchange, turn, cursor):
        for update in updates(turn, event):
            yield update


async def _find(exchange: Exchange, task_id: str) -> tuple[Turn, str]:
    """A task's turn, and the cursor from which it goes on. Only the caller's own threads are looked in."""
    turn_id, thread_id = split_task_id(task_id)
    with suppress(InvalidValue):
        turns = await read_turns(exchange, thread_id)
        if turn_id in turns.by_id:
            return turns.by_id[turn_id], turns.cursor
    raise errors.TaskNotFoundError


async def _receive(exchange: Exchange, params: types.SendMessageRequest) -> tuple[Turn, str]:
    validate_history_length(params.configuration)
    if params.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError
    if any(part.HasField("url") for part in params.message.parts):
        raise errors.ContentTypeNotSupportedError("No file is fetched from an address. Send its bytes.")
    return await (_answer if params.message.task_id else _start)(exchange, params.message)


async def _start(exchange: Exchange, message: types.Message) -> tuple[Turn, str]:
    """It waits until the proxy has taken the message, because only then can every gateway find the task."""
    key = derive_id(message.message_id)
    thread_id = message.context_id or _OWN_CONTEXT + key
    target = str(message.metadata["target"]) if "target" in message.metadata else None
    chat = Chat(content=read_parts(message.parts), target=target, thread=thread_id)
    turns = await read_turns(exchange, thread_id)
    turn = turns.just_sent(await _send(exchange.caller, chat, key))
    if turn.message or turn.ending:
        return turn, turns.cursor
    with suppress(TimeoutError):
        async with asyncio.timeout(_TAKEN_WITHIN):
            async for event in follow(exchange, turn, turns.cursor):
                return turn, event.cursor
    detail = "The message is stored, but no worker has taken it yet. Send it again, with the same messageId."
    raise Rejected(503, "unavailable", detail, retry_after=1)


async def _send(caller: Caller, chat: Chat, key: str) -> str:
    """A client that never names a context would soon have `max_threads` of them, so the oldest makes room."""
    try:
        return (await caller.send(chat, key)).conversation_id
    except LimitExceeded as error:
        if error.limit == "max_threads":
            for info in reversed(await caller.user.threads()):
                thread = caller.user.thread(info.id)
                if info.id.startswith(_OWN_CONTEXT) and not await thread.turns():
                    await thread.delete()
                    return await _send(caller, chat, key)
        raise


async def _answer(exchange: Exchange, message: types.Message) -> tuple[Turn, str]:
    turn, cursor = await _find(exchange, message.task_id)
    if message.context_id not in ("", turn.thread_id):
        raise errors.InvalidParamsError("The task belongs to another context. Leave contextId out.")
    if turn.state != "asking":
        raise errors.UnsupportedOperationError(
            "The task waits for no input. Leave taskId out, to start another in the same context."
        )
    question = turn.questions.pop(next(iter(turn.questions)))
    await exchange.caller.user.answer(question.id, _value_of(message, question))
    return turn, cursor


def _value_of(message: types.Message, question: Question) -> object:
    """A data part is the answer as it is. Many clients send only text, which may then be JSON, yes or no."""
    if data := get_data_parts(message.parts):
        return data[0]
    text, wanted = get_message_text(message), question.schema.get("type")
    if wanted == "boolean":
        return {"yes": True, "true": True, "no": False, "false": False}.get(text.strip().lower(), text)
    with suppress(ValueError, RecursionError):
        return text if wanted == "string" else json.loads(text)
    return text


async def _matching(exchange: Exchange, params: types.ListTasksRequest) -> AsyncIterator[list[Turn]]:
    """The turns that pass the filters, a thread at a time."""
    since = params.status_timestamp_after.ToNanoseconds()
    ids = (
        [params.context_id]
        if params.context_id
        else [each.id for each in await exchange.caller.user.threads()]
    )
    for start in range(0, len(ids), _THREADS_AT_ONCE):
        some = ids[start : start + _THREADS_AT_ONCE]
        for turns in await asyncio.gather(*(read_turns(exchange, each) for each in some)):
            yield [
                turn
                for turn in turns.by_id.values()
                if (not params.status or params.status == STATES[turn.state]) and _nanoseconds(turn) >= since
            ]


def _place(turn: Turn) -> ListTasksCursor:
    return ListTasksCursor(_nanoseconds(turn), task_id_of(turn))


def _nanoseconds(turn: Turn) -> int:
    return round(turn.updated_at.timestamp() * 1000) * 10**6

"""The agent that stands for a user inside a guild. It has an instance for each of their threads.

It never waits: it sends a turn with `reply_to` and a timeout, and keeps the open turn and the queued
ones in its state. So alerts, cancels and further messages get through while a turn is open.
"""

import json
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Annotated

from pydantic import BaseModel, FailFast, TypeAdapter, ValidationError

from guild.builtin.history import History
from guild.builtin.proxy_state import ProxyState, Turn, TurnNote, chat_request
from guild.core.agent import Agent
from guild.core.codec import codec_for, plain_json
from guild.core.context import Context
from guild.core.errors import GuildError, Refused, UnknownAgent
from guild.core.handlers import event, message_handler
from guild.core.ids import DEFAULT_KEY, AgentId, TopicId
from guild.core.messages import TEXT, RawMessage, message_type
from guild.core.outcomes import FAILURE, Failure
from guild.core.threads import split_key
from guild.core.users import (
    AlertLevel,
    CancelTurns,
    ClearThread,
    ContentPart,
    EarlierHistory,
    SystemAlert,
    TextFormat,
    UserChatRequest,
    UserChatResponse,
    UserMessage,
    UserProxyAgentProps,
)

_PARTS: TypeAdapter[list[ContentPart]] = TypeAdapter(Annotated[list[ContentPart], FailFast()])
_ENDINGS = {FAILURE: Failure, UserChatResponse.__name__: UserChatResponse}
_agent_named = cache(AgentId.from_str)


@message_type("guild.ExpireHistory")
class ExpireHistory(BaseModel):
    """The proxy's reminder to itself, so that an absent user's history goes too."""


def _is_outcome(_: object, ctx: Context) -> bool:
    return ctx.in_reply_to is not None


class UserProxyAgent(Agent):
    """Takes a user's messages to the right agent, one turn at a time, and keeps their history."""

    scope = "user"
    props: UserProxyAgentProps
    state: ProxyState
    _keeps_nothing_by_task = True  # So one task may serve several users. A subclass does not inherit this.

    # This comes first and takes any type, so that no answer can pass for another message or fail to be read.
    @event(match=_is_outcome)
    async def end_turn(self, outcome: RawMessage, ctx: Context) -> None:
        turns = self.state.turns
        if not turns or turns[0].request_id != ctx.in_reply_to:
            return self._leave_if_blank(ctx)
        await self._enter(ctx)
        turn = turns.pop(0)
        try:
            ending = _read_outcome(outcome)
            if isinstance(ending, Failure):
                if ending.kind == "timeout":
                    # Otherwise the target's instance stays busy with it, and the next turn waits behind it.
                    await ctx.cancel(turn.asked.conversation_id)
                await self._fail(turn, ending, ctx)
            else:
                await self._answer(turn, ending, ctx)
        except GuildError as error:
            await self._fail(turn, Failure.of(error), ctx)
        return await self._open_next(ctx)

    @message_handler
    async def take_turn(self, message: UserMessage | UserChatRequest, ctx: Context) -> None:
        await self._enter(ctx)
        content, turns = message.content or "", self.state.turns
        turn = Turn(ctx.defer(), content, message.target or "")
        await ctx.show(message)
        if turns:
            turn.size = len(content.encode() if isinstance(content, str) else _PARTS.dump_json(content))
            room = ctx.settings.max_state_bytes // 4 - sum(queued.size for queued in turns)
            if len(turns) > self.props.max_queued_turns or turn.size > room:
                refusal = "Too many of your messages are waiting. Send this one again once they are answered."
                return await self._fail(turn, Failure(kind="busy", message=refusal), ctx)
        turns.append(turn)
        return await self._open_next(ctx)

    @event
    async def tell(self, message: UserChatResponse | SystemAlert, ctx: Context) -> None:
        await self._enter(ctx)
        await ctx.show(message)
        if isinstance(message, UserChatResponse):
            await self._record(message, ctx.conversation_id, ctx)

    @event
    async def note_turn(self, message: TurnNote, ctx: Context) -> None:
        if (turns := self.state.turns) and turns[0].asked.conversation_id == ctx.conversation_id:
            self.state.take_note(message)
            self._bound(ctx.now(), ctx)
        self._leave_if_blank(ctx)

    @message_handler
    async def cancel_turns(self, message: CancelTurns, ctx: Context) -> None:
        turns, self.state.turns = self.state.turns, []
        for turn in turns:
            if message.only in (None, turn.asked.conversation_id):
                await ctx.cancel(turn.asked.conversation_id)
                await self._fail(turn, Failure(kind="cancelled", message=""), ctx)
            else:
                self.state.turns.append(turn)
        await self._open_next(ctx)
        self._leave_if_blank(ctx)

    @message_handler
    async def clear(self, message: ClearThread, ctx: Context) -> None:
        await self._enter(ctx)
        self.state.history, self.state.rounds, self.state.handoffs = History(), [], {}
        await ctx.show(message)  # type: ignore[arg-type]

    @event
    async def expire_history(self, message: ExpireHistory, ctx: Context) -> None:
        self.state.reminder_due = None
        await self._bound_history(ctx.now(), ctx)
        self._leave_if_blank(ctx)

    async def _enter(self, ctx: Context) -> None:
        """Check that the message is for this user, and bring a history of format 1 into the transcript."""
        user, state = split_key(self.id.key)[0], self.state
        if ctx.user_id != user or self.props.user_id not in (None, user):
            raise Refused(
                f"{self.id.type} does not serve this user under this key. "
                "Reach a user with guild.user(id) or ctx.tell_user(), not with send()."
            )
        if not state.transcribed:
            state.transcribed = True
            await ctx.show(EarlierHistory(entries=list(state.history)))  # type: ignore[arg-type]

    def _leave_if_blank(self, ctx: Context) -> None:
        """A message that comes late must not bring back a thread that was deleted or forgotten."""
        if not (self.state.transcribed or self.state.turns or self.state.history):
            ctx.delete_self()

    async def _open_next(self, ctx: Context) -> None:
        turns = self.state.turns
        while turns and not turns[0].request_id:
            try:
                await self._open(turns[0], ctx)
            except GuildError as error:
                await self._fail(turns[0], Failure.of(error), ctx)
            if not turns[0].request_id:
                del turns[0]

    async def _open(self, turn: Turn, ctx: Context) -> None:
        props, content, history, now = self.props, turn.content, self.state.history, ctx.now()
        self._bound(now, ctx)
        notes = self.state.notes(rounds=props.include_message_history)
        request = chat_request(
            *split_key(self.id.key), content, history if props.include_message_history else None, notes
        )
        destination = await self._destination(turn, request, ctx)
        try:
            if isinstance(destination, TopicId):
                await ctx.publish(destination, request, on_behalf_of=turn.asked)
            else:
                turn.request_id = await ctx.send(
                    destination,
                    request,
                    reply_to=self.id,
                    timeout=props.turn_timeout,
                    on_behalf_of=turn.asked,
                )
        except UnknownAgent:
            raise Refused("The agent that takes this message is not available. Try again later.") from None
        turn.content, turn.size = "", 0
        history.add(
            "user", content, TextFormat.PLAIN, at=now, conversation_id=turn.asked.conversation_id, props=props
        )
        await self._bound_history(now, ctx)
        if isinstance(destination, TopicId):
            await self._answer(turn, UserChatResponse(content=""), ctx)

    async def _destination(self, turn: Turn, request: RawMessage, ctx: Context) -> AgentId | TopicId:
        default = self.props.default_target
        if not turn.target:
            if destination := ctx.route(request) or (default and _agent_named(default)):
                return destination
        elif turn.target == default:
            return _agent_named(default)
        # The cached directory will do, unless it would turn the user away.
        for workers in (False, True):
            offered = [agent.id for agent in await ctx.directory(workers=workers) if agent.user_facing]
            if turn.target in offered:
                return AgentId(turn.target, DEFAULT_KEY)
        problem = (
            f"There is no agent {turn.target[:80]!r} to talk to." if turn.target else "Say whom this is for."
        )
        choices = ", ".join(dict.fromkeys([*([default] if default else []), *offered]))
        raise Refused(
            f"{problem} Choose from: {choices}." if choices else "No agent takes messages from users."
        )

    async def _answer(self, turn: Turn, response: UserChatResponse, ctx: Context) -> None:
        await ctx.show(response, ends=turn.asked)
        await ctx.reply(turn.asked, response)
        if response.content:
            await self._record(response, turn.asked.conversation_id, ctx)

    async def _fail(self, turn: Turn, failure: Failure, ctx: Context) -> None:
        """End a turn with an alert. It gives a refusal's reason, but only a reference for any other error."""
        reference = turn.asked.conversation_id
        match failure.kind:
            case "refused" | "busy":
                title, text, level = "Not possible", failure.message, AlertLevel.WARNING
            case "cancelled" | "superseded":
                title, text, level = "Cancelled", "Your message was cancelled.", AlertLevel.INFO
            case "timeout":
                title, text, level = (
                    "No answer",
                    "No answer came in time. Please try again.",
                    AlertLevel.ERROR,
                )
            case "error":
                title, text, level = (
                    "Something went wrong",
                    "Your message could not be answered.",
                    AlertLevel.ERROR,
                )
        if level is AlertLevel.ERROR:
            ctx.logger.warning(
                "A turn failed", reference=reference, kind=failure.kind, error_type=failure.error_type
            )
        alert = SystemAlert(title=title, content=f"{text} (reference {reference})", level=level)
        await ctx.show(alert, ends=turn.asked)
        await ctx.reply(turn.asked, Failure(kind=failure.kind, message=alert.content))

    async def _record(self, said: UserChatResponse, conversation_id: str, ctx: Context) -> None:
        now = ctx.now()
        self.state.history.add(
            "assistant", said.content, said.format, at=now, conversation_id=conversation_id, props=self.props
        )
        await self._bound_history(now, ctx)

    def _bound(self, now: datetime, ctx: Context) -> datetime | None:
        """Returns when the oldest entry that is left will be too old."""
        state, room = self.state, _room_for_history(ctx)
        due = state.history.bound(now, self.props, room)
        if state.rounds:
            state.bound_rounds(min(self.props.max_history_bytes, room - state.history.length))
        return due

    async def _bound_history(self, now: datetime, ctx: Context) -> None:
        state, due = self.state, self._bound(now, ctx)
        if due and not (state.reminder_due and now <= state.reminder_due <= due):
            state.reminder_due = due
            await ctx.send(self.id, ExpireHistory(), delay=due - now, detach=True)


def _room_for_history(ctx: Context) -> float:
    """The history must fit in a request, and in the state beside the queued turns, or no turn could end."""
    return 0.7 * min(ctx.settings.max_state_bytes, ctx.settings.max_message_bytes)


def _read_outcome(outcome: RawMessage) -> UserChatResponse | Failure:
    """Raises `InvalidMessage` if the outcome has the name of one of the two, but not its fields."""
    if cls := _ENDINGS.get(outcome.type):
        ending: UserChatResponse | Failure = codec_for(cls).load(plain_json(outcome.payload))
        return ending
    if outcome.type == TEXT and isinstance(outcome.payload, str):
        return UserChatResponse(content=outcome.payload)
    return _as_response(outcome)


def _as_response(answer: RawMessage) -> UserChatResponse:
    """Turn an agent's answer into a response. Content parts are kept, and any other model becomes JSON."""
    data = answer.payload
    if data is None:
        return UserChatResponse(content="")
    items = data if isinstance(data, list) else [data]
    if items and all(isinstance(item, dict) and "type" in item for item in items):
        with suppress(ValidationError):
            return UserChatResponse(content=_PARTS.validate_python(items))
    text = json.dumps(data, indent=2, ensure_ascii=False)
    return UserChatResponse(content=f"```json\n{text}\n```" if isinstance(data, dict | list) else text)

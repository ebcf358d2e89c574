"""Makes a child's calls on the `Context` of the handler that stands in for it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

from guild.children import protocol
from guild.children.errors import TransientStepError, for_child
from guild.children.messages import payload_class, screened
from guild.children.protocol import Answer, Immediate, JsonSchema, Wait
from guild.core.codec import codec_for
from guild.core.context import ASK_TIMEOUT, QUESTION_TIMEOUT, Context
from guild.core.errors import StepTimeout
from guild.core.messages import RawMessage
from guild.core.outcomes import Deferred
from guild.core.workflows.retry import Retry

_EPOCH = datetime.fromtimestamp(0, UTC)

StepFunction = Callable[[], Awaitable[Any]]


def answer_of(answer: Answer) -> Any:
    return RawMessage(answer["type"], answer.get("value")) if "type" in answer else answer.get("value")


async def make_at_once(ctx: Context, call: Immediate) -> Any:
    """The calls that have no turn in the journal."""
    if call["op"] == "send":
        return await ctx.send(
            call["to"],
            RawMessage(call["type"], screened(call["payload"], ctx.settings)),
            delay=call.get("delay"),
            at=_moment(call["at"]) if "at" in call else None,
            reply_to=call.get("reply_to"),
            timeout=call.get("timeout"),
            detach=call.get("detach", False),
        )
    if call["op"] == "publish":
        return await ctx.publish(
            call["topic"], RawMessage(call["type"], screened(call["payload"], ctx.settings))
        )
    if call["op"] == "emit":
        return await ctx.emit(RawMessage(call["type"], call["payload"]))
    if call["op"] == "forward":
        await ctx.forward(
            call["to"], RawMessage(call["type"], call.get("payload")) if "type" in call else None
        )
    elif call["op"] == "reply":
        deferred = codec_for(Deferred).validator.validate_python(call["deferred"])
        await ctx.reply(deferred, answer_of(call))
    elif call["op"] == "cancel":
        await ctx.cancel(call["conversation_id"])
    elif call["op"] == "tell_user":
        await ctx.tell_user(call["text"], user_id=call.get("user_id"))
    elif call["op"] == "stream":
        await ctx.stream(call["text"])
    elif call["op"] == "patched":
        return ctx.patched(call["name"])
    elif call["op"] == "defer":
        return asdict(ctx.defer())
    else:
        ctx.delete_self()
    return None


async def wait(
    ctx: Context,
    call: Wait,
    schemas: Mapping[str, JsonSchema],
    run_step: StepFunction,
    on_agree: Callable[[], None],
) -> Any:
    """The calls whose results come in their turn."""
    if call["op"] == "ask":
        answer = await ctx.ask(
            call["to"],
            RawMessage(call["type"], call["payload"]),
            expect=RawMessage,
            timeout=call.get("timeout", ASK_TIMEOUT),
            on_agree=on_agree if call.get("on_agree") else None,
            pause_timeouts=call.get("pause_timeouts", False),
        )
        return answer.payload
    if call["op"] == "step":
        return await _step(ctx, call, run_step)
    if call["op"] == "gather":
        return await _gather(ctx, call)
    if call["op"] == "wait_for":
        return await _wait_for(ctx, call, schemas)
    if call["op"] == "ask_user" or call["op"] == "ask_anyone":
        return await _ask_people(ctx, call)
    if call["op"] == "sleep":
        await ctx.sleep(call["duration"])
    elif call["op"] == "sleep_until":
        await ctx.sleep_until(_moment(call["at"]))
    elif call["op"] == "compensate":
        await ctx.compensate(call["to"], RawMessage(call["type"], call["payload"]))
    else:
        await (ctx.flush() if call["op"] == "flush" else ctx.agree())
    return None


async def _step(ctx: Context, call: protocol.Step, run_step: StepFunction) -> Any:
    retry = Retry(**call["retry"], on=(TransientStepError, StepTimeout)) if "retry" in call else None
    limit = (
        (call["limit"], call["limit_key"]) if "limit" in call and "limit_key" in call else call.get("limit")
    )
    return await ctx.step(call["name"], run_step, retry=retry, timeout=call.get("timeout"), limit=limit)


async def _gather(ctx: Context, call: protocol.Gather) -> dict[str, Any]:
    message, timeout = RawMessage(call["type"], call["payload"]), call.get("timeout", ASK_TIMEOUT)
    found = await ctx.gather(
        call["to"], message, expect=RawMessage, timeout=timeout, quorum=call.get("quorum")
    )
    return {
        "replies": {str(target): answer.payload for target, answer in found.replies.items()},
        "errors": {str(target): for_child(error) for target, error in found.errors.items()},
        "missing": list(map(str, found.missing)),
    }


async def _wait_for(
    ctx: Context, call: protocol.WaitFor, schemas: Mapping[str, JsonSchema]
) -> dict[str, Any]:
    classes = tuple(payload_class(name, schemas.get(name, {}), checked=True) for name in call["types"])
    fields = call.get("match", {}).items()

    def matches(message: Any) -> bool:
        return not fields or (isinstance(message.root, dict) and fields <= message.root.items())

    message = await ctx.wait_for(classes, match=matches, timeout=call.get("timeout", ASK_TIMEOUT))
    return {"type": type(message).__name__, "payload": message.root}


async def _ask_people(ctx: Context, call: protocol.AskUser | protocol.AskAnyone) -> Any:
    options: dict[str, Any] = {
        "expect": payload_class("Answer", call.get("schema", {"type": "string"})),
        "timeout": call.get("timeout", QUESTION_TIMEOUT),
        "pause_timeouts": call.get("pause_timeouts", False),
    }
    if call["op"] == "ask_user":
        answer: Any = await ctx.ask_user(call["text"], user_id=call.get("user_id"), **options)
        return answer.root
    first: Any = await ctx.ask_anyone(call["text"], call["user_ids"], **options)
    return {"value": first.value.root, "user_id": first.user_id}


def _moment(milliseconds: float) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)

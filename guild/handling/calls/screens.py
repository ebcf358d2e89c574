"""The calls that reach people's screens: messages, events and streamed pieces of an answer."""

import asyncio
from functools import partial
from operator import methodcaller

from guild.core.envelope import Head, set_user
from guild.core.errors import InvalidMessage, InvalidValue
from guild.core.ids import check_length, check_text
from guild.core.messages import check_size, encode
from guild.core.outcomes import Deferred
from guild.core.threads import check_user_id, split_key, thread_key
from guild.core.users import (
    ClearThread,
    EarlierHistory,
    SystemAlert,
    ToolUse,
    UserChatRequest,
    UserChatResponse,
    UserMessage,
)
from guild.handling.interfaces import InstanceAccess
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox
from guild.outbound.batch import Batch, Effect
from guild.outbound.screens import CALL, CHUNK, RESET, TOOL, announce_change, seed_transcript

_PIECES_AHEAD = 256
_SHOWN = (UserChatResponse, UserMessage, UserChatRequest, SystemAlert)


def user_of(outbox: Outbox, user_id: str | None) -> str:
    """The user who is named, or else the conversation's."""
    user = outbox.head.get("user") if user_id is None else check_user_id(user_id)
    if user is None:
        raise InvalidValue("This conversation has no user. Say which one is meant, with user_id=.")
    return check_length(user, outbox.settings.max_key_length)


async def tell_user(outbox: Outbox, message: object, user_id: str | None) -> None:
    if not isinstance(message, str | UserChatResponse | SystemAlert):
        raise InvalidMessage(
            f"tell_user takes text, a UserChatResponse or a SystemAlert, not {type(message)}."
        )
    user = user_of(outbox, user_id)
    name, body = encode(
        UserChatResponse(content=message) if isinstance(message, str) else message, outbox.settings
    )
    proxy = await outbox.services.catalog.proxy(user)
    slot, new = outbox.admit("tell_user", f"{name} to {user}", body)
    if new:
        head = outbox.child_head(outbox.id_of(slot), name)
        set_user(head, user, head.get("thread") if user == head.get("user") else None)
        key = thread_key(user, head.get("thread"))
        outbox.effects.append(lambda batch: batch.deliver(proxy.id, key, head, body))


def show(outbox: Outbox, message: object, ends: Deferred | None) -> None:
    if isinstance(message, ToolUse) and not (outbox.head.get("stream") == "user" and "user" in outbox.head):
        return
    user, thread = user_of(outbox, None), _thread_of(outbox)
    effect: Effect
    if isinstance(message, _SHOWN):
        name, body = encode(message, outbox.settings)
        conversation = ends.conversation_id if ends else outbox.head["conv"]
        if not isinstance(conversation, str):
            raise InvalidValue(f"{ends} names no conversation. Give ends= what ctx.defer() returned.")
        effect = methodcaller("show", user, thread, name, body, conversation, bool(ends))
    elif isinstance(message, ToolUse):
        name, body = TOOL, encode(message, outbox.settings)[1]
        effect = methodcaller("show", user, thread, name, body, outbox.head["conv"])
    elif isinstance(message, ClearThread):
        name, body, effect = "clear", b"", partial(_clear, user, thread)
    elif isinstance(message, EarlierHistory):
        # This is not a numbered call, so that the ids of the proxy's sends are the same without it.
        if not thread:
            outbox.effects.append(lambda batch: seed_transcript(batch, batch.settings, user, message.entries))
        return
    else:
        raise InvalidMessage(f"show takes one of the user message types, not {type(message)}.")
    _, new = outbox.admit("show", name, body)
    if new:
        outbox.effects.append(effect)


def _thread_of(outbox: Outbox) -> str | None:
    """A proxy shows things in its own thread, whichever of the user's threads has caused them."""
    agent, _, key = outbox.address.partition("/")
    info = outbox.services.catalog.directory.agents.get(agent)
    return split_key(key)[1] if info and info.proxy else outbox.head.get("thread")


def _clear(user: str, thread: str | None, batch: Batch) -> None:
    batch.delete(batch.keys.transcript(thread_key(user, thread)))
    announce_change(batch, batch.settings, user, thread)


async def stream(outbox: Outbox, delivery: Delivery, instance: InstanceAccess, text: str) -> None:
    """A piece is committed at once and alone, since it is only a preview."""
    outbox.life.check_alive()
    if text == "":
        return
    body = check_size("The piece", check_text(text, "piece").encode(), outbox.settings)
    if "stream" not in delivery.head:
        return
    effects = [_piece(delivery.head, CHUNK, body)]
    if not outbox.pieces and instance.was_inherited(delivery):
        effects.insert(0, _piece(delivery.head, RESET, b""))
    outbox.pieces += 1
    if outbox.pieces % _PIECES_AHEAD:
        instance.changes.queue(delivery, effects)
        await asyncio.sleep(0)
    else:
        await instance.changes.commit(delivery, effects)


def reset_pieces(outbox: Outbox) -> list[Effect]:
    """Clears what this run has streamed, before another run starts over."""
    return [_piece(outbox.head, RESET, b"")] if outbox.pieces else []


def _piece(head: Head, name: str, body: bytes) -> Effect:
    def show(batch: Batch) -> None:
        if head["stream"] == "user" and "user" in head:
            batch.show(head["user"], head.get("thread"), name, body, head["conv"])
        elif (reply := head.get("reply")) and "client" in reply:
            batch.tell_client(reply, name, body)
        elif "user" in head:
            batch.show(head["user"], None, CALL + name, body, head["conv"])

    return show

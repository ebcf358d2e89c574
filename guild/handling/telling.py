"""The calls of a handler's context that reach people's screens: messages, events and streamed pieces."""

import asyncio

from guild.core.envelope import Reply
from guild.core.errors import InvalidMessage, InvalidValue
from guild.core.ids import (
    check_length,
    check_text,
    check_user_id,
)
from guild.core.messages import check_size, encode
from guild.core.outcomes import Deferred
from guild.core.users import SystemAlert, UserChatRequest, UserChatResponse, UserMessage
from guild.handling.sending import SendingContext
from guild.outbound.batch import CHUNK, RESET, Batch, Effect

_PIECES_AHEAD = 256
_SHOWN = (UserChatResponse, UserMessage, UserChatRequest, SystemAlert)


class TellingContext(SendingContext):
    _pieces = 0

    def _user(self, user_id: str | None) -> str:
        user = self._head.get("user") if user_id is None else check_user_id(user_id)
        if user is None:
            raise InvalidValue("This conversation has no user. Say which one is meant, with user_id=.")
        return check_length(user, self._settings.max_key_length)

    async def tell_user(
        self, message: str | UserChatResponse | SystemAlert, *, user_id: str | None = None
    ) -> None:
        if not isinstance(message, str | UserChatResponse | SystemAlert):
            raise InvalidMessage(
                f"tell_user takes text, a UserChatResponse or a SystemAlert, not {type(message)}."
            )
        user = self._user(user_id)
        name, body = encode(
            UserChatResponse(content=message) if isinstance(message, str) else message, self._settings
        )
        proxy = await self._run.tenure.catalog.proxy(user)
        slot, new = await self._admit("tell_user", f"{name} to {user}", body)
        if new:
            head = self._child(self._id_of(slot), name)
            head["user"] = user
            self.outbox.append(lambda batch: batch.deliver(proxy.id, user, head, body))

    async def show(
        self,
        message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert,
        *,
        ends: Deferred | None = None,
    ) -> None:
        if not isinstance(message, _SHOWN):
            raise InvalidMessage(f"show takes one of the user message types, not {type(message)}.")
        user, (name, body) = self._user(None), encode(message, self._settings)
        conversation = ends.conversation_id if ends else self._head["conv"]
        if not isinstance(conversation, str):
            raise InvalidValue(f"{ends} names no conversation. Give ends= what ctx.defer() returned.")
        _, new = await self._admit("show", name, body)
        if new:
            self.outbox.append(lambda batch: batch.show(user, name, body, conversation, ends_turn=bool(ends)))

    async def stream(self, text: str) -> None:
        run = self._run
        run.check_alive()
        if text == "":
            return
        body = check_size("The piece", check_text(text, "piece").encode(), self._settings)
        if "stream" not in self._head:
            return
        effects = [self._piece(CHUNK, body)]
        if not self._pieces and run.delivery.arrived_ms <= run.instance.partition.taken_at_ms:
            # The partition's last owner may have shown some.
            effects.insert(0, self._piece(RESET, b""))
        self._pieces += 1
        if self._pieces % _PIECES_AHEAD:
            run.tenure.committer.add(run.change(effects))
            await asyncio.sleep(0)
        else:
            await run.tenure.committer.commit(run.change(effects))

    def reset_pieces(self) -> list[Effect]:
        return [self._piece(RESET, b"")] if self._pieces else []

    def _piece(self, name: str, body: bytes) -> Effect:
        head = self._head
        reply: Reply | None = head.get("reply")

        def show(batch: Batch) -> None:
            if head["stream"] == "user" and "user" in head:
                batch.show(head["user"], name, body, head["conv"])
            elif reply and "client" in reply:
                batch.tell_client(reply, name, body)

        return show

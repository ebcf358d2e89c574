"""One user's side of a guild: their turns, events, history and questions."""

from copy import copy
from datetime import UTC, datetime
from typing import Any

import orjson
from pydantic import ValidationError

from guild.client import forgetting
from guild.client.connection import Connection
from guild.client.idempotency import MessageIdentity
from guild.client.log_reader import LogReader
from guild.client.requests import Request
from guild.core.codec import codec_for, explain
from guild.core.directory import AgentInfo, proxy_for
from guild.core.durations import Duration, seconds
from guild.core.envelope import Head, StoredQuestion
from guild.core.errors import InvalidMessage, QuestionClosed
from guild.core.ids import AgentId, check_length, check_text, check_user_id
from guild.core.messages import decode, encode
from guild.core.outcomes import Chunk, Receipt, Reset
from guild.core.users import (
    CancelTurns,
    EventKind,
    HistoryEntry,
    Question,
    SystemAlert,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
)
from guild.journal.entries import Entry
from guild.outbound.batch import CHUNK, RESET, Batch, Effect
from guild.outbound.clock import moment
from guild.streams.commands import instances, users

UserInput = str | UserMessage | UserChatRequest

_SHOWN: dict[str, tuple[EventKind, type]] = {
    "UserMessage": ("message", UserMessage),
    "UserChatRequest": ("message", UserChatRequest),
    "UserChatResponse": ("response", UserChatResponse),
    "SystemAlert": ("alert", SystemAlert),
}
_QUEUEING_ALLOWANCE = 30.0


class User:
    """Get one from `guild.user(id)`. It holds nothing but the id."""

    def __init__(self, connection: Connection, user_id: str) -> None:
        self.id = check_length(check_user_id(user_id), connection.settings.max_key_length)
        self._connection = connection
        self._strict_keys = False

    async def send(
        self,
        text_or_message: UserInput,
        *,
        target: AgentId | str | None = None,
        idempotency_key: str | None = None,
    ) -> Receipt:
        """Start a turn. Its answer comes as an event with the receipt's `conversation_id`."""
        identity, head, deliver = self._compose(_as_message(text_or_message, target), idempotency_key)
        if identity.key:
            head["reply"] = identity.reply()  # for an `ask` under the same key
        await self._connection.writer.submit(deliver, identity)
        return Receipt(identity.message_id, identity.message_id)

    async def ask(
        self,
        text_or_message: UserInput,
        *,
        target: AgentId | str | None = None,
        timeout: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> UserChatResponse:
        """Take a turn, and wait for its answer, by default a little longer than `turn_timeout`.

        A turn that ends in an alert raises `Refused`, `RemoteError`, `AskTimeout` or `Cancelled`, with
        the alert's text. Giving up the wait does not end the turn.
        """
        identity, head, deliver = self._compose(_as_message(text_or_message, target), idempotency_key)
        if timeout is None:
            proxy = await self._proxy()
            timeout = _QUEUEING_ALLOWANCE + (proxy.proxy.turn_timeout if proxy.proxy else 0)
        request = Request(
            self._connection, identity, head, deliver, to="the user proxy", timeout=seconds(timeout)
        )
        response: UserChatResponse = await request.result(UserChatResponse)
        return response

    def events(self, after: str | None = None) -> LogReader[UserEvent]:
        """Follow what this user is shown: from now, from a cursor, or with "0" from the oldest kept."""
        keys, cap = self._connection.keys, self._connection.settings.user_events_length
        return LogReader(
            self._connection, [keys.events(self.id), keys.pieces(self.id)], after, cap=cap, read=_read_event
        )

    async def history(self) -> list[HistoryEntry]:
        """Oldest first."""
        proxy = await self._proxy()
        state = await self._connection.read_state(AgentId(proxy.id, self.id)) or {}
        history = [HistoryEntry.model_validate(entry) for entry in state.get("history", ())]
        # The proxy removes old entries too, but only while a worker is running.
        oldest = datetime.now(UTC).timestamp() - (proxy.proxy.history_ttl if proxy.proxy else 0)
        return [entry for entry in history if entry.at.timestamp() > oldest]

    async def turns(self) -> list[str]:
        """The conversation ids of the open turn and of those queued behind it."""
        state = await self._connection.read_state(AgentId((await self._proxy()).id, self.id)) or {}
        return [turn["asked"]["conversation_id"] for turn in state.get("turns", ())]

    async def questions(self) -> list[Question]:
        """The open ones, oldest first."""
        stored = await forgetting.open_questions(self._connection, self.id)
        return [_question(each) for each in sorted(stored, key=lambda each: (each["asked_at"], each["slot"]))]

    async def answer(self, question_id: str, value: object) -> None:
        """Only the first answer counts: a later one raises `QuestionClosed`.

        One that does not fit the question's schema raises `InvalidMessage`, and leaves it open.
        """
        from guild.client.answers import check_answer  # jsonschema is slow to import.

        connection = self._connection
        closed = QuestionClosed("That question is not open. It was answered, timed out or was withdrawn.")
        written = await users.question(connection.broker, self.id, check_text(question_id, "question id"))
        if written is None:
            raise closed
        question: StoredQuestion = orjson.loads(written)
        _, body = encode(value, connection.settings, answer=True)
        check_answer(codec_for(Any).load(body), question["schema"])
        rivals = await _rivals(connection, question)
        if not await connection.writer.submit(lambda batch: batch.answer_question(question, body, rivals)):
            raise closed

    async def cancel(self) -> None:
        """Cancel the open turn and those queued behind it. With no live proxy, that waits for one."""
        connection, proxy = self._connection, await self._proxy()
        identity, head, deliver = self._compose(CancelTurns(), None)
        await forgetting.send_and_wait(
            connection, proxy, await connection.catalog.with_workers(), identity, head, deliver
        )

    async def forget(self) -> None:
        """Cancel this user's turns, and remove all that is kept for them, their instances' state too."""
        await self.cancel()
        await forgetting.forget(self._connection, self.id)

    async def _proxy(self) -> AgentInfo:
        return await self._connection.catalog.proxy(self.id)

    def _compose(self, message: object, idempotency_key: str | None) -> tuple[MessageIdentity, Head, Effect]:
        identity, head, body = self._connection.compose(f"user {self.id}", message, idempotency_key, self.id)
        identity.strict = self._strict_keys

        def deliver(batch: Batch) -> None:
            batch.deliver(proxy_for(batch.directory, self.id).id, self.id, head, body)

        return identity, head, deliver


def with_strict_keys(user: User) -> User:
    """The same user, for whom an idempotency key that comes again with other content raises `KeyReused`."""
    strict = copy(user)
    strict._strict_keys = True
    return strict


async def _rivals(connection: Connection, question: StoredQuestion) -> list[StoredQuestion]:
    """The other questions of its `ask_anyone`. Only the journal lists them, so no record names others."""
    if "race" not in question:
        return []
    fields = await instances.journal(connection.broker, question["journal"])
    asked = (Entry.from_fields(value).question for field, value in fields.items() if field[:1] == b"e")
    return [each for each in asked if each and each.get("race") == question["race"] and each != question]


def _as_message(given: UserInput, target: AgentId | str | None) -> UserMessage | UserChatRequest:
    if not isinstance(given, str | UserMessage | UserChatRequest):
        raise InvalidMessage(
            f"A user sends text, a UserMessage or a UserChatRequest, not {type(given).__name__}."
        )
    try:
        if isinstance(given, str):
            return UserMessage.model_validate({"content": given, "target": target})
        return given if target is None else given.model_validate({**dict(given), "target": target})
    except ValidationError as error:
        raise InvalidMessage(f"The message is not valid: {explain(error)}.") from None


def _question(stored: StoredQuestion) -> Question:
    asked_at = moment(stored["asked_at"])
    return Question(stored["id"], stored["text"], stored["schema"], stored["conversation"], asked_at)


def _read_event(fields: list[bytes], cursor: str) -> UserEvent | None:
    name, conversation, ends_turn, body = fields[1].decode(), fields[3].decode(), fields[5] == b"1", fields[7]
    if name == CHUNK:
        return UserEvent("chunk", Chunk(body.decode()), conversation, cursor)
    if name == RESET:
        return UserEvent("reset", Reset(), conversation, cursor)
    if name in ("(question)", "(question_closed)"):
        kind: EventKind = "question" if name == "(question)" else "question_closed"
        return UserEvent(kind, _question(orjson.loads(body)), conversation, cursor)
    if name in _SHOWN:
        return UserEvent(
            _SHOWN[name][0], decode(_SHOWN[name][1], name, body), conversation, cursor, ends_turn
        )
    return None

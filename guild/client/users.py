"""One user's side of a guild: their threads, events and questions."""

import asyncio
from collections.abc import Callable
from copy import copy
from datetime import UTC, datetime
from functools import partial
from typing import Any

import orjson
from pydantic import ValidationError

from guild.client import forgetting
from guild.client.connection import Connection
from guild.client.idempotency import MessageIdentity
from guild.client.log_reader import LogReader
from guild.client.requests import Request
from guild.client.transcripts import read_event, read_question, read_transcript, turn_of
from guild.core.codec import codec_for, explain
from guild.core.directory import AgentInfo, proxy_for
from guild.core.durations import Duration, milliseconds, seconds
from guild.core.envelope import Head, StoredQuestion
from guild.core.errors import InvalidMessage, InvalidValue, LimitExceeded, QuestionClosed
from guild.core.ids import AgentId, check_length, check_text
from guild.core.messages import encode
from guild.core.outcomes import Receipt
from guild.core.threads import check_thread_id, check_user_id, thread_key
from guild.core.users import (
    CancelTurns,
    Changed,
    ClearThread,
    HistoryEntry,
    Question,
    ThreadInfo,
    Transcript,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
    text_of,
)
from guild.journal.entries import Entry
from guild.outbound.batch import Batch, Effect
from guild.outbound.clock import moment
from guild.outbound.screens import announce_change, touch_thread
from guild.streams.commands import instances, users

UserInput = str | UserMessage | UserChatRequest
_Composed = tuple[MessageIdentity, Head, Effect]

_QUEUEING_ALLOWANCE = 30.0
_LONGEST_TITLE, _FIRST_TITLE = 200, 60


class _Chat:
    """What a user's main thread and their other threads have in common."""

    def __init__(self, connection: Connection, user_id: str, thread_id: str | None) -> None:
        self._connection = connection.at(user_id)
        self._user, self._thread = user_id, thread_id
        self._key = check_length(thread_key(user_id, thread_id), connection.settings.max_key_length)
        self._strict_keys = False

    async def send(
        self,
        text_or_message: UserInput,
        *,
        target: AgentId | str | None = None,
        idempotency_key: str | None = None,
    ) -> Receipt:
        """Start a turn. Its answer comes as an event with the receipt's `conversation_id`."""
        identity, head, deliver = await self._turn(_as_message(text_or_message, target), idempotency_key)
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
        identity, head, deliver = await self._turn(_as_message(text_or_message, target), idempotency_key)
        if timeout is None:
            proxy = await self._proxy()
            timeout = _QUEUEING_ALLOWANCE + (proxy.proxy.turn_timeout if proxy.proxy else 0)
        request = Request(
            self._connection, identity, head, deliver, to="the user proxy", timeout=seconds(timeout)
        )
        response: UserChatResponse = await request.result(UserChatResponse)
        return response

    async def history(self) -> list[HistoryEntry]:
        """The window that agents get, oldest first."""
        return await self._history(await self._state())

    async def transcript(self) -> Transcript:
        """What the user has been shown, oldest first."""
        state = await self._state()
        earlier = [] if state.get("transcribed") else await self._history(state)
        return await read_transcript(self._connection, self._user, self._thread, earlier)

    async def turns(self) -> list[str]:
        """The conversation ids of the open turn and of those queued behind it."""
        return [turn["asked"]["conversation_id"] for turn in (await self._state()).get("turns", ())]

    async def cancel(self, conversation_id: str | None = None) -> None:
        """Cancel the open and queued turns, or one of them. With no live proxy, that waits for one."""
        await self._tell_proxy(CancelTurns(only=conversation_id))
        await self._connection.flush()

    async def clear(self) -> None:
        """Empty the history and the transcript. Turns go on. With no live proxy, that waits for one."""
        before = await self.transcript()
        if before or await self._state():
            await self._tell_proxy(ClearThread())
            await forgetting.purge_events(self._connection, self._user, self._thread, before.cursor)

    async def _tell_proxy(self, message: object) -> None:
        connection, proxy = self._connection, await self._proxy()
        directory = await connection.catalog.with_workers()
        await forgetting.send_and_wait(connection, proxy, directory, *self._compose(message, None))

    async def _proxy(self) -> AgentInfo:
        return await self._connection.catalog.proxy(self._user)

    async def _state(self) -> dict[str, Any]:
        return await self._connection.read_state(AgentId((await self._proxy()).id, self._key)) or {}

    async def _history(self, state: dict[str, Any]) -> list[HistoryEntry]:
        # The proxy removes old entries too, but only while a worker is running.
        about = (await self._proxy()).proxy
        oldest = datetime.now(UTC).timestamp() - (about.history_ttl if about else 0)
        history = map(HistoryEntry.model_validate, state.get("history", ()))
        return [entry for entry in history if entry.at.timestamp() > oldest]

    async def _turn(self, message: UserMessage | UserChatRequest, idempotency_key: str | None) -> _Composed:
        return self._compose(message, idempotency_key)

    def _compose(self, message: object, idempotency_key: str | None) -> _Composed:
        user, key = self._user, self._key
        identity, head, body = self._connection.compose(
            f"user {key}", message, idempotency_key, user, self._thread
        )
        identity.strict = self._strict_keys

        def deliver(batch: Batch) -> None:
            batch.deliver(proxy_for(batch.directory, user).id, key, head, body)

        return identity, head, deliver


class Thread(_Chat):
    """One of a user's conversations. Get one from `user.thread(id)`. It exists from its first message on."""

    def __init__(self, connection: Connection, user_id: str, thread_id: str) -> None:
        super().__init__(connection, user_id, check_thread_id(thread_id))
        self.id = thread_id

    async def rename(self, title: str) -> None:
        if len(check_text(title, "title")) > _LONGEST_TITLE:
            raise InvalidValue(f"A title may have at most {_LONGEST_TITLE} characters. Shorten it.")

        def rename(batch: Batch) -> None:
            batch.put(batch.keys.titles(self._user), self.id, title)
            batch.expire(batch.keys.titles(self._user), milliseconds(batch.settings.transcript_ttl))
            announce_change(batch, batch.settings, self._user, self.id)

        await self._in_list(rename)

    async def delete(self) -> None:
        """Cancel its turns, and remove it with the state of its `scope: thread` instances."""
        await self.cancel()
        await forgetting.delete_thread(self._connection, self._user, self.id)

    async def _turn(self, message: UserMessage | UserChatRequest, idempotency_key: str | None) -> _Composed:
        composed, title = self._compose(message, idempotency_key), text_of(message.content)[:1000]

        def name(batch: Batch) -> None:
            proxy_for(batch.directory, self._user)
            if words := " ".join(title.split())[:_FIRST_TITLE]:
                batch.put_if_new(batch.keys.titles(self._user), self.id, words)
            touch_thread(batch, batch.settings, self._user, self.id)

        await self._in_list(name)
        return composed

    async def _in_list(self, effect: Effect) -> None:
        """Apply an effect once the thread is in its user's list. Raises if the list is full."""
        listed = self._connection.keys.threads(self._user)

        def enter(batch: Batch) -> int:
            with batch.if_fits(listed, self.id, batch.settings.max_threads) as guard:
                with batch.if_equal(listed, self.id, ""):
                    touch_thread(batch, batch.settings, self._user, self.id)
                effect(batch)
            return guard

        if not await self._connection.writer.submit(enter):
            most = self._connection.settings.max_threads
            raise LimitExceeded(
                "max_threads", f"A user may have {most} threads. Delete one to start another."
            )


class User(_Chat):
    """A user, and their main thread. Get one from `guild.user(id)`. It holds nothing but the id."""

    def __init__(self, connection: Connection, user_id: str) -> None:
        super().__init__(connection, check_user_id(user_id), None)
        self.id = user_id

    def thread(self, thread_id: str) -> Thread:
        thread = Thread(self._connection, self.id, thread_id)
        thread._strict_keys = self._strict_keys
        return thread

    async def threads(self) -> list[ThreadInfo]:
        """All but the main one, with the one that was last used first."""
        stored = sorted(await users.threads(self._connection.broker, self.id), key=lambda each: -each[2])
        return [ThreadInfo(thread, title, moment(used // 1000)) for thread, title, used in stored]

    def events(self, after: str | None = None) -> LogReader[UserEvent]:
        """Follow what all threads show: from now, from a cursor, or with "0" from the oldest kept."""
        return _events(self, after, None)

    async def questions(self) -> list[Question]:
        """The open ones, of all threads, oldest first."""
        stored = await forgetting.open_questions(self._connection, self.id)
        return [
            read_question(each) for each in sorted(stored, key=lambda each: (each["asked_at"], each["slot"]))
        ]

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
        for home in connection.named(question.get("home")):
            rivals = await _rivals(home, question)
            if await home.writer.submit(
                partial(Batch.answer_question, question=question, body=body, rivals=rivals)
            ):
                return
        raise closed

    async def forget(self) -> None:
        """Cancel this user's turns, and remove all that is kept for them, their instances' state too."""
        await self._connection.bring_in()
        threads = [each.id for each in await self.threads()]
        await asyncio.gather(self.cancel(), *(self.thread(each).cancel() for each in threads))
        await forgetting.forget(self._connection, self.id, threads)


def events_for_screens(user: User, after: str | None) -> LogReader[UserEvent]:
    """The user's events, and a `changed` one when the user is forgotten, of which nothing is stored."""
    return _events(user, after, lambda cursor: UserEvent("changed", Changed(), "", cursor))


def _events(user: User, after: str | None, gone: Callable[[str], UserEvent] | None) -> LogReader[UserEvent]:
    connection = user._connection
    logs = [connection.keys.events(user.id), connection.keys.pieces(user.id)]
    cap = connection.settings.user_events_length
    return LogReader(connection, logs, after, cap=cap, read=read_event, gone=gone, turn_of=turn_of)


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
    return [
        each
        for each in asked
        if each and each.get("race") == question["race"] and each["id"] != question["id"]
    ]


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

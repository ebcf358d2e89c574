"""The JSON bodies and frames that the gateway accepts and returns."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, TypeAdapter

from guild.core.outcomes import Chunk
from guild.core.users import (
    ContentPart,
    HistoryEntry,
    Question,
    SystemAlert,
    TextFormat,
    Transcript,
    TranscriptEntry,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
)
from guild.gateway.markdown import to_html


class _Shape(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Chat(_Shape):
    """A `UserMessage` if `content` is text, and otherwise a `UserChatRequest`."""

    # Describing every wrong item of a long list would take a thousand times the body's memory.
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None
    target: str | None = None
    """An id from `/v1/agents`. Without one, the guild's routes and default target decide."""
    thread: str | None = None
    """Any text. A new id starts a thread, and null is the main one."""

    def message(self) -> UserMessage | UserChatRequest:
        if isinstance(self.content, str):
            return UserMessage(content=self.content, target=self.target)
        return UserChatRequest(content=self.content, target=self.target)


class Answer(_Shape):
    value: Any
    """It must fit the question's `schema`."""


class Accepted(_Shape):
    """Redis has the message. The events of its turn carry this `conversation_id`."""

    message_id: str
    conversation_id: str


class Reply(UserChatResponse, _Shape):
    """The answer that ended a turn."""

    words: str = Field(serialization_alias="text")
    html: str | None
    """Markdown, rendered safely. Null for plain text."""

    @classmethod
    def of(cls, response: UserChatResponse) -> Self:
        return cls(**dict(response), words=response.text, html=_html(response))


class Entry(HistoryEntry, frozen=True, use_attribute_docstrings=True):
    """One thing that was said."""

    html: str | None
    """Markdown, rendered safely. Null for plain text."""

    @classmethod
    def of(cls, entry: HistoryEntry) -> Self:
        return cls(**dict(entry), html=_html(entry))


class Shown(_Shape):
    """An entry of a transcript. Its fields mean what an event's do."""

    kind: Literal["message", "response", "alert", "question", "answer", "question_closed", "stopped"]
    text: str
    html: str | None
    message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert | Question | Chunk
    at: datetime
    conversation_id: str
    ends_turn: bool

    @classmethod
    def of(cls, entry: TranscriptEntry) -> Self:
        return cls(
            kind=entry.kind,
            text=entry.text,
            html=_html(entry.message),
            message=entry.message,
            at=entry.at,
            conversation_id=entry.conversation_id,
            ends_turn=entry.ends_turn,
        )


class ThreadView(_Shape):
    """All that a screen needs to draw a thread."""

    entries: list[Shown]
    cursor: str
    """The events after it continue `entries` and `drafts`."""
    drafts: dict[str, str]
    """What has been streamed so far of an open turn's answer, by conversation id."""
    turns: list[str]
    """The conversation ids of the open turn and of those queued behind it."""
    questions: list[Question]
    """This thread's open questions. These and `turns` may already reflect events after the cursor."""

    @classmethod
    def of(cls, transcript: Transcript, turns: list[str], questions: list[Question]) -> Self:
        return cls(
            entries=list(map(Shown.of, transcript)),
            cursor=transcript.cursor,
            drafts=transcript.drafts,
            turns=turns,
            questions=questions,
        )


class Rename(_Shape):
    title: str


class AgentCard(_Shape):
    id: str
    name: str
    description: str
    default: bool
    """Whether it is this user's default target."""


class Me(_Shape):
    user_id: str
    operator: bool
    turns: list[str]
    """The conversation ids of the open turn and of those queued behind it."""


class UserLimits(_Shape):
    max_message_bytes: int
    """The largest body of `POST /v1/chat`. In a `data:` URL, a file grows by a third."""


def _html(said: object) -> str | None:
    if isinstance(said, UserChatResponse | HistoryEntry) and said.format == TextFormat.MARKDOWN:
        return to_html(said.text)
    return None


# What a client sends on a WebSocket.


class _Command(_Shape):
    ref: str | int | None = None
    """Comes back in the `ok` or `error` frame that answers this one."""


class ChatCommand(Chat, _Command):
    kind: Literal["message"] = "message"
    idempotency_key: str | None = None


class AnswerCommand(Answer, _Command):
    kind: Literal["answer"]
    question_id: str


class CancelCommand(_Command):
    kind: Literal["cancel"]
    thread: str | None = None


class PingCommand(_Command):
    """A browser hides the protocol's own pings, so a page needs this to notice a stalled connection."""

    kind: Literal["ping"]


Command = Annotated[
    Annotated[ChatCommand, Tag("message")]
    | Annotated[AnswerCommand, Tag("answer")]
    | Annotated[CancelCommand, Tag("cancel")]
    | Annotated[PingCommand, Tag("ping")],
    Discriminator(
        lambda data: str(data.get("kind", "message")) if isinstance(data, dict) else None,
        custom_error_type="unknown_kind",
        custom_error_message="Send an object whose `kind` is message, answer, cancel or ping",
    ),
]
COMMAND: TypeAdapter[Command] = TypeAdapter(Command)


# What a client gets on a WebSocket or an event stream. Each frame has a `kind`.

Frame = dict[str, Any]


def ready_frame(user_id: str, cursor: str, questions: list[Question]) -> Frame:
    return {"kind": "ready", "cursor": cursor, "user_id": user_id, "questions": questions}


def event_frame(event: UserEvent) -> Frame:
    return {
        "kind": event.kind,
        "cursor": event.cursor,
        "conversation_id": event.conversation_id,
        "thread": event.thread_id,
        "ends_turn": event.ends_turn,
        "text": event.text,
        "html": _html(event.message),
        "message": event.message,
    }

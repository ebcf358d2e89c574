"""The messages that users and agents exchange, and the properties of the proxy between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from operator import not_
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from guild.core.durations import Seconds
from guild.core.ids import shortest_form
from guild.core.messages import message_type
from guild.core.outcomes import Chunk, Reset
from guild.core.props import BaseAgentProps
from guild.core.settings import DAY, KIB
from guild.core.threads import check_user_id

CUT = " […]"

AgentName = Annotated[str, BeforeValidator(shortest_form)]


class TextFormat(StrEnum):
    PLAIN = "plain"
    MARKDOWN = "markdown"


class AlertLevel(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class TextPart(BaseModel):
    type: Literal["text"] = "text"
    text: str


class ImagePart(BaseModel):
    type: Literal["image"] = "image"
    url: str
    """A `data:` URL, or an address. Guild never fetches it."""
    alt: str = ""


class FilePart(BaseModel):
    type: Literal["file"] = "file"
    url: str
    """A `data:` URL, or an address. Guild never fetches it."""
    name: str = ""
    media_type: str = "application/octet-stream"


ContentPart = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]


def text_of(content: str | list[ContentPart] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content or () if isinstance(part, TextPart))


def shortened(text: str, most_bytes: int) -> str:
    written = text.encode()
    if len(written) <= most_bytes:
        return text
    return written[: max(most_bytes - len(CUT.encode()), 0)].decode(errors="ignore") + CUT


class UserMessage(BaseModel):
    """Text from a user."""

    content: str
    target: AgentName | None = None


class UserChatRequest(BaseModel):
    """Text, images and files from a user."""

    content: list[ContentPart] | None = None
    target: AgentName | None = None


class HistoryEntry(BaseModel, frozen=True):
    """One thing that was said."""

    role: Literal["user", "assistant"]
    text: str
    at: datetime
    parts: list[ContentPart] = Field(default_factory=list)
    """The whole content, when it had more than text and fitted."""
    format: TextFormat = TextFormat.PLAIN
    conversation_id: str = ""


class ModelRound(BaseModel):
    """One message of a language model with the results of its tool calls, in the chat completions form."""

    id: str
    conversation_id: str
    model: str
    messages: list[dict[str, Any]]

    @field_validator("messages")
    @classmethod
    def _check_roles(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Whoever can send a `ChatRequest` must not get to write the system prompt."""
        if [each.get("role") for each in messages] != ["assistant", *["tool"] * (len(messages) - 1)]:
            raise ValueError("A round is one message of the assistant, followed by its tools' results")
        return messages


class ChatRequest(BaseModel):
    """A user's turn, as an agent gets it. Answer with text or a `UserChatResponse`."""

    user_id: str
    text: str
    content: list[ContentPart] = Field(default_factory=list)
    thread_id: SkipJsonSchema[str | None] = None  # A protocol's digest follows the schema, and must stay.
    """None in the main thread."""
    history: list[HistoryEntry] = Field(default_factory=list)
    """Earlier entries only, oldest first."""
    rounds: SkipJsonSchema[list[ModelRound]] = Field(default_factory=list, exclude_if=not_)
    """The tool calls of those turns, and of this one if it was handed off. The user is not shown them."""
    rounds_used: SkipJsonSchema[int] = Field(default=0, exclude_if=not_)
    """How often a model was called for this turn before it was handed off."""
    handoffs: SkipJsonSchema[dict[str, str | None]] = Field(default_factory=dict, exclude_if=not_)
    """The agents that have handed this thread on, each with the one that it went to."""


class UserChatResponse(BaseModel):
    """Something for a user to read."""

    content: str | list[ContentPart]
    format: TextFormat = TextFormat.MARKDOWN

    @property
    def text(self) -> str:
        return text_of(self.content)


class SystemAlert(BaseModel):
    """A notice to a user that is not part of the chat, and stays out of its history."""

    title: str
    content: str
    level: AlertLevel = AlertLevel.INFO


@message_type("guild.CancelTurns")
class CancelTurns(BaseModel):
    """Tells a user's proxy to cancel the open turn and those queued behind it."""

    only: str | None = None
    """The conversation id of the one turn to cancel, if the others are to go on."""


@message_type("guild.ClearThread")
class ClearThread(BaseModel):
    """Tells a user's proxy to empty its history and the transcript."""


class EarlierHistory(BaseModel):
    """The history that a proxy had before there were transcripts. The proxy shows it once."""

    entries: list[HistoryEntry]


class UserProxyAgentProps(BaseAgentProps):
    default_target: AgentName | None = None
    """Gets the messages that name no target and match no route."""
    include_message_history: bool = True
    max_history_messages: int = Field(10, ge=0)
    max_history_bytes: int = Field(256 * KIB, ge=0)
    history_ttl: Seconds = 30 * DAY
    turn_timeout: Seconds = 120.0
    max_queued_turns: int = Field(1000, ge=0)
    user_id: str | None = None
    """When set, the proxy serves this user alone."""

    @field_validator("user_id")
    @classmethod
    def _check_user_id(cls, value: str | None) -> str | None:
        return value if value is None else check_user_id(value)

    def agent_references(self) -> dict[str, list[str]]:
        return {"default_target": [self.default_target] if self.default_target else []}


@dataclass(frozen=True, slots=True)
class Question:
    """Something that a handler has asked a user, and waits to be told."""

    id: str
    text: str
    schema: dict[str, Any]
    """The JSON Schema that the answer must fit."""
    conversation_id: str = ""
    asked_at: datetime | None = None
    thread_id: str | None = None
    answered: bool = False
    """Whether the user closed it, with `answer`. Only events and transcripts have closed questions."""
    answer: Any = None


@message_type("guild.ToolUse")
class ToolUse(BaseModel, frozen=True):
    """A language model's call of a tool. It is shown again, with the same `id`, when its status changes."""

    id: str
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    status: Literal["waiting", "running", "done", "failed", "refused"]
    """`waiting` is for an approval, and comes just before its question. The last three end the call."""
    result: str | None = None
    """What the model was told, if the agent shows that."""


@dataclass(frozen=True, slots=True)
class Changed:
    """A thread was cleared, renamed or deleted. Read the transcript and the list of threads again."""


EventKind = Literal[
    "message", "response", "alert", "question", "question_closed", "chunk", "reset", "changed", "tool"
]


@dataclass(frozen=True, slots=True)
class UserEvent:
    """Something that a user's screen should show.

    `message` is what the user sent (`message`), a `UserChatResponse` (`response`), a `SystemAlert`
    (`alert`), a `Question` (`question`, `question_closed`), a `Chunk`, a `Reset`, a `Changed` or a `ToolUse`.
    """

    kind: EventKind
    message: (
        UserMessage
        | UserChatRequest
        | UserChatResponse
        | SystemAlert
        | Question
        | Chunk
        | Reset
        | Changed
        | ToolUse
    )
    conversation_id: str
    cursor: str
    """Give it to `events(after=…)` to go on after this event."""
    ends_turn: bool = False
    """Whether this is the answer, or the alert, with which the conversation's turn ended."""
    thread_id: str | None = None

    @property
    def text(self) -> str:
        """The event's words, whatever its kind."""
        match self.message:
            case Reset() | Changed() | ToolUse():
                return ""
            case Chunk(text=text) | Question(text=text):
                return text
            case _:
                return text_of(self.message.content)


@dataclass(frozen=True, slots=True)
class TranscriptEntry:
    """Something that a user was shown. Its kinds are those of events, and two more.

    `answer` is a question that the user has answered, and `text` is then the answer. `stopped` is what had
    been streamed of a turn that then ended in an alert. An attachment that was too large has an empty `url`.
    """

    kind: Literal["message", "response", "alert", "question", "answer", "question_closed", "stopped"]
    text: str
    message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert | Question | Chunk
    at: datetime
    conversation_id: str
    ends_turn: bool


class Transcript(list[TranscriptEntry]):
    """A thread's entries at one moment, oldest first."""

    def __init__(self, entries: Iterable[TranscriptEntry] = ()) -> None:
        super().__init__(entries)
        self.cursor = "0"
        """Give it to `events(after=…)` to go on from that moment."""
        self.drafts: dict[str, str] = {}
        """What has been streamed so far of an open turn's answer, by conversation id."""


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    id: str
    title: str
    """The start of its first message, until it is renamed."""
    updated_at: datetime

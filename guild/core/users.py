"""The messages that users and agents exchange, and the properties of the proxy between them."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from guild.core.durations import Seconds
from guild.core.ids import check_user_id, shortest_form
from guild.core.messages import message_type
from guild.core.outcomes import Chunk, Reset
from guild.core.props import BaseAgentProps
from guild.core.settings import DAY, KIB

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


class ChatRequest(BaseModel):
    """A user's turn, as an agent gets it. Answer with text or a `UserChatResponse`."""

    user_id: str
    text: str
    content: list[ContentPart] = Field(default_factory=list)
    history: list[HistoryEntry] = Field(default_factory=list)
    """Earlier entries only, oldest first."""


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


EventKind = Literal["message", "response", "alert", "question", "question_closed", "chunk", "reset"]


@dataclass(frozen=True, slots=True)
class UserEvent:
    """Something that a user's screen should show.

    `message` is what the user sent (`message`), a `UserChatResponse` (`response`), a `SystemAlert`
    (`alert`), a `Question` (`question`, `question_closed`), a `Chunk` or a `Reset`.
    """

    kind: EventKind
    message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert | Question | Chunk | Reset
    conversation_id: str
    cursor: str
    """Give it to `events(after=…)` to go on after this event."""
    ends_turn: bool = False
    """Whether this is the answer, or the alert, with which the conversation's turn ended."""

    @property
    def text(self) -> str:
        """The event's words, whatever its kind."""
        match self.message:
            case Reset():
                return ""
            case Chunk(text=text) | Question(text=text):
                return text
            case _:
                return text_of(self.message.content)

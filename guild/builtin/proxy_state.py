"""What a user's proxy stores, and the request that it makes of it. Part of the storage format."""

from dataclasses import dataclass, field
from datetime import datetime

from guild.builtin.history import History
from guild.core.codec import SelfWriting
from guild.core.messages import RawMessage, class_named, introduce
from guild.core.outcomes import Deferred
from guild.core.users import ChatRequest, ContentPart, text_of


@dataclass
class Turn:
    asked: Deferred
    content: str | list[ContentPart] = ""
    target: str = ""
    request_id: str = ""
    """Of the `ChatRequest`, once the turn is open."""
    size: int = 0


@dataclass(slots=True)
class ProxyState(SelfWriting):
    turns: list[Turn] = field(default_factory=list)
    """The open turn, then those queued behind it."""
    reminder_due: datetime | None = None
    transcribed: bool = False
    """Whether the transcript has all of the history. It has none of one that format 1 stored."""
    history: History = field(default_factory=History)

    def to_json(self) -> bytes:
        fields = {"turns": self.turns, "reminder_due": self.reminder_due, "transcribed": self.transcribed}
        return self.history.after(fields)


@dataclass(slots=True)
class _Payload(SelfWriting):
    fields: dict[str, object]
    history: History

    def to_json(self) -> bytes:
        return self.history.after(self.fields)


def chat_request(
    user_id: str, thread_id: str | None, content: str | list[ContentPart], history: History | None
) -> RawMessage:
    """A `ChatRequest`, made without reading the history back into models."""
    if class_named(ChatRequest.__name__) is not ChatRequest:
        introduce(ChatRequest)  # As encoding one would, for handlers that take any type.
    fields: dict[str, object] = {
        "user_id": user_id,
        "text": text_of(content),
        "content": [{"type": "text", "text": content}] if isinstance(content, str) else content,
        "thread_id": thread_id,
    }
    return RawMessage(ChatRequest.__name__, _Payload(fields, history or History()))

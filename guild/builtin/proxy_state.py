"""What a user's proxy stores, and the request that it makes of it. Part of the storage format."""

from dataclasses import dataclass, field
from datetime import datetime

from pydantic import BaseModel

from guild.builtin.history import History
from guild.core.codec import SelfWriting, plain_json
from guild.core.messages import RawMessage, class_named, introduce, message_type
from guild.core.outcomes import Deferred
from guild.core.users import ChatRequest, ContentPart, ModelRound, text_of


@message_type("guild.TurnNote")
class TurnNote(BaseModel):
    """What a language model's agent leaves with the proxy during a turn, for the turns that follow."""

    round: ModelRound | None = None
    """It replaces one with the same id."""
    handoffs: dict[str, str | None] = {}
    """None ends an agent's handoff."""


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
    rounds: list[ModelRound] = field(default_factory=list)
    handoffs: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=History)

    def to_json(self) -> bytes:
        fields = {
            "turns": self.turns, "reminder_due": self.reminder_due, "transcribed": self.transcribed,
            "rounds": self.rounds, "handoffs": self.handoffs,
        }  # fmt: skip
        return self.history.after(fields)

    def notes(self, *, rounds: bool) -> dict[str, object]:
        """The fields that a request has only in a thread with a language model."""
        if not (self.rounds or self.handoffs):
            return {}
        fields = {"rounds": rounds and self.rounds, "handoffs": self.handoffs}
        return {name: value for name, value in fields.items() if value}

    def take_note(self, note: TurnNote) -> None:
        if round := note.round:
            self.rounds = [*(each for each in self.rounds if each.id != round.id), round]
        self.handoffs = {agent: to for agent, to in (self.handoffs | note.handoffs).items() if to}

    def bound_rounds(self, room: float) -> None:
        """Keep the newest that fit, of the turns in the history. A round is kept whole or not at all."""
        kept = []
        for round in reversed(self.rounds):
            if round.conversation_id in self.history and (room := room - len(plain_json(round)) - 1) >= 0:
                kept.append(round)
        self.rounds = kept[::-1]


@dataclass(slots=True)
class _Payload(SelfWriting):
    fields: dict[str, object]
    history: History

    def to_json(self) -> bytes:
        return self.history.after(self.fields)


def chat_request(
    user_id: str,
    thread_id: str | None,
    content: str | list[ContentPart],
    history: History | None,
    notes: dict[str, object] | None = None,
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
    return RawMessage(ChatRequest.__name__, _Payload(fields | (notes or {}), history or History()))

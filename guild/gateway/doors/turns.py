"""A turn as A2A and AG-UI see it: read from its thread's transcript, and then kept up to date by events.

A transcript and its cursor are read at one moment, so any gateway can take up a turn where it stands.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from guild.client.users import events_for_screens
from guild.core.errors import NotFound
from guild.core.outcomes import Chunk, Reset
from guild.core.users import (
    AlertLevel,
    Question,
    SystemAlert,
    Transcript,
    TranscriptEntry,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
)
from guild.gateway.doors.exchange import Exchange

State = Literal["queued", "working", "asking", "answered", "cancelled", "refused", "failed"]

_ALERTS: dict[AlertLevel, State] = {
    AlertLevel.INFO: "cancelled",
    AlertLevel.WARNING: "refused",
    AlertLevel.ERROR: "failed",
}


@dataclass(slots=True)
class Turn:
    id: str
    """Its conversation's."""
    thread_id: str
    message: UserMessage | UserChatRequest | None = None
    """None until the proxy has taken it."""
    said: list[UserChatResponse | SystemAlert | Question] = field(default_factory=list)
    """What came between the message and the ending. A question comes again once it is answered."""
    pieces: list[str] = field(default_factory=list)
    questions: dict[str, Question] = field(default_factory=dict)
    """The open ones, oldest first."""
    ending: UserChatResponse | SystemAlert | None = None
    queued: bool = False
    updated_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def state(self) -> State:
        if self.ending:
            return _ALERTS[self.ending.level] if isinstance(self.ending, SystemAlert) else "answered"
        return "asking" if self.questions else "queued" if self.queued else "working"

    @property
    def at_rest(self) -> bool:
        """Whether it has ended, or waits for its user."""
        return bool(self.ending or self.questions)

    def add(self, shown: UserEvent | TranscriptEntry) -> None:
        self.updated_at = shown.at if isinstance(shown, TranscriptEntry) else datetime.now(UTC)
        self.queued &= shown.kind == "message"
        match message := shown.message:
            case UserMessage() | UserChatRequest():
                self.message = message
            case Chunk():
                self.pieces.append(message.text)
            case Reset():
                self.pieces.clear()
            case Question() if shown.kind == "question":
                self.questions[message.id] = message
                self.said.append(message)
            case Question():
                self.questions.pop(message.id, None)
                if message.answered:
                    self.said.append(message)
            case UserChatResponse() | SystemAlert() if shown.ends_turn:
                self.ending = message
            case UserChatResponse() | SystemAlert():
                self.said.append(message)


class Turns:
    """A thread's turns at one moment, oldest first."""

    def __init__(self, thread_id: str, transcript: Transcript) -> None:
        self._thread_id = thread_id
        self.cursor = transcript.cursor
        found: dict[str, Turn] = {}
        for entry in transcript:
            if entry.conversation_id not in found:
                found[entry.conversation_id] = Turn(entry.conversation_id, thread_id)
            found[entry.conversation_id].add(entry)
        self.by_id = {turn.id: turn for turn in found.values() if turn.message or turn.ending}
        self.unfinished = [turn for turn in self.by_id.values() if not turn.ending]
        for turn in self.unfinished[1:]:
            turn.queued = True
        for turn in self.unfinished:
            turn.pieces = [draft] if (draft := transcript.drafts.get(turn.id)) else []

    def just_sent(self, conversation_id: str) -> Turn:
        """The turn of a message that was sent after this moment. A repeat has the first one's."""
        new = Turn(conversation_id, self._thread_id, queued=bool(self.unfinished))
        return self.by_id.get(conversation_id, new)


async def read_turns(exchange: Exchange, thread_id: str) -> Turns:
    return Turns(thread_id, await exchange.caller.user.thread(thread_id).transcript())


async def follow(exchange: Exchange, turn: Turn, cursor: str) -> AsyncIterator[UserEvent]:
    """Add each of the turn's events to it, and yield it, until the turn is at rest or the caller must go."""
    events = exchange.while_welcome(events_for_screens(exchange.caller.user, cursor))
    while not turn.at_rest and (event := await anext(events, None)):
        if event.conversation_id == turn.id:
            turn.add(event)
            yield event
        elif event.kind == "changed" and event.thread_id in (None, turn.thread_id) and turn.message:
            await _check_kept(exchange, turn)
        # A page of events comes without one wait, while other users stand by.
        await asyncio.sleep(0)


async def _check_kept(exchange: Exchange, turn: Turn) -> None:
    """A deleted thread takes its events with it, perhaps before the one that ended the turn was read."""
    running = await exchange.caller.user.thread(turn.thread_id).turns()
    if turn.id not in running and turn.id not in (await read_turns(exchange, turn.thread_id)).by_id:
        raise NotFound("The thread was deleted or cleared.")

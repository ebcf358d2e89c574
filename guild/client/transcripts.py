"""Reads what `outbound/screens.py` writes: a user's events, and the transcript of a thread."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from guild.client.connection import Connection
from guild.core.envelope import StoredQuestion
from guild.core.messages import decode
from guild.core.outcomes import Chunk, Reset
from guild.core.threads import thread_key
from guild.core.users import (
    Changed,
    EventKind,
    HistoryEntry,
    Question,
    SystemAlert,
    ToolUse,
    Transcript,
    TranscriptEntry,
    UserChatRequest,
    UserChatResponse,
    UserEvent,
    UserMessage,
)
from guild.outbound import screens
from guild.outbound.clock import moment
from guild.streams.commands import users

_MESSAGES: dict[str, tuple[EventKind, type]] = {
    "UserMessage": ("message", UserMessage),
    "UserChatRequest": ("message", UserChatRequest),
    "UserChatResponse": ("response", UserChatResponse),
    "SystemAlert": ("alert", SystemAlert),
}
_BEFORE_AN_ANSWER = {screens.CHUNK, screens.RESET} | {
    name for name, (kind, _) in _MESSAGES.items() if kind == "message"
}


def read_event(fields: list[bytes], cursor: str) -> UserEvent | None:
    """None for a kind of event that only a later release knows."""
    name, conversation, ends_turn, body = fields[1].decode(), fields[3].decode(), fields[5] == b"1", fields[7]
    shown = _read(name, body)
    return shown and UserEvent(*shown, conversation, cursor, ends_turn, thread_of(fields))


def turn_of(fields: list[bytes]) -> bytes | None:
    """The conversation of a user's own message, or of a streamed piece."""
    return fields[3] if fields[1].decode() in _BEFORE_AN_ANSWER else None


def thread_of(fields: list[bytes]) -> str | None:
    return fields[9].decode() if len(fields) > 9 else None


def read_question(stored: StoredQuestion) -> Question:
    return Question(
        stored["id"],
        stored["text"],
        stored["schema"],
        stored["conversation"],
        moment(stored["asked_at"]),
        stored.get("thread"),
        answered="answer" in stored,
        answer=stored.get("answer"),
    )


async def read_transcript(
    connection: Connection, user: str, thread: str | None, untranscribed: list[HistoryEntry]
) -> Transcript:
    """`untranscribed` is a history that the proxy has yet to put into the transcript."""
    fields, ends = await users.transcript(connection.broker, user, thread_key(user, thread))
    numbers = range(int(fields.get(b"first", 0)), int(fields.get(b"next", 0)))
    stored = [] if b"seeded" in fields else list(map(screens.as_transcribed, untranscribed))
    stored += [fields[b"%d" % number] for number in numbers]
    transcript = Transcript(_entries(stored))
    transcript.cursor = "_".join(ends)
    if b"draft" in fields:
        conversation, blocks, _ = fields[b"draft"].decode().split()
        if not any(each.ends_turn and each.conversation_id == conversation for each in transcript):
            text = b"".join(fields[b"d%d" % number] for number in range(1, int(blocks) + 1))
            transcript.drafts[conversation] = text.decode()
    return transcript


def _entries(stored: list[bytes]) -> Iterator[TranscriptEntry]:
    for written in stored:
        at, name, conversation, ends, body = written.split(b" ", 4)
        facts = moment(int(at)), conversation.decode().strip("-"), ends == b"1"
        if name.decode() == screens.STOPPED:
            yield TranscriptEntry("stopped", body.decode(), Chunk(body.decode()), *facts)
        elif shown := _read(name.decode(), body):
            kind, message = shown
            if isinstance(message, Question) and message.answered:
                yield TranscriptEntry("answer", _as_text(message.answer), message, *facts)
            else:
                yield TranscriptEntry(kind, UserEvent(kind, message, "", "").text, message, *facts)


def _read(name: str, body: bytes) -> tuple[Any, Any] | None:
    match name:
        case screens.CHUNK:
            return "chunk", Chunk(body.decode())
        case screens.RESET:
            return "reset", Reset()
        case screens.TOOL:
            return "tool", ToolUse.model_validate_json(body)
        case screens.CHANGED:
            return "changed", Changed()
        case screens.QUESTION | screens.QUESTION_CLOSED:
            return name.strip("()"), read_question(from_json(body))
    kind, cls = _MESSAGES.get(name, (None, object))
    return (kind, decode(cls, name, body)) if kind else None


def _as_text(answer: object) -> str:
    if isinstance(answer, bool):
        return "Yes" if answer else "No"
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)

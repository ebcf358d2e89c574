"""What is written for a user's screens: an event for those that are open, and the transcript for the rest."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

from guild.core.codec import plain_json
from guild.core.durations import milliseconds
from guild.core.settings import Settings
from guild.core.threads import thread_key
from guild.core.users import CUT, HistoryEntry, shortened
from guild.streams.effects import Effects

# The names of events that are not messages. No message type has a bracket in its name.
CHUNK, RESET = "(chunk)", "(reset)"
QUESTION, QUESTION_CLOSED, CHANGED = "(question)", "(question_closed)", "(changed)"
TOOL = "(tool)"
CALL = "(call)"
"""In front of the name of a piece that is for whoever follows a `Call`. Screens pass over these."""
STOPPED = "(stopped)"
"""In a transcript: what had been streamed when a turn ended in an alert."""

_PIECES_KEPT = 10_000
_LARGEST_SHARE = 4
"""One entry takes at most this fraction of `transcript_bytes`."""


def show(
    batch: Effects,
    settings: Settings,
    user: str,
    thread: str | None,
    name: str,
    body: bytes,
    conversation: str,
    ends_turn: bool = False,
) -> None:
    """Streamed pieces have a log of their own, which expires sooner."""
    keys, largest = batch.keys, settings.transcript_bytes // _LARGEST_SHARE
    if name in (CHUNK, RESET) or name.startswith(CALL):
        log = keys.pieces(user), _PIECES_KEPT, settings.piece_ttl
    else:
        log = keys.events(user), settings.user_events_length, settings.user_events_ttl
        if thread:
            touch_thread(batch, settings, user, thread)
    batch.add_event(*log, name, conversation, ends_turn, body, thread or "")
    if name == TOOL or name.startswith(CALL):
        return
    batch.transcribe(
        keys.transcript(thread_key(user, thread)),
        settings.transcript_length,
        settings.transcript_bytes,
        settings.transcript_ttl,
        b"" if len(body) <= largest or name == CHUNK else _abridged(body, largest),
    )


def announce_change(batch: Effects, settings: Settings, user: str, thread: str | None) -> None:
    """Tell the user's screens that a thread was cleared, renamed or deleted."""
    log = batch.keys.events(user), settings.user_events_length, settings.user_events_ttl
    batch.add_event(*log, CHANGED, "", False, b"", thread or "")


def touch_thread(batch: Effects, settings: Settings, user: str, thread: str) -> None:
    batch.stamp_latest(batch.keys.threads(user), thread)
    batch.expire(batch.keys.titles(user), milliseconds(settings.transcript_ttl))


def seed_transcript(batch: Effects, settings: Settings, user: str, history: Iterable[HistoryEntry]) -> None:
    """Put a history from before there were transcripts at the start of the main thread's."""
    key, entries = batch.keys.transcript(user), list(map(as_transcribed, history))
    batch.seed_transcript(key, entries[::-1][: min(settings.transcript_length, 1000)])
    batch.expire(key, milliseconds(settings.transcript_ttl))


def as_transcribed(entry: HistoryEntry) -> bytes:
    """A history's entry as `lua/parts/transcript.lua` would have stored it."""
    fields: dict[str, object] = {"content": entry.parts or entry.text}
    if entry.role == "user":
        name, ends = "UserChatRequest" if entry.parts else "UserMessage", 0
    else:
        name, ends, fields["format"] = "UserChatResponse", 1, entry.format
    start = f"{int(entry.at.timestamp() * 1000)} {name} {entry.conversation_id or '-'} {ends} "
    return start.encode() + plain_json(fields)


def _abridged(body: bytes, most: int) -> bytes:
    """An event that is too large for the transcript, with its attachments by name and its text cut short."""
    data: dict[str, Any] = from_json(body)  # A user's answer may have integers that orjson cannot hold.
    for field, left in (("schema", {}), ("answer", CUT.strip())):
        if not isinstance(data.get(field, ""), str) and len(to_json(data[field])) > most // 3:
            data[field] = left
    parts = data["content"] if isinstance(data.get("content"), list) else []
    del parts[100:]
    for part in parts:
        if part.get("url", "").startswith("data:"):
            part["url"] = ""
    while len(written := to_json(data)) > most:
        texts = [(each, field) for each in (data, *parts) for field in each if isinstance(each[field], str)]
        holder, field = max(texts, key=lambda text: len(text[0][text[1]]))
        if (size := len(holder[field].encode())) < 200:
            del parts[1:]  # What is left is many short parts.
            return to_json(data)
        holder[field] = shortened(holder[field], int(0.98 * size * most / len(written)))
    return written

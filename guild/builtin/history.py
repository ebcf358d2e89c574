"""A user's chat history, and the limits on its length, size and age. Nothing here does I/O."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from math import inf
from typing import Any, Literal

import orjson
from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from guild.core.codec import plain_json
from guild.core.users import (
    CUT,
    ContentPart,
    HistoryEntry,
    TextFormat,
    UserProxyAgentProps,
    shortened,
    text_of,
)

Role = Literal["user", "assistant"]


@dataclass(eq=False, slots=True)
class _Entry:
    """What the bounds need to know of a `HistoryEntry`."""

    role: Role
    conversation_id: str
    at: datetime
    size: int
    """As it counts against `max_history_bytes`."""
    length: int
    """Of its JSON, and one comma."""


class History:
    """Stored and sent as a list of `HistoryEntry`, oldest first.

    Every turn puts the whole of it into two states and a request, so it is kept as JSON, in one piece.
    """

    def __init__(self, entries: Iterable[HistoryEntry] = ()) -> None:
        self._entries: list[_Entry] = []
        self._json = bytearray()
        """The entries, with commas between them."""
        self._per_conversation: dict[str, int] = {}
        self._size = 0
        for entry in entries:
            self._append(entry.role, entry.text, entry.parts, entry.format, entry.at, entry.conversation_id)

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        entries = handler.generate_schema(list[HistoryEntry])
        as_list = core_schema.plain_serializer_function_ser_schema(list, return_schema=entries)
        return core_schema.no_info_after_validator_function(cls, entries, serialization=as_list)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[HistoryEntry]:
        return map(HistoryEntry.model_validate, orjson.loads(b"[" + self._json + b"]"))

    def __contains__(self, conversation_id: object) -> bool:
        return conversation_id in self._per_conversation

    @property
    def length(self) -> int:
        """Of its JSON."""
        return len(self._json)

    def after(self, fields: Mapping[str, object]) -> bytes:
        """Return a JSON object that has these fields followed by `history`."""
        return b"".join((plain_json(fields)[:-1], b',"history":[', self._json, b"]}"))

    def add(
        self,
        role: Role,
        content: str | list[ContentPart],
        text_format: TextFormat,
        *,
        at: datetime,
        conversation_id: str,
        props: UserProxyAgentProps,
    ) -> None:
        """Append an entry, cut to at most half the byte limit so that one turn always fits."""
        text, most = text_of(content), props.max_history_bytes // 2
        parts = [] if isinstance(content, str) or all(part.type == "text" for part in content) else content
        if _size_of(text, parts) > most:
            text, parts = shortened(text if text.strip() else _placeholders(parts), most), []
        self._append(role, text, parts, text_format, at, conversation_id)

    def bound(self, now: datetime, props: UserProxyAgentProps, room: float = inf) -> datetime | None:
        """Keep the newest entries within the limits on count, bytes and age, from the start of a turn.

        `room` limits the JSON, which escapes can make six times as long as the text.
        Returns when the oldest one that is left will be too old.
        """
        entries, lifetime, cut_turns = self._entries, _lifetime(props.history_ttl), []
        while entries and (
            len(entries) > props.max_history_messages
            or self._size > props.max_history_bytes
            or len(self._json) > room
            or entries[0].at + lifetime <= now
        ):
            if entries[0].role == "user":
                cut_turns.append(entries[0].conversation_id)
            self._remove(0)
        # An answer whose question was cut off goes too. What agents said unprompted is a turn of its own.
        for conversation_id in cut_turns:
            index = 0
            while conversation_id in self._per_conversation:
                if entries[index].conversation_id == conversation_id:
                    self._remove(index)
                else:
                    index += 1
        return entries[0].at + lifetime if entries else None

    def _remove(self, index: int) -> None:
        entry = self._entries.pop(index)
        # The first takes the comma behind it along, and any other the one before it.
        start = sum(each.length for each in self._entries[:index]) - 1 if index else 0
        del self._json[start : start + entry.length]
        self._size -= entry.size
        if others := self._per_conversation.pop(entry.conversation_id) - 1:
            self._per_conversation[entry.conversation_id] = others

    def _append(
        self,
        role: Role,
        text: str,
        parts: list[ContentPart],
        text_format: TextFormat,
        at: datetime,
        conversation_id: str,
    ) -> None:
        fields = {
            "role": role,
            "text": text,
            "at": at,
            "parts": parts,
            "format": text_format,
            "conversation_id": conversation_id,
        }
        written, size = plain_json(fields), _size_of(text, parts)
        self._json += b"," + written if self._entries else written
        self._entries.append(_Entry(role, conversation_id, at, size, len(written) + 1))
        self._size += size
        self._per_conversation[conversation_id] = self._per_conversation.get(conversation_id, 0) + 1


@lru_cache
def _lifetime(seconds: float) -> timedelta:
    return timedelta(seconds=seconds)


def _size_of(text: str, parts: list[ContentPart]) -> int:
    size = len(text.encode())
    return size + sum(len(plain_json(part)) for part in parts) if parts else size


def _placeholders(parts: list[ContentPart]) -> str:
    """What stands for attachments that were too large to keep. Model servers refuse an empty message."""
    return " ".join(f"[{part.type} not kept]" for part in parts if part.type != "text") or CUT.strip()

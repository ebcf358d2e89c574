"""A partition's *sleeping* handlers: those that wait, or are parked, and are not in memory.

Such a handler is only its journal and its message in Redis. To know when to replay it, a worker keeps a
few hundred bytes, in objects that the garbage collector need not visit.
"""

import struct
from collections.abc import Iterator

_RECORD = struct.Struct("12sq")  # The journal's id and a hash of the conversation. The entry id follows.


class Sleepers:
    def __init__(self) -> None:
        self.records: dict[str, bytes] = {}
        """By instance key. Only an instance's first message can have a handler."""
        self._by_journal: dict[bytes, str] = {}
        self._by_conversation: dict[int, str | set[str]] = {}

    def add(self, key: str, entry_id: bytes, journal_id: str, conversation: str) -> None:
        self.discard(key)
        journal, conversation_hash = bytes.fromhex(journal_id), hash(conversation)
        self.records[key] = _RECORD.pack(journal, conversation_hash) + entry_id
        self._by_journal[journal] = key
        others = self._by_conversation.setdefault(conversation_hash, key)
        if isinstance(others, set):
            others.add(key)
        elif others != key:
            self._by_conversation[conversation_hash] = {others, key}

    def discard(self, key: str) -> None:
        if record := self.records.pop(key, None):
            journal, conversation_hash = _RECORD.unpack_from(record)
            del self._by_journal[journal]
            others = self._by_conversation[conversation_hash]
            if isinstance(others, set) and len(others) > 1:
                others.remove(key)
            else:
                del self._by_conversation[conversation_hash]

    def entry_id(self, key: str) -> bytes:
        return self.records[key][_RECORD.size :]

    def journal_id(self, key: str) -> str:
        return self.records[key][:12].hex()

    def with_journal(self, journal_id: str) -> str | None:
        return self._by_journal.get(bytes.fromhex(journal_id))

    def in_conversation(self, conversation: str) -> Iterator[str]:
        """It may include others, whose conversation has the same hash."""
        keys = self._by_conversation.get(hash(conversation), ())
        return iter([keys] if isinstance(keys, str) else list(keys))

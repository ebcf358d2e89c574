"""Deals a backup's records out to another number of shards.

Most records say whose they are. A journal, a timer or a session is placed by another record, and streams that
are merged must be in order. So the records go through a temporary SQLite file, and are read in stages.
"""

import marshal
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import orjson

from guild.core.envelope import FORMAT
from guild.core.ids import DEFAULT_KEY
from guild.core.shards import shard_of, shard_of_address, shard_of_digest
from guild.streams.backup.records import Placed, Record
from guild.streams.broker import as_dict, entry_order

_STAGES = {b"progress": 0, b"inbox": 1, b"timer-data": 2}
"""Keys that place others are read before those. Any other is in the last stage."""

_BY_DIGEST = {b"map", b"early", b"events", b"pieces", b"questions", b"transcript", b"threads", b"titles"}
_EVERYWHERE = {b"directory", b"cancelled", b"once", b"kept", b"kept-for", b"writer"}
_MERGED = {b"inbox", b"dead", b"topic"}


def reshard(records: Iterable[Placed], before: int, after: int) -> Iterator[Placed]:
    dealer = _Dealer(before, after)
    with closing(sqlite3.connect("")) as store:  # An empty name makes a temporary file.
        store.execute("CREATE TABLE records (stage, kind, name, ms, sequence, source, record)")
        store.execute("CREATE INDEX by_name ON records (name, source)")
        for source, record in records:
            kind, name = record[:2]
            if kind == b"clear":  # What came before it was read in part, and is read again.
                store.execute("DELETE FROM records WHERE name = ? AND source = ?", (name, source))
                continue
            dealer.notice(record)
            stage = 4 if kind == b"expiry" else _STAGES.get(name.partition(b":")[0], 3)
            order = entry_order(record[2]) if kind in (b"entry", b"last-id", b"emptied") else (0, 0)
            row = (stage, kind, name, *order, source, marshal.dumps(record))
            store.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        query = "SELECT source, record FROM records ORDER BY stage, name, kind, ms, sequence, source, rowid"
        for source, stored in store.execute(query):
            yield from dealer.deal(source, marshal.loads(stored))
    yield from dealer.totals()


class _Dealer:
    def __init__(self, before: int, after: int) -> None:
        self._before, self._after = before, after
        self._everywhere = range(after)
        self._journals: dict[bytes, int] = {}
        self._sessions: dict[bytes, int] = {}
        self._timers: dict[bytes, int] = {}
        self._delayed: Counter[tuple[int, bytes]] = Counter()
        self._counts: Counter[bytes] = Counter()
        self._epochs: dict[bytes, int] = {}
        self._last_kept = b""

    def notice(self, record: Record) -> None:
        """Sees every record before the first is dealt."""
        sort, _, session_id = record[1].partition(b":")
        if sort == b"session" and record[0] == b"hash" and (stored := as_dict(record[2:]).get(b"record")):
            self._sessions[session_id] = shard_of_address(
                orjson.loads(stored)["sides"]["responder"], self._after
            )

    def deal(self, source: int, record: Record) -> Iterator[Placed]:
        kind, name, *values = record
        sort = name.partition(b":")[0]
        if sort == b"handled" or (sort in _MERGED and kind in (b"last-id", b"emptied")):
            return
        if sort == b"directory" and source:  # A mirror may be behind.
            return
        if sort == b"kept" and kind != b"expiry":  # An earlier change left a copy in every shard.
            if kind != b"entry" or name == self._last_kept:
                return
            self._last_kept = name
        if kind == b"expiry":  # It does nothing where the key is missing.
            yield from ((shard, record) for shard in self._everywhere)
        elif sort in _MERGED:
            yield (
                self._place_entry(sort, name, values),
                [kind, name, self._renumber(source, values[0]), *values[1:]],
            )
        elif (shards := self._place_whole(sort, name)) is not None:
            if sort == b"early":
                values[::2] = [self._renumber(source, entry_id) for entry_id in values[::2]]
            yield from ((shard, [kind, name, *values]) for shard in shards)
        else:
            width = 1 if kind == b"set" else 2
            for start in range(0, len(values), width):
                item = values[start : start + width]
                for shard in self._place_item(source, sort, item):
                    yield shard, [kind, name, *item]

    def totals(self) -> Iterator[Placed]:
        for field, count in self._counts.items():
            yield 0, [b"hash", b"counts", field, b"%d" % count]
        for (shard, agent), count in self._delayed.items():
            yield shard, [b"hash", b"meta", b"delayed:" + agent, b"%d" % count]
        for shard in self._everywhere:
            for field, epoch in self._epochs.items():
                yield shard, [b"hash", b"leases", field, b"%d" % epoch]

    def _renumber(self, source: int, entry_id: bytes) -> bytes:
        """An id that no other shard's entry has, with the same time and in the same order."""
        milliseconds, sequence = entry_order(entry_id)
        return b"%d-%d" % (milliseconds, sequence * self._before + source)

    def _of_key(self, key: bytes | str) -> int:
        return shard_of(key if isinstance(key, str) else key.decode(errors="replace"), self._after)

    def _place_entry(self, sort: bytes, name: bytes, values: list[bytes]) -> int:
        if sort == b"topic":
            return self._of_key(name.partition(b":")[2])
        fields = as_dict(values[1:])
        shard = self._of_key(fields.get(b"key", b""))
        head = fields.get(b"head", b"") if sort == b"inbox" else b""
        if b'"journal"' in head and (resumed := orjson.loads(head).get("journal")):
            self._journals[resumed.encode()] = shard
        return shard

    def _place_whole(self, sort: bytes, name: bytes) -> Sequence[int] | None:
        """The shards of a key that is not divided, or None for one that is."""
        last = name.rpartition(b":")[2]
        if sort in _BY_DIGEST:
            return [shard_of_digest(last.decode(), self._after)]
        match sort:
            case b"session" | b"moves":
                return [self._sessions.get(last, 0)]
            case b"journal":
                return [self._journals.get(last, 0)]
            case b"schedule":
                return [self._of_key(DEFAULT_KEY)]
            case b"permits":
                return [0]
        return self._everywhere if sort in _EVERYWHERE else None

    def _place_item(self, source: int, sort: bytes, item: list[bytes]) -> Sequence[int]:
        """The shards of one field or member. It may change the item."""
        field = item[0]
        match sort:
            case b"state" | b"topics":
                return [self._of_key(field)]
            case b"waiting-at":
                return [self._of_key(field.partition(b"/")[2])]
            case b"waiting":
                return [shard_of_address(orjson.loads(item[1])["agent"], self._after)]
            case b"progress":
                progress, item[0] = orjson.loads(item[1]), self._renumber(source, field)
                shard = self._of_key(progress["key"])
                if progress["journal"]:
                    self._journals[progress["journal"].encode()] = shard
                return [shard]
            case b"timer-data":
                self._timers[field] = shard = self._place_timer(orjson.loads(item[1]))
                if agent := field.partition(b"@")[2]:
                    self._delayed[shard, agent] += 1
                return [shard]
            case b"timers" | b"delayed":
                return [self._timers[field]] if field in self._timers else []
            case b"counts":
                self._counts[field] += int(item[1])
            case b"leases":
                # Epochs must go on rising. With no chain of them in `meta`, each waiting handler is replayed.
                self._epochs[field] = max(self._epochs.get(field, 0), int(item[1].partition(b" ")[0]))
            case b"meta" if source == 0 and field in (b"about", b"format", b"skew"):
                if field == b"about":
                    item[1] = orjson.dumps(orjson.loads(item[1]) | {"shards": self._after})
                elif field == b"format" and self._after > 1:
                    item[1] = b"%d" % FORMAT
                return self._everywhere
        return []

    def _place_timer(self, timer: dict[str, Any]) -> int:
        match timer:
            case {"kind": "deliver", "key": key}:
                return self._of_key(key)
            case {"reply": {"journal": journal}} | {"question": {"journal": journal}}:
                return self._journals.get(journal.encode(), 0)
            case {"kind": "outcome", "cause": {"sender": sender}}:
                return shard_of_address(sender, self._after)
            case {"kind": "outcome", "cause": {"user": user}}:  # A client's call in that user's name.
                return self._of_key(user)
            case {"kind": "session", "session": session}:
                return self._sessions.get(session.encode(), 0)
            case {"kind": "tick" | "cron"}:
                return self._of_key(DEFAULT_KEY)
        return 0

"""A batch of writes that one script call applies as a whole. `lua/parts/batch.lua` reads it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import orjson

from guild.streams.keys import Keys

_CHUNK = 1000  # Lua's `unpack` fails at 8,000 values.

Value = bytes | str
"""Numbers go as text, because Lua would round large ones, and some servers write them with an exponent."""


class _Block(AbstractContextManager[int]):
    def __init__(self, args: list[Any], number: int) -> None:
        self._args, self._number = args, number

    def __enter__(self) -> int:
        return self._number

    def __exit__(self, *_: object) -> None:
        self._args += (2, "end", 1)


class Effects:
    """A list of writes, some of which may depend on a condition.

    Each `if_…` method opens a block that is skipped unless its condition holds when the script reaches it.
    The block yields a number, which the batch's result lists if the block was skipped.
    """

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.args: list[Any] = []
        self.size = 0
        """Bytes of messages and values so far."""
        self.named: dict[str, int] = {}
        """The keys named beyond the fixed ones, with their indexes."""
        self._guards = 0

    def index(self, key: str) -> int:
        return self.named.setdefault(key, len(self.named) + 10)

    def fixed_keys(self, writer: str) -> tuple[str, ...]:
        k = self.keys
        return (k.meta, writer, k.timers, k.timer_data, k.signals, k.news, k.waiting, k.cancelled, k.leases)

    def pack(self) -> tuple[bytes, bytes, bytes]:
        """The effects as JSON with a null for each value that is bytes, their lengths, and those values.

        Sending every name, number and value as an argument of its own would cost several times as much.
        """
        values: list[bytes] = []
        effects = orjson.dumps(self.args, default=values.append)
        return effects, orjson.dumps([*map(len, values)]), b"".join(values)

    def _add(self, name: str, key: str | None, *args: Value) -> None:
        self.args += (len(args) + 2, name, self.index(key) if key else 1, *args)

    def _add_many(self, name: str, key: str, args: Sequence[Value]) -> None:
        for start in range(0, len(args), _CHUNK):
            self._add(name, key, *args[start : start + _CHUNK])

    # Streams

    def add_message(self, stream: str, key: str, head: Value, body: bytes) -> None:
        """Append a message to a stream. It bypasses `_add` for speed, since every message comes here."""
        self.args += (5, "message", self.named.get(stream) or self.index(stream), key, head, body)
        self.size += len(body)

    def add_entry(self, stream: str, *fields: Value) -> None:
        self._add("XADD", stream, "*", *fields)
        self.size += sum(len(field) for field in fields if isinstance(field, bytes))

    def add_outcome(self, log: str, ttl: float, name: str, body: bytes) -> None:
        """Store an answer as the only entry of a log that clients may follow for `ttl` seconds."""
        self._add("outcome", log, str(int(ttl * 1000) or 1), name, body)
        self.size += len(body)

    def add_event(
        self,
        log: str,
        length: int,
        ttl: float,
        name: str,
        conversation: str,
        ends: bool,
        body: bytes,
        thread: str,
    ) -> None:
        """Add to a capped log that expires after `ttl` seconds, and that clients may follow."""
        ttl_ms, flag = str(int(ttl * 1000) or 1), "1" if ends else "0"
        self.args += (
            9,
            "event",
            self.index(log),
            str(length),
            ttl_ms,
            name,
            conversation,
            flag,
            body,
            thread,
        )
        self.size += len(body)

    def transcribe(self, transcript: str, length: int, size: int, ttl: float, abridged: bytes) -> None:
        """Enter the event that was just added into a transcript, with another body if one is given."""
        self.args += (
            6,
            "transcribe",
            self.index(transcript),
            length,
            size,
            str(int(ttl * 1000) or 1),
            abridged or "",
        )

    def seed_transcript(self, transcript: str, newest_first: Sequence[bytes]) -> None:
        self._add("seed", transcript, *newest_first)

    def remove_entries(self, stream: str, ids: Sequence[Value]) -> None:
        self._add_many("XDEL", stream, ids)

    def cap(self, stream: str, length: int) -> None:
        self._add("XTRIM", stream, "MAXLEN", str(length))

    def log(self, count: int, keep: int, rows: bytes) -> None:
        self._add("log", self.keys.handled, str(count), str(keep), rows)

    def notify(self, stream: str, name: str) -> None:
        """Tell the readers of `signals` or `news` that the thing of this name has changed."""
        self._add("notify", stream, name)

    def forward(self, target: int, call: bytes) -> None:
        """Add a line to this batch's entry in the outbox for another shard."""
        self.args += (
            4,
            "forward",
            self.index(self.keys.outbox(target)),
            self.index(self.keys.outboxes),
            call,
        )
        self.size += len(call)

    # Hashes, sets and lists

    def put(self, key: str, *fields_and_values: Value) -> None:
        self._add_many("HSET", key, fields_and_values)

    def put_fields(self, key: str, fields: Mapping[str, Value]) -> None:
        """Like `put`, for values that count towards the batch's size."""
        self.size += sum(map(len, fields.values()))
        if 0 < len(fields) <= _CHUNK // 2:
            args = self.args
            args += (2 * len(fields) + 2, "HSET", self.named.get(key) or self.index(key))
            for item in fields.items():
                args += item
        else:
            self.put(key, *chain.from_iterable(fields.items()))

    def drop(self, key: str, *fields: Value) -> None:
        self._add_many("HDEL", key, fields)

    def count(self, field: str, amount: int) -> None:
        self._add("count", self.keys.counts, field, str(amount))

    def raise_to(self, key: str, field: str, number: int) -> None:
        self._add("raise_to", key, field, str(number))

    def stamp(self, key: str, field: str) -> None:
        """Set a field to the guild's time."""
        self._add("stamp", key, field)

    def stamp_latest(self, key: str, field: str) -> None:
        """Set a field to the guild's time in microseconds."""
        self._add("stamp_latest", key, field)

    def put_if_new(self, key: str, field: str, value: Value) -> None:
        self._add("HSETNX", key, field, value)

    def add_member(self, key: str, member: str) -> None:
        self._add("SADD", key, member)

    def drop_member(self, key: str, member: str) -> None:
        self._add("SREM", key, member)

    def list_until(self, index: str, name: str, ttl_ms: int) -> None:
        self._add("list_until", index, name, str(ttl_ms))

    def push(self, key: str, value: bytes, keep: int) -> None:
        self._add("RPUSH", key, value)
        self._add("LTRIM", key, str(-keep), "-1")

    def expire(self, key: str, ttl_ms: int) -> None:
        self._add("PEXPIRE", key, str(ttl_ms))

    def delete(self, key: str) -> None:
        self._add("UNLINK", key)

    # Timers, journals, cancels and leases

    def set_timer(self, timer_id: str, delay_ms: int, data: bytes) -> None:
        self._add("set_timer", None, timer_id, str(delay_ms), data)
        self.size += len(data)

    def set_timer_at(self, timer_id: str, due_ms: int, data: bytes) -> None:
        self._add("set_timer_at", None, timer_id, str(due_ms), data)
        self.size += len(data)

    def repeat_timer(self, timer_id: str, period_ms: int) -> None:
        self._add("repeat_timer", None, timer_id, str(period_ms))

    def remove_timer(self, timer_id: str) -> None:
        self._add("remove_timer", None, timer_id)

    def pause_timer(self, timer_id: str) -> None:
        self._add("shift_timer", None, timer_id, "1")

    def resume_timer(self, timer_id: str) -> None:
        self._add("shift_timer", None, timer_id, "-1")

    def advance_clock(self, by_ms: int) -> None:
        self._add("advance_clock", None, str(by_ms))

    def tell_journal(self, journal_id: str, field: str, value: bytes) -> None:
        self._add("tell", self.keys.journal(journal_id), journal_id, field, value)
        self.size += len(value)

    def cancel(self, conversation_id: str, ttl_ms: int) -> None:
        self._add("cancel", self.keys.delayed(conversation_id), conversation_id, str(ttl_ms))

    def note_epochs(self, field: str, first: int, last: int) -> None:
        """Record that workers of format 2 or later have held a lease from one epoch to another."""
        self.put(self.keys.meta, f"epochs:{field}", f"{first} {last}")

    def release(self, field: str, lease: str) -> None:
        self.put(self.keys.leases, field, lease.partition(" ")[0])
        self._add("roster_changed", None)

    # Guards

    def _guard(self, name: str, key: str | None, *args: Value) -> AbstractContextManager[int]:
        self._add(name, key, *args)
        self._guards += 1
        return _Block(self.args, self._guards)

    def if_claimed(self, timer_id: str) -> AbstractContextManager[int]:
        """Remove a timer, and run the block if it was there. Of several batches, only the first does."""
        return self._guard("claim", None, timer_id)

    def if_pending(self, timer_id: str) -> AbstractContextManager[int]:
        return self._guard("pending", None, timer_id)

    def if_due(self, timer_id: str) -> AbstractContextManager[int]:
        return self._guard("due", None, timer_id)

    def if_before(self, time_ms: int) -> AbstractContextManager[int]:
        """Run the block if the guild's clock has not reached this time."""
        return self._guard("before", None, str(time_ms))

    def if_reached(self, time_ms: int) -> AbstractContextManager[int]:
        return self._guard("reached", None, str(time_ms))

    def if_equal(self, key: str, field: str, value: Value) -> AbstractContextManager[int]:
        """Run the block if a field has this value. A missing field equals the empty string."""
        return self._guard("equals", key, field, value)

    def if_different(self, key: str, field: str, value: Value) -> AbstractContextManager[int]:
        return self._guard("differs", key, field, value)

    def if_fits(self, key: str, field: str, most: int) -> AbstractContextManager[int]:
        """Run the block if a hash has this field, or has fewer than `most` fields."""
        return self._guard("fits", key, field, str(most))

    def if_exists(self, key: str) -> AbstractContextManager[int]:
        return self._guard("exists", key)

    def if_missing(self, key: str) -> AbstractContextManager[int]:
        return self._guard("missing", key)

    def if_taken(self, stream: str, entry_id: str) -> AbstractContextManager[int]:
        """Remove a stream entry, and run the block if it was still there."""
        return self._guard("take", stream, entry_id)

    def if_not_cancelled(self, conversation_id: str) -> AbstractContextManager[int]:
        return self._guard("uncancelled", None, conversation_id)

    def if_first(self, key_id: str, ttl_ms: int, use: str) -> AbstractContextManager[int]:
        """Record a use of an idempotency key and run the block, unless it was used within `ttl_ms`.

        If it was, the result also lists `<number>=<that use>`. A use has no spaces, and starts with its
        message's id and a colon.
        """
        return self._guard("once", self.keys.once(key_id), str(ttl_ms), use)

    def if_latest(self, key_id: str, message_id: str) -> AbstractContextManager[int]:
        """Run the block unless an idempotency key now stands for another message than this one."""
        return self._guard("latest", self.keys.once(key_id), message_id)

    def if_marked(self, source: int, before: str, after: str) -> AbstractContextManager[int]:
        """Move the mark for another shard's outbox and run the block, if the mark is at `before`.

        If it is not, the result also lists `<number>=<where it is>`.
        """
        return self._guard("marked", self.keys.marks, str(source), before, after)

    def if_unsent(self, writer_id: str, number: int, ttl_ms: int) -> AbstractContextManager[int]:
        """Run the block if another writer's batch was never applied, and make sure it never will be."""
        return self._guard("unsent", self.keys.writer(writer_id), str(number), str(ttl_ms))

"""The one seam between shards. A write that belongs to another shard becomes an entry in an outbox.

Nobody else needs to know where a write belongs. `ShardedBatch` takes over each of `Batch`'s methods that can
concern another shard, and stores the call in its place. A courier makes the same call at the other shard.
An outbox entry has one call to a line: a JSON list of the method's name and its arguments.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from guild.core.directory import Directory
from guild.core.envelope import Head, Reply, SessionMove, StoredQuestion
from guild.core.errors import BrokerError
from guild.core.settings import Settings
from guild.core.shards import home_of, shard_of, shard_of_address, shards_named
from guild.outbound.batch import Batch, Effect
from guild.streams.keys import Keys

Call = tuple[Callable[..., object], list[Any]]

_FORWARDED = (
    "agree", "answer", "cancel_conversation", "deliver", "deliver_later", "list_question", "make_move",
    "pause_timer", "resume_timer", "see_move", "show", "tell_client", "touch_thread", "unlist_question",
)  # fmt: skip
"""These names and their arguments are part of the storage format."""


class ShardedBatch(Batch):
    def __init__(self, keys: Keys, directory: Directory, settings: Settings, *, strict: bool) -> None:
        super().__init__(keys, directory, settings, strict=strict)
        self.forwarded = Counter()
        self._home = home_of(keys.shard, keys.shards)

    def _at(self, shards: Iterable[int], name: str, *args: object, load: str = "") -> None:
        """Make a call at each of these shards. `load` is the agent whose backlog it adds to."""
        for shard in shards:
            if shard == self.keys.shard:
                getattr(Batch, name)(self, *args)
            else:
                self.forward(shard, orjson.dumps([name, *args], default=_write_bytes))
                self.forwarded[shard, load] += 1

    def _shard_of(self, key: str) -> tuple[int]:
        return (shard_of(key, self.keys.shards),)

    # To an instance's shard

    def deliver(self, agent: str, key: str, head: Head | bytes, body: bytes, *, strict: bool = True) -> None:
        if (shard := shard_of(key, self.keys.shards)) == self.keys.shard:
            super().deliver(agent, key, head, body, strict=strict)
        else:
            self.recipient(agent, strict=strict)
            self._at([shard], "deliver", agent, key, head, body, load=agent)

    def deliver_later(
        self, agent: str, key: str, head: Head, body: bytes, delay_ms: int, at_ms: int | None
    ) -> None:
        self.recipient(agent)
        self._at(self._shard_of(key), "deliver_later", agent, key, head, body, delay_ms, at_ms, load=agent)

    # To the asker's shard, which holds the request's timer, and so decides its outcome

    def answer_later(
        self, reply: Reply, name: str, body: bytes, cause: Head, delay_ms: int, at_ms: int | None = None,
        **more: str,
    ) -> None:  # fmt: skip
        if self._home:
            reply["home"] = self._home
        super().answer_later(reply, name, body, cause, delay_ms, at_ms, **more)

    def answer(self, reply: Reply, name: str, body: bytes, cause: Head, sender: str | None = None) -> None:
        only_delivers = "inbox" in reply and not reply.get("timed")
        shards = [self.keys.shard] if only_delivers else self._homes(reply)
        self._at(shards, "answer", reply, name, body, cause, sender)

    def agree(self, reply: Reply) -> None:
        self._at(self._homes(reply), "agree", reply)

    def tell_client(self, reply: Reply, name: str, body: bytes) -> None:
        self._at(self._homes(reply), "tell_client", reply, name, body)

    def _homes(self, reply: Reply) -> Iterable[int]:
        return shards_named(reply.get("home"), self.keys.shards)

    # To a user's shard

    def show(
        self, user: str, thread: str | None, name: str, body: bytes, conversation: str,
        ends_turn: bool = False,
    ) -> None:  # fmt: skip
        self._at(self._shard_of(user), "show", user, thread, name, body, conversation, ends_turn)

    def touch_thread(self, user: str, thread: str) -> None:
        self._at(self._shard_of(user), "touch_thread", user, thread)

    def list_question(self, question: StoredQuestion) -> None:
        listed = {**question, "home": self._home} if self._home else question
        self._at(self._shard_of(question["user"]), "list_question", listed)

    def unlist_question(self, user: str, question_id: str) -> None:
        self._at(self._shard_of(user), "unlist_question", user, question_id)

    # To the responder's shard, which holds the dialogue's session

    def make_move(self, move: SessionMove, head: Head, body: bytes, then: Effect | None = None) -> int:
        if (shard := shard_of_address(move["responder"], self.keys.shards)) == self.keys.shard:
            return super().make_move(move, head, body, then)
        self._at([shard], "make_move", move, head, body)
        return 0

    def see_move(self, session_id: str, responder: str, role: str, number: int) -> None:
        shard = shard_of_address(responder, self.keys.shards)
        self._at([shard], "see_move", session_id, responder, role, number)

    # To every shard

    def cancel_conversation(self, conversation_id: str) -> None:
        self._at(range(self.keys.shards), "cancel_conversation", conversation_id)

    def pause_timer(self, timer_id: str) -> None:
        self._at(range(self.keys.shards), "pause_timer", timer_id)

    def resume_timer(self, timer_id: str) -> None:
        self._at(range(self.keys.shards), "resume_timer", timer_id)


def batch_class_for(keys: Keys) -> type[Batch]:
    return ShardedBatch if keys.shards > 1 else Batch


def read_calls(entry: bytes, waited_ms: int) -> list[Call]:
    """The calls in an outbox entry. The time that it has waited counts towards delays and deadlines."""
    calls: list[Call] = []
    for line in entry.split(b"\n"):
        name, *written = orjson.loads(line)
        if name not in _FORWARDED:
            raise BrokerError(f"An outbox holds a call of {name!r}, which only a newer release can make.")
        args = [each[""].encode() if type(each) is dict and "" in each else each for each in written]
        if name == "deliver" and type(head := args[2]) is dict and "ttl" in head:
            head["ttl"] = max(head["ttl"] - waited_ms, 0)
        if name == "deliver_later":
            args[4] = max(args[4] - waited_ms, 0)
        calls.append((_deliver_later if name == "deliver_later" else getattr(Batch, name), args))
    return calls


def deliveries_in(entry: bytes, conversation_id: str) -> Iterator[tuple[str, Head]]:
    """The messages of one conversation in an outbox entry, each with the instance that it is for."""
    for line in entry.split(b"\n"):
        if line.startswith(b'["deliver') and conversation_id.encode() in line:
            _, agent, key, written, *_ = orjson.loads(line)
            head: Head = orjson.loads(written[""]) if "" in written else written
            if head["conv"] == conversation_id:
                yield f"{agent}/{key}", head


def _deliver_later(batch: Batch, agent: str, key: str, head: Head, *more: Any) -> None:
    """A cancel removes the conversation's delayed sends, and may have overtaken this one."""
    with batch.if_not_cancelled(head["conv"]):
        Batch.deliver_later(batch, agent, key, head, *more)


def _write_bytes(value: bytes) -> dict[str, str]:
    return {"": value.decode()}

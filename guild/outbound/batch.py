"""Turns the messages that a handler or a client sends into writes to Redis.

Where a message goes depends on the directory. So callers keep an `Effect`, a function that adds their
writes to a batch, and the batch can be built again if the directory has changed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from time import time_ns
from typing import Any

from guild.core.codec import plain_json
from guild.core.directory import AgentInfo, Directory, is_large, subscribers
from guild.core.durations import milliseconds
from guild.core.envelope import BASE_FORMAT, Head, Reply, SessionMove, StoredQuestion, set_user
from guild.core.ids import AgentId, derive_id, partition_of
from guild.core.messages import DATA
from guild.core.outcomes import FAILURE, FailureKind
from guild.core.settings import Settings
from guild.outbound import screens
from guild.streams.effects import Effects, Value
from guild.streams.keys import Keys

Effect = Callable[["Batch"], Any]

# A client can receive this before a request's outcome, as it can a `CHUNK` or a `RESET`.
AGREED = "(agreed)"

_OUTCOMES_TTL_MS = 300_000


def failure_body(kind: FailureKind, message: str) -> bytes:
    return plain_json({"kind": kind, "message": message})


class Batch(Effects):
    """The writes for a set of sends, addressed with one version of the directory.

    An unknown recipient raises if the batch is `strict`. Otherwise its message becomes a dead letter.
    """

    forwarded: Counter[tuple[int, str]] = Counter()
    """The count of calls for other shards, by shard and by the agent that gets a message, if one does."""

    def __init__(self, keys: Keys, directory: Directory, settings: Settings, *, strict: bool) -> None:
        super().__init__(keys)
        self.directory = directory
        self.settings = settings
        self.load: dict[str, int] = {}
        """How many messages each agent gets."""
        self.broken: Mapping[str, str] = {}
        """Inboxes that cannot take a message, each with the reason. Their messages become dead letters."""
        self._strict = strict
        self._topics: dict[str, str] = {}
        self._clients: dict[str, str] = {}

    @property
    def targets(self) -> set[int]:
        """The other shards that it has calls for."""
        return {shard for shard, _ in self.forwarded}

    def recipient(self, agent: str, *, strict: bool = True) -> AgentInfo | None:
        return self.directory[agent] if self._strict and strict else self.directory.agents.get(agent)

    def deliver(self, agent: str, key: str, head: Head | bytes, body: bytes, *, strict: bool = True) -> None:
        written = head if isinstance(head, bytes) else plain_json(head)
        info = self.directory.agents.get(agent) or self.recipient(agent, strict=strict)
        if info is None:
            error = f"The agent {agent!r} was removed. Add it again, and retry this dead letter."
            return self.add_dead_letter(agent, key, written, body, reason="unknown_agent", error=error)
        inbox = self.keys.inbox(agent, partition_of(key, info.partitions))
        if inbox in self.broken:
            return self.add_dead_letter(
                agent, key, written, body, reason="broken_inbox", error=self.broken[inbox]
            )
        self.add_message(inbox, key, written, body)
        self.load[agent] = self.load.get(agent, 0) + 1
        return None

    def deliver_after(
        self, to: AgentId, head: Head, body: bytes, delay_ms: int, at_ms: int | None = None
    ) -> None:
        """Deliver after a delay, or with `at_ms` when the guild's clock has reached that time."""
        if delay_ms or at_ms is not None:
            self.deliver_later(to.type, to.key, head, body, delay_ms, at_ms)
        else:
            self.deliver(to.type, to.key, head, body)

    def deliver_later(
        self, agent: str, key: str, head: Head, body: bytes, delay_ms: int, at_ms: int | None
    ) -> None:
        if at_ms is None:
            return self._set_delivery(agent, key, head, body, delay_ms, None)
        load = dict(self.load)
        with self.if_before(at_ms):
            self._set_delivery(agent, key, head, body, 0, at_ms)
        self.load = load  # Only one of the two blocks runs.
        with self.if_reached(at_ms):
            return self.deliver(agent, key, head, body)

    def _set_delivery(
        self, agent: str, key: str, head: Head, body: bytes, delay_ms: int, at_ms: int | None
    ) -> None:
        # Timers that are due together fire in the order of their ids, so these start with the time.
        timer_id = f"{time_ns():x}{len(self.args):08x}{head['id']}"
        info = self.recipient(agent)
        if info and not info.proxy:  # A proxy has a reminder for every user, which is no backlog.
            timer_id += f"@{agent}"
            self.load[agent] = self.load.get(agent, 0) + 1
        self.schedule(
            timer_id, delay_ms, "deliver", at_ms=at_ms, agent=agent, key=key, head=head, body=body.decode()
        )
        self.add_member(self.keys.delayed(head["conv"]), timer_id)

    def publish(self, topic: str, source: str, head: Head, body: bytes, publisher: str | None) -> None:
        written = plain_json(head)
        log = self._topics.get(topic) or self._topics.setdefault(topic, self.keys.topic_log(topic))
        self.add_message(log, source, written, body)
        for agent, key in subscribers(self.directory, topic, source, head.get("user"), head.get("thread")):
            if f"{agent}/{key}" != publisher:
                self.deliver(agent, key, written, body)

    def answer(self, reply: Reply, name: str, body: bytes, cause: Head, sender: str | None = None) -> None:
        """Give a request its outcome, unless it has one. `cause` is the message that led to the outcome."""
        if reply.get("timed"):
            with self.if_claimed(reply["id"]):
                self._write_outcome(reply, name, body, cause, sender)
        else:
            self._write_outcome(reply, name, body, cause, sender)

    def _write_outcome(self, reply: Reply, name: str, body: bytes, cause: Head, sender: str | None) -> None:
        if reply.get("kept"):
            # A request may outlast its key, and must not then answer for the key's next use.
            with self.if_latest(reply["id"], reply["use"]) if "use" in reply else nullcontext():
                kept, ttl = self.keys.kept(reply["id"]), self.settings.idempotency_ttl
                self.add_outcome(kept, ttl, name, body)
                if "user" in cause:
                    self.list_until(self.keys.kept_for(cause["user"]), kept, milliseconds(ttl))
        if "client" in reply:
            self.tell_client(reply, name, body)
        elif "journal" in reply:
            self.tell_journal(reply["journal"], f"o{reply['slot']}", name.encode() + b" " + body)
        elif "inbox" in reply:
            agent, _, key = reply["inbox"].partition("/")
            self.deliver(agent, key, _outcome_head(reply, name, cause, sender), body)

    def answer_later(
        self,
        reply: Reply,
        name: str,
        body: bytes,
        cause: Head,
        delay_ms: int,
        at_ms: int | None = None,
        **more: str,
    ) -> None:
        """Set the outcome that a timed request gets unless another comes first."""
        outcome = {"reply": reply, "type": name, "body": body.decode(), "cause": cause}
        self.schedule(reply["id"], delay_ms, "outcome", at_ms=at_ms, **outcome, **more)

    def time_out_later(
        self, reply: Reply, awaited: str, cause: Head, delay_ms: int, responder: str | None = None
    ) -> None:
        """If the timer finds the `responder` waiting, the timeout says what for."""
        body = failure_body("timeout", f"Waited {delay_ms / 1000:g} s for {awaited}.")
        more = {"responder": responder} if responder else {}
        self.answer_later(reply, FAILURE, body, cause, delay_ms, None, **more)

    def agree(self, reply: Reply) -> None:
        if "client" in reply:
            self.tell_client(reply, AGREED, b"")
        elif "journal" in reply:
            with self.if_pending(reply["id"]):
                self.tell_journal(reply["journal"], f"a{reply['slot']}", b"")

    def tell_client(self, reply: Reply, name: str, body: bytes) -> None:
        client = reply["client"]
        stream = self._clients.get(client) or self._clients.setdefault(client, self.keys.outcomes(client))
        self.add_message(stream, reply.get("use") or reply["id"], name, body)

    def free_idempotency_key(self, head: Head) -> None:
        """Let the key of a request that never started be used again."""
        self.delete(self.keys.once(head["id"]))
        if (reply := head.get("reply")) and reply.get("use") == head["id"]:
            with self.if_latest(reply["id"], head["id"]):
                self.delete(self.keys.once(reply["id"]))

    def show(
        self,
        user: str,
        thread: str | None,
        name: str,
        body: bytes,
        conversation: str,
        ends_turn: bool = False,
    ) -> None:
        screens.show(self, self.settings, user, thread, name, body, conversation, ends_turn)

    def touch_thread(self, user: str, thread: str) -> None:
        screens.touch_thread(self, self.settings, user, thread)

    def list_question(self, question: StoredQuestion) -> None:
        user, record = question["user"], plain_json(question)
        self.put(self.keys.questions(user), question["id"], record)
        self.show(user, question.get("thread"), screens.QUESTION, record, question["conversation"])

    def unlist_question(self, user: str, question_id: str) -> None:
        self.drop(self.keys.questions(user), question_id)

    def open_question(self, question: StoredQuestion, timeout_ms: int) -> None:
        self.list_question(question)
        self.schedule(question["id"], timeout_ms, "question", question=question, timeout=timeout_ms)
        for timer_id in _paused_by(question):
            self.pause_timer(timer_id)

    def close_question(self, question: StoredQuestion, name: str | None = None, body: bytes = b"") -> int:
        """Close a question, and give its handler this outcome if there is one.

        It returns the number of the guard that fails if the question was closed already.
        """
        with self.if_claimed(question["id"]) as guard:
            self.unlist_question(question["user"], question["id"])
            record = plain_json(question)
            if name == DATA:
                record = b'%b,"answer":%b}' % (record[:-1], body)
            self.show(
                question["user"],
                question.get("thread"),
                screens.QUESTION_CLOSED,
                record,
                question["conversation"],
            )
            for timer_id in _paused_by(question):
                self.resume_timer(timer_id)
            if name:
                self.tell_journal(question["journal"], f"o{question['slot']}", name.encode() + b" " + body)
        return guard

    def answer_question(self, question: StoredQuestion, body: bytes, rivals: Iterable[StoredQuestion]) -> int:
        """Give a question its answer, and close the others of its race. It returns the guard.

        The journal notes that the race is won, which also bars a rival that the caller did not know of.
        """
        if "race" not in question:
            return self.close_question(question, DATA, body)
        journal, won = self.keys.journal(question["journal"]), f"w{question['race']}"
        with self.if_equal(journal, won, ""), self.if_pending(question["id"]) as guard:
            self.put(journal, won, "1")
            self.close_question(question, DATA, body)
            for rival in rivals:
                self.close_question(rival)
        return guard

    def make_move(self, move: SessionMove, head: Head, body: bytes, then: Effect | None = None) -> int:
        """Make a dialogue's move, and `then` more, unless the session has changed. It returns the guard."""
        session_id = head["move"]["session"]
        session, (agent, _, key) = self.keys.session(session_id), move["to"].partition("/")
        with self.if_equal(session, "record", move["before"]) as guard:
            self.put(session, "record", move["after"], *move.get("receipt", ()))
            self.stamp(session, "active")
            self.push(self.keys.moves(session_id), move["logged"].encode(), self.settings.dialogue_history)
            self.deliver(agent, key, head, body)
            if not move["before"]:
                self.schedule(f"session:{session_id}", move["idle_ms"], "session", session=session_id)
            if then:
                then(self)
        return guard

    def see_move(self, session_id: str, responder: str, role: str, number: int) -> None:
        """Note that one side of a session has handled a move."""
        with self.if_exists(session := self.keys.session(session_id)):
            self.raise_to(session, f"seen:{role}", number)

    def add_dead_letter(
        self,
        agent: str,
        key: Value,
        head: Value,
        body: bytes,
        *,
        reason: str,
        error: str,
        attempts: int = 0,
        journal: bytes = b"",
    ) -> None:
        """Make a dead letter."""
        why = ("reason", reason, "error", error, "attempts", str(attempts))
        kept: tuple[Value, ...] = ("journal", journal) if journal else ()
        self.add_entry(self.keys.dead, "agent", agent, "key", key, *why, "head", head, *kept, "body", body)

    def cancel_conversation(self, conversation_id: str) -> None:
        self.cancel(conversation_id, milliseconds(self.settings.cancel_ttl))

    def schedule(
        self, timer_id: str, delay_ms: int, kind: str, *, at_ms: int | None = None, **data: Any
    ) -> None:
        """Set a timer, for `at_ms` if that is given. `guild/worker/timers.py` says what each kind does."""
        written = plain_json({"kind": kind, **data})
        if at_ms is None:
            self.set_timer(timer_id, delay_ms, written)
        else:
            self.set_timer_at(timer_id, at_ms, written)

    def seal(self) -> None:
        """Finish the batch. Logs are capped and given their expiry here, once and not for each entry."""
        settings = self.settings
        for topic, log in self._topics.items():
            self.cap(log, settings.topic_log_length)
            self.expire(log, ttl_ms := milliseconds(settings.topic_log_ttl))
            self.list_until(self.keys.topics, topic, ttl_ms)
            self.notify(self.keys.news, self.keys.name_of(log))
        for stream in self._clients.values():
            self.expire(stream, _OUTCOMES_TTL_MS)
        if self.load and is_large(self.directory):
            grown = [key for key in self.named if self.keys.agent_of_inbox(key) in self.load]
            self.notify(self.keys.arrivals, " ".join(map(self.keys.name_of, grown)))


def new_head(message_id: str, name: str, user: str | None = None, thread: str | None = None) -> Head:
    """Make the head of a conversation's first message. The conversation takes that message's id."""
    head: Head = {"v": BASE_FORMAT, "id": message_id, "type": name, "conv": message_id}
    if user:
        set_user(head, user, thread)
    return head


def _paused_by(question: StoredQuestion) -> list[str]:
    return [*filter(None, [question["turn"]]), *question.get("paused", ())]


def _outcome_head(reply: Reply, name: str, cause: Head, sender: str | None) -> Head:
    head = new_head(
        derive_id(f"{reply['id']} outcome {cause['conv']}"), name, cause.get("user"), cause.get("thread")
    )
    head["conv"], head["parent"], head["re"] = cause["conv"], cause["id"], reply["id"]
    if sender:
        head["sender"] = sender
    if hops := reply.get("hops"):
        head["hops"] = hops
    for field in ("spell", "trace"):
        if field in cause:
            head[field] = cause[field]
    return head

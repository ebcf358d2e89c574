"""A request in a user's name, which any client can follow and cancel.

An ordinary `ask` is answered to the client that made it, and ends with that client. A call's outcome is kept,
and its pieces go to the user's log, so whoever has its ticket and a cursor can go on with it.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import orjson

from guild.client.log_reader import LogReader
from guild.client.transcripts import read_question
from guild.client.users import User
from guild.core.codec import plain_json
from guild.core.directory import instance_key
from guild.core.durations import milliseconds
from guild.core.ids import AgentId, derive_id
from guild.core.messages import RawMessage
from guild.core.outcomes import Chunk
from guild.core.users import Question
from guild.outbound import screens
from guild.outbound.batch import Batch

_ASKED_AGAIN = "(again)"


class Outcome(NamedTuple):
    """How a call ended, as `unwrap` takes it."""

    name: str
    body: bytes


CallEvent = tuple[Chunk | Question | Outcome, str]
"""What happened, and the cursor from which to go on after it."""


class Call:
    """A ticket is `<label>.<nonce>`. The label names the conversation, so it is enough for a cancel.

    Ids are derived from the user's too, so no ticket can name another user's call.
    """

    def __init__(self, user: User, ticket: str) -> None:
        self._user, self._connection = user.id, user._connection
        self._id = derive_id(f"call {user.id!r} {ticket!r}")
        self.conversation_id = derive_id(f"calls {user.id!r} {ticket.partition('.')[0]!r}")

    async def send(self, to: AgentId, message: RawMessage, timeout: float) -> None:
        """Like a turn's, the timeout pauses while the user is being asked."""
        identity, head, body = self._connection.compose(to, message, None, self._user)
        head["conv"], head["stream"], head["turn"] = self.conversation_id, "asker", self._id
        head["reply"], head["ttl"] = {"id": self._id, "kept": True, "timed": True}, milliseconds(timeout)

        def deliver(batch: Batch) -> None:
            key = instance_key(batch.directory[to.type], to.key, self._user)
            batch.time_out_later(head["reply"], f"{to.type} to answer {message.type}", head, head["ttl"])
            batch.deliver(to.type, key, head, body)

        await self._connection.writer.submit(deliver, identity)

    def events(self, after: str | None) -> LogReader[CallEvent]:
        """From a cursor, or from now. A question may have closed by the time it is read."""
        keys = self._connection.keys
        logs = [keys.kept(self._id), keys.events(self._user), keys.pieces(self._user)]
        return LogReader(self._connection, logs, after, cap=sys.maxsize, read=self._read)

    def _read(self, fields: list[bytes], cursor: str) -> CallEvent | None:
        if len(fields) == 4:
            return Outcome(fields[1].decode(), fields[3]), cursor
        name, conversation, body = fields[1].decode(), fields[3].decode(), fields[7]
        if conversation == self.conversation_id:
            if name == screens.CALL + screens.CHUNK:
                return Chunk(body.decode()), cursor
            if name == screens.QUESTION:
                return read_question(orjson.loads(body)), cursor
            if name == screens.CALL + _ASKED_AGAIN:
                return Question(**orjson.loads(body)), cursor
        return None


async def ask_again(user: User, question: Question, problem: str = "") -> None:
    """Give a call's open question to its follower once more, with what was wrong with the last answer."""
    text = f"{question.text}\n\n{problem}".strip()
    body = plain_json(replace(question, text=text, asked_at=None))
    name, conversation = screens.CALL + _ASKED_AGAIN, question.conversation_id
    await user._connection.writer.submit(lambda batch: batch.show(user.id, None, name, body, conversation))

"""Follows a topic from outside the guild."""

from dataclasses import dataclass
from typing import Any

from guild.client.connection import Connection
from guild.client.log_reader import LogReader
from guild.core.codec import codec_for
from guild.core.envelope import read_entry
from guild.core.errors import InvalidValue
from guild.core.ids import AgentId, TopicId, as_topic_id


@dataclass(frozen=True, slots=True)
class TopicEvent:
    type: str
    payload: Any
    sender: AgentId | None
    cursor: str
    topic: TopicId
    message_id: str
    conversation_id: str


def listen(connection: Connection, topic: TopicId | str, after: str | None) -> LogReader[TopicEvent]:
    if "*" in str(topic).partition("/")[0]:
        raise InvalidValue("listen takes one topic. For a pattern, subscribe an agent to it.")
    wanted, any_source = as_topic_id(topic), isinstance(topic, str) and "/" not in topic

    def read(fields: list[bytes], cursor: str) -> TopicEvent | None:
        source, head, body = read_entry(fields)
        if not any_source and source != wanted.source:
            return None
        sender = AgentId.from_str(head["sender"]) if "sender" in head else None
        payload, topic_id = codec_for(Any).load(body), TopicId(wanted.type, source)
        return TopicEvent(head["type"], payload, sender, cursor, topic_id, head["id"], head["conv"])

    log = connection.keys.topic_log(wanted.type)
    cap, only = connection.settings.topic_log_length, None if any_source else wanted.source
    return LogReader(connection, [log], after, cap=cap, read=read, source=only)

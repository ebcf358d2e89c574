"""Follows a topic, or all that match a pattern, from outside the guild."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from guild.client.connection import Connection
from guild.client.log_reader import LogReader
from guild.client.merged_reader import MergedReader
from guild.client.pattern_reader import PatternReader
from guild.core.codec import codec_for
from guild.core.directory import check_pattern
from guild.core.envelope import read_entry
from guild.core.ids import AgentId, TopicId, as_topic_id, check_text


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
    if len(connection.shards) > 1:
        return MergedReader(connection, after, partial(_follow, topic))
    return _follow(topic, connection, after)


def _follow(topic: TopicId | str, connection: Connection, after: str | None) -> LogReader[TopicEvent]:
    name, slash, source = str(topic).partition("/")
    if "*" in name:
        only = check_text(source, "topic source") if slash else None
        return PatternReader(connection, check_pattern(name), after, read=partial(_read, only), source=only)
    wanted = as_topic_id(topic)
    only = None if isinstance(topic, str) and not slash else wanted.source
    log, cap = connection.keys.topic_log(wanted.type), connection.settings.topic_log_length
    return LogReader(connection, [log], after, cap=cap, read=partial(_read, only, wanted.type), source=only)


def _read(only: str | None, topic: str, fields: list[bytes], cursor: str) -> TopicEvent | None:
    source, head, body = read_entry(fields)
    if only is not None and source != only:
        return None
    sender = AgentId.from_str(head["sender"]) if "sender" in head else None
    payload, topic_id = codec_for(Any).load(body), TopicId(topic, source)
    return TopicEvent(head["type"], payload, sender, cursor, topic_id, head["id"], head["conv"])

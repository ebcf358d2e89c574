"""The names of instances, topics, users and messages."""

import re
from dataclasses import dataclass
from functools import lru_cache, total_ordering
from hashlib import blake2b
from typing import Any, Self
from zlib import crc32

from guild.core.errors import InvalidValue, LimitExceeded

DEFAULT_KEY = "default"

_BLANK_DIGEST = blake2b(digest_size=12)
_NAME = re.compile(r"[\w.-]+")


@lru_cache(maxsize=4096)
def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidValue(f"{name!r} is not a valid {what}. Use letters, digits, '_', '.' and '-'.")
    return name


def check_text(text: str, what: str) -> str:
    if not isinstance(text, str) or not text:
        raise InvalidValue(f"The {what} must be a non-empty string, not {text!r}.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidValue(f"The {what} {text!r} holds a lone surrogate. Use valid Unicode.") from None
    return text


def check_length(text: str, limit: int) -> str:
    if len(text) > limit:
        raise LimitExceeded("max_key_length", f"{text[:40]!r}… has {len(text)} characters, over {limit}.")
    return text


@total_ordering
class _Written:
    """The base of ids that also equal their written form, so that text works as a key wherever an id does."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, (str, type(self))) else NotImplemented

    def __lt__(self, other: Self) -> bool:
        return str(self) < str(other)

    def __hash__(self) -> int:
        return hash(str(self))


@dataclass(frozen=True, slots=True, eq=False)
class AgentId(_Written):
    """One instance of an agent, written `account/alice`."""

    type: str
    key: str = DEFAULT_KEY

    def __post_init__(self) -> None:
        check_name(self.type, "agent type")
        check_text(self.key, "instance key")

    @classmethod
    def from_str(cls, text: str) -> Self:
        """Split at the first slash. With no slash, the key is `default`."""
        return cls(*check_text(text, "agent id").split("/", 1))

    def __str__(self) -> str:
        return f"{self.type}/{self.key}"


@dataclass(frozen=True, slots=True, eq=False)
class TopicId(_Written):
    """A topic and the source that an event is about, written `balances/alice`."""

    type: str
    source: str = DEFAULT_KEY

    def __post_init__(self) -> None:
        check_name(self.type, "topic")
        check_text(self.source, "topic source")

    @classmethod
    def from_str(cls, text: str) -> Self:
        """Split at the first slash. With no slash, the source is `default`."""
        return cls(*check_text(text, "topic").split("/", 1))

    def __str__(self) -> str:
        return f"{self.type}/{self.source}"


_topic_from_str = lru_cache(maxsize=4096)(TopicId.from_str)


def as_agent_id(value: AgentId | str) -> AgentId:
    return value if isinstance(value, AgentId) else AgentId.from_str(value)


def as_topic_id(value: TopicId | str) -> TopicId:
    return value if isinstance(value, TopicId) else _topic_from_str(check_text(value, "topic"))


def shortest_form(value: Any) -> Any:
    """An id as text, without a `default` key or source. Any other value is left as it is."""
    if isinstance(value, AgentId | TopicId):
        return value.type if str(value) == f"{value.type}/{DEFAULT_KEY}" else str(value)
    return value


def partition_of(key: str, partitions: int) -> int:
    """Return a key's partition. Stored inboxes and state depend on this hash, so it must not change."""
    return crc32(key.encode()) % partitions


def derive_id(text: str) -> str:
    """An id that is the same wherever and whenever it is derived from the same text."""
    digest = _BLANK_DIGEST.copy()  # This costs half as much as making one.
    digest.update(text.encode())
    return digest.hexdigest()

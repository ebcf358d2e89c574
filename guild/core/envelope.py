"""What travels with a message's body. Part of the storage format.

An inbox entry has three fields: `key` (the instance), `head` (a `Head`, as JSON) and `body` (JSON).
"""

import re
from typing import Annotated, Any, Literal, NotRequired

import orjson
from pydantic import Field, TypeAdapter, ValidationError, with_config
from pydantic_core import SchemaValidator, core_schema
from typing_extensions import TypedDict

from guild.core.codec import explain
from guild.core.codec.schemas import copy_schema, schema_nodes
from guild.core.errors import InvalidMessage

FORMAT = 2
"""The newest storage format, which this release reads along with every older one."""

BASE_FORMAT = 1
"""Stamped on the guild and on messages, unless a reader of that format would get them wrong.

Format 2 otherwise only adds what format 1 ignores, so workers of both can serve one guild.
"""

FORGET, INTERRUPT = "guild.Forget", "guild.Interrupt"
"""The types of a `forget` control. Both cancel the earlier messages, and the second keeps the state."""

_ADDRESS = re.compile(r"[\w.-]+/.+", re.DOTALL)

Count = Annotated[int, Field(ge=0, lt=2**53)]


@with_config(strict=True, extra="allow")
class Reply(TypedDict):
    """Where a request's outcome goes: one of `client`, `journal` and `inbox`, or none if it is only kept."""

    id: str  # of the request as first sent; forwarding keeps it
    client: NotRequired[str]  # a client's stream of outcomes
    kept: NotRequired[bool]  # and a copy is kept, for repeats under the same idempotency key
    use: NotRequired[str]  # the message's own id, where `id` is that of its idempotency key
    journal: NotRequired[str]  # a waiting handler's journal, at `slot`
    slot: NotRequired[Count]
    inbox: NotRequired[str]  # an instance, which gets the outcome as a message
    hops: NotRequired[Count]  # and goes on counting from here
    timed: NotRequired[bool]  # a timer named `id` holds the deadline; whoever removes it gives the outcome
    home: NotRequired[str]  # the shard that has that timer, or that the client reads


@with_config(strict=True, extra="allow")
class MoveTag(TypedDict):
    """Marks a message as a move in a dialogue session."""

    session: str
    dialogue: str
    edge: str
    number: Count
    node: str  # where the move led
    to: Literal["initiator", "responder"]


@with_config(cache_strings="keys", extra="allow", strict=True)  # Most values are ids, which never come again.
class Head(TypedDict):
    v: Count
    id: str
    type: str
    conv: str
    sender: NotRequired[str]
    user: NotRequired[str]
    thread: NotRequired[str]  # of that user, unless it is the main one; needs format 2
    topic: NotRequired[str]
    parent: NotRequired[str]  # the message whose handler sent this one
    hops: NotRequired[Count]  # messages since the send from outside, or since `spell` began
    spell: NotRequired[str]  # the delay or timer from which hops and the budget count
    reply: NotRequired[Reply]  # makes it a request
    ttl: NotRequired[Count]  # milliseconds, from arrival in the inbox, within which it must start
    chain: NotRequired[list[str]]  # the instances that wait for this request, outermost first
    stream: NotRequired[Literal["asker", "user"]]  # who sees the pieces of the answer
    turn: NotRequired[str]  # the timer that pauses while `user` is being asked
    outer: NotRequired[list[str]]  # the timers of the requests in `chain`, other than its own
    pauses: NotRequired[bool]  # any question of its handler pauses those, its own timer and `turn`
    revived: NotRequired[Count]  # times it was retried as a dead letter
    undone: NotRequired[Count]  # times it was retried after its compensations were sent
    journal: NotRequired[str]  # of a dead letter that was resumed; needs format 2
    re: NotRequired[str]  # the request that this message is the outcome of
    move: NotRequired[MoveTag]
    # For the runtime. With the first two, `type` names the method. The last two need format 2.
    control: NotRequired[Literal["tick", "start", "forget", "set_state", "delete"]]
    trace: NotRequired[dict[str, str]]  # W3C trace context


class StoredQuestion(TypedDict):
    """An open question. Part of the storage format."""

    id: str  # also of the timer that holds its deadline
    user: str
    text: str
    schema: dict[str, Any]
    conversation: str
    asked_at: int
    journal: str
    slot: int
    turn: str | None  # the timer that is paused until the question closes
    paused: NotRequired[list[str]]  # more such timers, which format 1 leaves paused
    race: NotRequired[int]  # the slot of its `ask_anyone`, whose questions take one answer between them
    thread: NotRequired[str]
    home: NotRequired[str]  # the shard that has its timer and its journal
    answer: NotRequired[Any]  # only in the event that says it was answered


class SessionMove(TypedDict):
    """What a move does to its dialogue's session. In an outbox, it is part of the storage format."""

    responder: str  # whose shard has the session
    to: str
    before: str  # the record that the move was checked against, or "" if it opens the session
    after: str
    logged: str
    idle_ms: int
    receipt: NotRequired[tuple[str, str]]  # a field and a value, by which a mover elsewhere learns of success


def waiting_timers(head: Head) -> list[str]:
    """The timers of this request, and of those that wait for it."""
    reply = head.get("reply")
    return [*head.get("outer", ()), *([reply["id"]] if reply and reply.get("timed") else ())]


def set_user(head: Head, user: str | None, thread: str | None = None) -> None:
    """Put a message into a user's thread, or with None into nobody's."""
    head.pop("user", None)
    head.pop("thread", None)
    if user:
        head["user"] = user
        if thread:
            head["thread"], head["v"] = thread, 2


def _writable(value: object) -> object:
    """Workers write a head again, with the fields that they do not know."""
    try:
        orjson.dumps(value)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return value


def _head_validator() -> SchemaValidator:
    schema = copy_schema(TypeAdapter(Head).core_schema)
    for node in list(schema_nodes(schema)):
        if node["type"] == "typed-dict":
            node["extras_schema"] = core_schema.no_info_plain_validator_function(_writable)
    return SchemaValidator(schema, schema.get("config"))


_read_head = _head_validator().validate_json


def read_entry(fields: list[bytes]) -> tuple[str, Head, bytes]:
    """The key, head and body of a stream entry. Raises `InvalidMessage` for anything else."""
    try:
        _, key, _, raw_head, _, body = fields
        head: Head = _read_head(raw_head)
        if (
            BASE_FORMAT <= head["v"] <= FORMAT
            and key
            and ("reply" not in head or _is_complete(head["reply"]))
        ):
            return key.decode(), head, body
        problem = "its key is empty, or its format version or reply address is not valid"
    except ValidationError as error:
        problem = f"its head is not valid ({explain(error)})"
    except UnicodeDecodeError:
        problem = "its key is not UTF-8"
    except ValueError:
        problem = "it does not have the fields key, head and body"
    if (version := _stamped_version(fields)) > FORMAT:
        problem = f"it has format {version}, and this release reads {FORMAT}; upgrade Guild and retry it"
    raise InvalidMessage(f"The entry cannot be read: {problem}.")


def _is_complete(reply: Reply) -> bool:
    if (places := ("client" in reply) + ("journal" in reply) + ("inbox" in reply)) != 1:
        return not places and "kept" in reply
    if "inbox" in reply:
        return bool(_ADDRESS.fullmatch(reply["inbox"]))
    return "client" in reply or "slot" in reply


def _stamped_version(fields: list[bytes]) -> int:
    try:
        return int(orjson.loads(fields[fields.index(b"head") + 1])["v"])
    except (ValueError, LookupError, TypeError):
        return 0

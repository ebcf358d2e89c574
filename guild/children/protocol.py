"""What a worker and its child say to each other. `python -m guild.children.protocol` prints the JSON Schema.

Readers pass over the fields that they do not know, so a field can be added without a new version.
"""

import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

VERSION = 1

Duration = float | str
JsonSchema = dict[str, Any]


@with_config(use_attribute_docstrings=True, strict=True)
class _Shape(TypedDict):
    pass


# Starting


class Initialize(_Shape):
    """The parameters of the worker's first request."""

    protocol: int
    agent: str
    """The agent's id in the guild file."""
    properties: dict[str, Any]


class HandlerDeclaration(_Shape):
    name: str
    kind: Literal["event", "rpc", "query", "schedule"]
    type: NotRequired[str]
    """The type of message that it takes. The default is its name."""
    description: NotRequired[str]
    answer: NotRequired[JsonSchema]
    """What it answers, for the directory."""
    retries: NotRequired[int]
    timeout: NotRequired[Duration]
    busy: NotRequired[Literal["queue", "reject", "supersede"]]
    every: NotRequired[Duration]
    cron: NotRequired[str]
    tz: NotRequired[str]


class Declaration(_Shape):
    """The result of `initialize`."""

    protocol: int
    handlers: list[HandlerDeclaration]
    state: NotRequired[dict[str, Any]]
    """The state of a new instance. Without it, the agent keeps none."""
    schemas: NotRequired[dict[str, JsonSchema]]
    """By type of message."""
    signals: NotRequired[list[str]]
    scope: NotRequired[Literal["user", "thread", "shared"]]


# Errors


class Error(_Shape):
    """The child may add fields to a step's error, and gets them back."""

    __pydantic_config__ = ConfigDict(extra="allow", strict=True)  # type: ignore[misc]

    type: str
    message: str
    stack: NotRequired[str]


# The calls of a handler


class _Call(_Shape):
    id: NotRequired[int]
    """With an id, the call gets a result. Without one, its error fails the handler."""


class _Wait(_Shape):
    id: int


class _Message(_Shape):
    type: str
    payload: Any


class Answer(_Shape):
    type: NotRequired[str]
    """Its type as a message. Without one, it is text or plain data."""
    value: NotRequired[Any]


class SetState(_Call):
    op: Literal["set_state"]
    state: dict[str, Any]


class Send(_Call, _Message):
    op: Literal["send"]
    to: str
    delay: NotRequired[Duration]
    at: NotRequired[float]
    reply_to: NotRequired[str]
    timeout: NotRequired[Duration]
    detach: NotRequired[bool]


class Publish(_Call, _Message):
    op: Literal["publish"]
    topic: str


class Emit(_Call, _Message):
    op: Literal["emit"]


class Forward(_Call):
    op: Literal["forward"]
    to: str
    type: NotRequired[str]
    payload: NotRequired[Any]


class Reply(_Call, Answer):
    op: Literal["reply"]
    deferred: dict[str, str]


class CancelConversation(_Call):
    op: Literal["cancel"]
    conversation_id: str


class TellUser(_Call):
    op: Literal["tell_user"]
    text: str
    user_id: NotRequired[str]


class Stream(_Call):
    op: Literal["stream"]
    text: str


class Patched(_Call):
    op: Literal["patched"]
    name: str


class PlainCall(_Call):
    op: Literal["defer", "delete_self"]


class Withdraw(_Call):
    op: Literal["withdraw"]
    call: int


class Ask(_Wait, _Message):
    op: Literal["ask"]
    to: str
    timeout: NotRequired[Duration]
    on_agree: NotRequired[bool]
    pause_timeouts: NotRequired[bool]


class Gather(_Wait, _Message):
    op: Literal["gather"]
    to: list[str]
    timeout: NotRequired[Duration]
    quorum: NotRequired[int]


class RetryPolicy(_Shape):
    attempts: int
    delay: NotRequired[Duration]
    max_delay: NotRequired[Duration]


class Step(_Wait):
    op: Literal["step"]
    name: str
    retry: NotRequired[RetryPolicy]
    timeout: NotRequired[Duration]
    limit: NotRequired[str]
    limit_key: NotRequired[str]


class Sleep(_Wait):
    op: Literal["sleep"]
    duration: Duration


class SleepUntil(_Wait):
    op: Literal["sleep_until"]
    at: float


class WaitFor(_Wait):
    op: Literal["wait_for"]
    types: list[str]
    match: NotRequired[dict[str, Any]]
    """Fields that the message must have, with these values."""
    timeout: NotRequired[Duration]


class _Question(_Wait):
    text: str
    schema: NotRequired[JsonSchema]
    pause_timeouts: NotRequired[bool]
    timeout: NotRequired[Duration]


class AskUser(_Question):
    op: Literal["ask_user"]
    user_id: NotRequired[str]


class AskAnyone(_Question):
    op: Literal["ask_anyone"]
    user_ids: list[str]


class Compensate(_Wait, _Message):
    op: Literal["compensate"]
    to: str


class PlainWait(_Wait):
    op: Literal["flush", "agree"]


Immediate = (
    Send | Publish | Emit | Forward | Reply | CancelConversation | TellUser | Stream | Patched | PlainCall
)
Wait = Ask | Gather | Step | Sleep | SleepUntil | WaitFor | AskUser | AskAnyone | Compensate | PlainWait
Call = Annotated[SetState | Withdraw | Immediate | Wait, Field(discriminator="op")]


# A run


class Handle(_Shape):
    """Starts a run. This is its turn 0."""

    run: int
    handler: str
    key: str
    payload: Any
    state: dict[str, Any] | None
    now: int
    """In milliseconds since 1970, like every time."""
    seed: str
    """The same in every run for this message, and in no other. Derive ids and idempotency keys from it."""
    attempt: int
    message_id: str
    conversation_id: str
    sender: str | None
    topic: str | None
    user_id: str | None
    thread_id: str | None
    in_reply_to: str | None
    audience: Literal["user", "asker"] | None
    """Who sees what the handler streams."""


class Resume(_Shape):
    """Gives a run the result of one call."""

    run: int
    turn: int
    call: int
    now: int
    value: NotRequired[Any]
    error: NotRequired[Error]
    agreed: NotRequired[bool]
    """The responder has agreed, and the call's result is yet to come."""
    state: NotRequired[dict[str, Any]]
    """A state to take on, in a dead letter that is resumed."""


class Report(_Shape):
    """Says that a run can go no further by itself, and what it has done since its last report."""

    run: int
    turn: int
    """The latest turn that it has had."""
    calls: NotRequired[list[Call]]
    busy: NotRequired[bool]
    """It also waits for something that the worker does not know of, and so it will report again."""
    returned: NotRequired[Answer]
    failed: NotRequired[Error]
    causes: NotRequired[list[int]]
    """The calls whose errors led to `failed`. A retry makes those afresh."""
    invalid: NotRequired[str]
    """Why the message does not fit its schema."""


class StepAddress(_Shape):
    """The parameters of the requests `step` and `abort`."""

    run: int
    call: int


class StepResult(_Shape):
    value: NotRequired[Any]
    error: NotRequired[Error]
    final: NotRequired[bool]
    """The error is not worth another attempt."""


class Piece(StepAddress):
    """The parameters of `stream`, the request by which a running step shows a piece of the answer."""

    text: str


class End(_Shape):
    """Tells the child to forget a run."""

    run: int


def protocol_schema() -> dict[str, Any]:
    shapes = Initialize, Declaration, Handle, Resume, Report, StepAddress, StepResult, Piece, End
    _, schema = TypeAdapter.json_schemas([(each, "validation", TypeAdapter(each)) for each in shapes])
    for shape in schema["$defs"].values():
        for titled in (shape, *shape["properties"].values()):
            titled.pop("title", None)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"Guild's protocol for child processes, version {VERSION}",
        **schema,
    }


if __name__ == "__main__":
    print(json.dumps(protocol_schema(), indent=2, sort_keys=True))

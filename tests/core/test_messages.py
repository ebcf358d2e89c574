import dataclasses
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal
from uuid import NAMESPACE_DNS, uuid4, uuid5

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import UUID4, BaseModel, Field, field_serializer

from guild import (
    ChatRequest,
    Deferred,
    HistoryEntry,
    InvalidMessage,
    LimitExceeded,
    RawMessage,
    Settings,
    TextPart,
    UserChatResponse,
    UserMessage,
    message_type,
)
from guild.core.messages import decode, decode_answer, encode

LIMITS = Settings()


@dataclass
class Point:
    x: float
    tags: set[str]


@message_type("billing.Refund")
class Refund(BaseModel):
    amount: int = Field(ge=0, alias="sum")
    at: datetime | None = None


class PartialRefund(Refund):
    pass


class Open(BaseModel):
    data: Any = None
    text: str = ""


@pytest.mark.parametrize(
    "message",
    [
        Point(1.5, {"a", "b"}),
        Refund(sum=10**30, at=datetime.now(UTC)),
        Open(data={"a": [], "b": {}, "c": 2**70}),
    ],
)
def test_what_is_written_reads_back_equal(message):
    assert decode(type(message), *encode(message, LIMITS)) == message


def test_the_wire_name_is_not_inherited():
    assert [encode(cls(sum=1), LIMITS)[0] for cls in (Refund, PartialRefund)] == [
        "billing.Refund",
        "PartialRefund",
    ]


def test_unknown_fields_are_ignored():
    assert decode(Point, "Point", b'{"x": 1, "tags": [], "new": true}') == Point(1, set())


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (Point(math.nan, set()), "Point.x"),
        (Open(data={"a": [1, math.inf]}), "Open.data.a.1"),
        (Open.model_construct(text="\ud800"), "Open.text"),
        (RawMessage("Any", {"k": -math.inf}), "k"),
        (Refund.model_construct(amount=-1), "amount"),
        (Point("wide", set()), "x"),
    ],
)
def test_what_could_not_be_read_back_is_refused_by_field(message, field):
    with pytest.raises(InvalidMessage, match=field):
        encode(message, LIMITS)


@pytest.mark.parametrize(
    ("field", "value"),
    [("count", "many"), ("count", None), ("share", math.nan), ("name", "\ud800"), ("name", ["a"])],
)
def test_good_values_before_it_do_not_let_a_bad_one_through(field, value):
    class Flat(BaseModel):
        count: int = 1
        share: float = 0.5
        name: str = "a"

    assert encode(Flat(), LIMITS) == encode(Flat(), LIMITS)
    for _ in range(2):
        with pytest.raises(InvalidMessage, match=field):
            encode(Flat().model_copy(update={field: value}), LIMITS)


@pytest.mark.parametrize(("field", "value"), [("content", None), ("target", 7), ("target", "\ud800")])
def test_an_allowed_none_does_not_vouch_for_other_values(field, value):
    for good in [UserMessage(content="null"), UserMessage(content="a", target="desk")] * 2:
        assert decode(UserMessage, *encode(good, LIMITS)) == good
    for _ in range(2):
        with pytest.raises(InvalidMessage, match=field):
            encode(UserMessage(content="a").model_copy(update={field: value}), LIMITS)


class Colour(StrEnum):
    RED = "red"


class Reading(BaseModel):
    name: str
    count: int
    share: float
    done: bool
    colour: Colour
    note: str | None


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.builds(
        Reading,
        count=st.integers() | st.integers(2**63, 2**70),
        share=st.floats(allow_nan=False, allow_infinity=False),
    )
)
def test_a_flat_message_is_written_as_pydantic_would_every_time(message):
    assert [encode(message, LIMITS)[1] for _ in range(2)] == [message.model_dump_json().encode()] * 2


class Masked(BaseModel):
    text: str

    @field_serializer("text")
    def mask(self, text):
        return text.replace("secret", "***")


class Sparse(BaseModel):
    text: str = Field("", exclude_if=lambda text: text == "secret")


class Remembering(BaseModel):
    text: str

    @cached_property
    def loud(self):
        return self.text.upper()


@pytest.mark.parametrize("cls", [Masked, Sparse])
def test_a_serializer_that_left_one_value_alone_still_sees_the_next(cls):
    assert [encode(cls(text="open"), LIMITS)[1] for _ in range(2)] == [b'{"text":"open"}'] * 2
    assert b"secret" not in encode(cls(text="secret"), LIMITS)[1]


def test_a_cached_property_is_not_written():
    message = Remembering(text="a")
    before = [encode(message, LIMITS)[1] for _ in range(2)]
    assert message.loud == "A"
    assert [encode(message, LIMITS)[1] for _ in range(2)] == before == [b'{"text":"a"}'] * 2


@dataclass
class Visitor:
    name: str
    note: str = dataclasses.field(init=False, default="none")

    @cached_property
    def token(self):
        return "secret"


def test_a_cached_property_does_not_stand_in_for_an_unset_field():
    complete, other = Visitor("a"), Visitor("b")
    complete.note = "set"
    assert [encode(complete, LIMITS)[1] for _ in range(2)] == [b'{"name":"a","note":"set"}'] * 2
    assert other.token == "secret"
    assert encode(other, LIMITS)[1] == b'{"name":"b","note":"none"}'


def test_a_required_field_may_exclude_itself():
    class Tally(BaseModel):
        count: int = Field(exclude_if=lambda count: count == 0)

    assert [encode(Tally(count=n), LIMITS)[1] for n in (1, 1, 0)] == [b'{"count":1}', b'{"count":1}', b"{}"]


class Wallet(BaseModel, frozen=True):
    balance: int = Field(0, ge=0)


class Quota(BaseModel):
    limit: int | Literal["auto"] = "auto"


class Tagged(BaseModel):
    kind: Literal["a"] = "a"


class Short(BaseModel, str_max_length=5):
    text: str = ""


class Ticket(BaseModel):
    id: UUID4 = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("good", "update"),
    [
        (Short(), {"text": "too long"}),
        (Ticket(), {"id": uuid5(NAMESPACE_DNS, "")}),
        (Wallet(), {"balance": -1}),
        (Quota(), {"limit": "none"}),
        (Tagged(), {"kind": "b"}),
        (
            UserChatResponse(content=[TextPart(text="")]),
            {"content": [TextPart.model_construct(type="b", text="")]},
        ),
    ],
)
def test_a_value_of_the_right_class_can_still_be_refused(good, update):
    encode(good, LIMITS)
    with pytest.raises(InvalidMessage):
        encode(good.model_copy(update=update), LIMITS)


@dataclass(slots=True)
class Measure:
    value: float = 1.0


@dataclass
class NamedMeasure(Measure):
    name: str = ""


@dataclass
class Stock:
    value: int = 0

    def __post_init__(self):
        if self.value < 0:
            raise ValueError("value is negative")


@pytest.mark.parametrize(("cls", "value"), [(NamedMeasure, math.nan), (NamedMeasure, None), (Stock, -1)])
def test_a_dataclass_that_was_changed_into_an_unreadable_one_is_refused(cls, value):
    encode(message := cls(), LIMITS)
    message.value = value
    with pytest.raises(InvalidMessage, match="value"):
        encode(message, LIMITS)


def test_a_deferred_is_not_subject_to_the_rules_of_the_model_that_holds_it():
    class Holder(BaseModel, str_min_length=1, str_to_lower=True):
        asked: Deferred

    holder = Holder(asked=Deferred(message_id="M", conversation_id="C"))
    assert decode(Holder, *encode(holder, LIMITS)).asked == Deferred(message_id="M", conversation_id="C")


def test_a_history_entry_that_was_copied_into_an_invalid_one_is_refused():
    entry = HistoryEntry(role="user", text="", at=datetime.now(UTC)).model_copy(update={"role": "system"})
    with pytest.raises(InvalidMessage, match="role"):
        encode(ChatRequest(user_id="ann", text="", history=[entry]), LIMITS)


def test_the_inside_of_a_list_is_checked_every_time():
    class Basket(BaseModel):
        counts: list[int]

    encode(Basket(counts=[1]), LIMITS)
    with pytest.raises(InvalidMessage, match="counts"):
        encode(Basket.model_construct(counts=["many"]), LIMITS)


def test_limits_are_named():
    nested = []
    for _ in range(100):
        nested = [nested]
    with pytest.raises(LimitExceeded, match="max_nesting"):
        encode(Open(data=nested), LIMITS)
    with pytest.raises(LimitExceeded, match="max_message_bytes"):
        encode(Open(text="x" * LIMITS.max_message_bytes), LIMITS)
    assert encode(Open(data=[[]] * 500, text="{" * 500), LIMITS)


@pytest.mark.parametrize(("message", "remedy"), [({"a": 1}, "RawMessage"), (Open, "instance")])
def test_only_instances_of_models_and_dataclasses_are_messages(message, remedy):
    with pytest.raises(InvalidMessage, match=remedy):
        encode(message, LIMITS)


def test_an_answer_is_never_read_as_a_class_of_another_name():
    answer = encode(Refund(sum=1), LIMITS)
    assert decode_answer(*answer, (Open, Refund)) == Refund(sum=1)
    assert decode_answer(*answer, None) == {"amount": 1, "at": None}
    with pytest.raises(InvalidMessage, match=r"is a billing\.Refund, but Open"):
        decode_answer(*answer, Open)

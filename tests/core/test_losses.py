"""A value reads back as it was, or is reported by class and field."""

import json
import warnings
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
)
from typing_extensions import TypedDict

from guild import AgentId, InvalidMessage, LossyValueWarning, RawMessage, Settings, TextPart
from guild.core.codec import codec_for, losses
from guild.core.messages import decode, decode_answer, encode
from guild.core.users import ContentPart

REFUSE = Settings(lossy_values="refuse")
T = TypeVar("T")


class Animal(BaseModel):
    name: str = ""


class Dog(Animal):
    breed: str = ""


class Plant(BaseModel):
    name: str = ""


class Box(BaseModel, Generic[T]):
    item: T


class Tree(BaseModel):
    branches: list["Tree"] = []
    label: Any = None


class Colour(StrEnum):
    RED = "red"


class Size(Enum):
    SMALL = 1


class Pair(NamedTuple):
    left: int


class Row(TypedDict):
    due: date


class Cache(BaseModel):
    _hits: int = PrivateAttr(0)

    def hit(self):
        self._hits += 1
        return self


class Login(BaseModel):
    failures: int = Field(0, exclude=True)


class Swapped(BaseModel):
    first: int = Field(alias="second")
    second: int = Field(alias="first")


class Renamed(BaseModel, extra="allow"):
    amount: int = Field(alias="sum")

    @computed_field
    def double(self) -> int:
        return self.amount * 2


@dataclass
class Tally:
    count: int = field(init=False, default=0)

    def __post_init__(self):
        self.count = 0

    def raised(self):
        self.count += 1
        return self


def holding(annotation, value):
    return create_model("Holder", held=(annotation, ...)).model_construct(held=value)


KEPT = [
    (Animal, Animal(name="a")),
    (Animal | Plant, Animal()),
    (list[ContentPart], [TextPart(text="a")]),
    (Box[date], Box(item=1).model_copy(update={"item": date(2030, 1, 1)})),
    (Tree, Tree(branches=[Tree(label={"a": [1, None]})])),
    (dict[int, set[UUID]], {1: {uuid4()}}),
    (tuple[Decimal, Path, timedelta, bytes], (Decimal("1.50"), Path("a"), timedelta(1), b"a")),
    (float, 1),
    (int | str, "1"),
    (Size, Size.SMALL),
    (Literal["a", "b"], "b"),
    (datetime, datetime(2030, 1, 1, tzinfo=ZoneInfo("UTC"))),
    (deque[int], deque([1])),
    (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    (Pair, Pair(1)),
    (Row, {"due": date(2030, 1, 1)}),
    (RootModel[list[int]], RootModel[list[int]]([1])),
    (Annotated[str, AfterValidator(str.lower)], "a"),
    (Cache, Cache()),
    (Login, Login()),
    (Renamed, Renamed(sum=1, more=[2])),
    (AgentId, AgentId("desk", "a")),
]
LOST = [
    (Animal, Dog(), "Holder.held holds Dog, which comes back as Animal"),
    (dict[str, list[Animal | None]], {"a": [None, Dog()]}, "holds Dog"),
    (Animal | Plant, Plant(), "holds Plant"),
    (list[Animal] | list[Plant], [Plant()], "holds Plant"),
    (str | date, date(2030, 1, 1), "holds date"),
    (Box, Box(item=Animal()), "Box.item holds Animal, which comes back as dict"),
    (Tree, Tree(branches=[Tree(label=(1,))]), "Tree.label holds tuple"),
    (Any, Colour.RED, "holds Colour"),
    (str, Colour.RED, "holds Colour"),
    (Any, b"a", "holds bytes"),
    (dict, {1: 1}, "keys"),
    (dict[int | str, int], {1: 1}, "keys"),
    (dict[str, int], defaultdict(int), "holds defaultdict"),
    (dict[str, int], OrderedDict(), "holds OrderedDict"),
    (deque[int], deque(maxlen=2), "maxlen"),
    (datetime, datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")), "time zone"),
    (SecretStr, SecretStr("hush"), "does not keep its value"),
    (Annotated[int, AfterValidator(lambda cents: cents * 100)], 5, "does not keep its value"),
    (Cache, Cache().hit(), "Cache._hits"),
    (Login, Login(failures=2), "Login.failures"),
    (Swapped, Swapped(first=1, second=2), "Swapped.first"),
    (Renamed, Renamed(sum=1, more={2}), r"Renamed.\(extra\)"),
    (Tally, Tally().raised(), "Tally.count"),
]


@pytest.mark.parametrize(("annotation", "value"), KEPT, ids=lambda each: type(each).__name__)
def test_a_value_that_reads_back_is_not_reported(annotation, value):
    message = holding(annotation, value)
    for _ in range(2):
        assert decode(type(message), *encode(message, REFUSE)) == message


@pytest.mark.parametrize(("annotation", "value", "said"), LOST, ids=[said for *_, said in LOST])
def test_a_value_that_would_change_is_refused_or_warned_about_once(annotation, value, said, monkeypatch):
    monkeypatch.setattr(losses, "_warned", set())
    message = holding(annotation, value)
    with pytest.raises(InvalidMessage, match=said) as refusal:
        encode(message, REFUSE)
    assert "hush" not in str(refusal.value)
    with pytest.warns(LossyValueWarning) as warned:
        encode(message, Settings())
    assert all("would not read back" in str(each.message) for each in warned)
    with warnings.catch_warnings(action="error"):
        encode(message, Settings())


def test_good_values_of_a_shape_do_not_vouch_for_a_time_zone():
    good = holding(datetime, datetime.now(UTC))
    assert encode(good, REFUSE) == encode(good, REFUSE)
    with pytest.raises(InvalidMessage, match="time zone"):
        encode(good.model_copy(update={"held": datetime.now(ZoneInfo("Europe/Oslo"))}), REFUSE)


def test_plain_values_are_never_read_back(monkeypatch):
    message = holding(dict[str, list[Tree]], {"a": [Tree(branches=[Tree(label=None)])]})
    monkeypatch.setattr(codec_for(type(message)), "load", None)
    assert json.loads(encode(message, REFUSE)[1])["held"]["a"][0]["branches"][0]["label"] is None


def test_an_answer_whose_reader_chooses_the_type_is_not_reported():
    (animal,) = decode_answer(*encode([Animal()], REFUSE, answer=True), list[Animal])
    assert (animal, animal.model_fields_set) == (Animal(), set())
    assert encode(RawMessage("Due", {"at": date(2030, 1, 1)}), REFUSE)[1] == b'{"at":"2030-01-01"}'


class Patch(BaseModel):
    name: str | None = None
    city: str | None = None


class Stamped(Patch):
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Envelope:
    patch: Patch


class Batch(BaseModel):
    patches: dict[int, list[Patch]] = {}
    envelope: Envelope | None = None
    root: RootModel[list[Patch]] | None = None
    notes: list[str] = []


@pytest.mark.parametrize("cls", [Patch, Stamped])
def test_unset_fields_arrive_unset_and_with_the_senders_values(cls):
    tricky = '\t "city":,"city":{'
    for given in [{}, {"city": None}, {"name": tricky}, {"name": "a", "city": "b"}] * 2:
        name, body = encode(sent := cls(**given), REFUSE)
        arrived = decode(cls, name, body)
        assert (arrived, arrived.model_fields_set) == (sent, set(given))
        assert json.loads(body) == sent.model_dump(mode="json")


def test_unset_fields_stay_unset_at_any_depth():
    patch = Patch(city=None)
    sent = Batch(patches={1: [Patch(), patch]}, envelope=Envelope(patch), root=[patch])
    sent.notes.append("changed in place")
    arrived = decode(Batch, *encode(sent, REFUSE))
    assert arrived == sent
    assert arrived.model_dump(exclude_unset=True) == sent.model_dump(exclude_unset=True)


def test_the_fields_of_state_count_as_set_but_not_those_of_a_model_in_it():
    codec = codec_for(Batch, "state")
    loaded = codec.load(codec.dump(Batch(envelope=Envelope(Patch(name="a"))), REFUSE))
    assert loaded.model_fields_set == set(Batch.model_fields)
    assert loaded.envelope.patch.model_fields_set == {"name"}


def test_json_that_is_indented_with_tabs_has_no_unset_fields():
    assert decode(Patch, "Patch", json.dumps({"name": "a"}, indent="\t").encode()).model_fields_set == {
        "name"
    }

"""Input with many mistakes, or over the size limit, is cheap to refuse."""

import json
from collections import deque
from collections.abc import Sequence

import pytest
from pydantic import BaseModel, ValidationError, create_model

from guild import InvalidMessage, LimitExceeded, Settings
from guild.core.codec import Codec, codec_for
from guild.core.messages import encode

WRONG = ["x"] * 500


class Inner(BaseModel, extra="forbid"):
    numbers: list[int] = []


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((kind[int], WRONG) for kind in (list, set, frozenset, deque, Sequence)),
        (tuple[int, ...], WRONG),
        (dict[str, int], dict.fromkeys(map(str, range(500)), "x")),
        (dict[int, str], {f"x{number}": "" for number in range(500)}),
        (list[list[int]], [WRONG] * 5),
        (list[int] | list[float] | None, WRONG),
        (list[Inner], [{"numbers": WRONG}] * 5),
    ],
    ids=lambda each: "" if isinstance(each, list | dict) else str(each),
)
def test_a_collection_is_given_up_at_its_first_wrong_item(annotation, value):
    validator = codec_for(create_model("Outer", held=(annotation, ...))).validator
    with pytest.raises(ValidationError) as refusal:
        validator.validate_json(json.dumps({"held": value}))
    assert refusal.value.error_count() <= 2


def test_the_class_itself_still_reports_every_mistake():
    codec_for(Inner)
    with pytest.raises(ValidationError, match="500 validation errors"):
        Inner(numbers=WRONG)


def test_very_many_unknown_fields_are_counted_and_not_listed():
    with pytest.raises(InvalidMessage, match="2,000 fields"):
        codec_for(Inner).load(json.dumps(dict.fromkeys(range(2000))).encode())


def test_an_oversized_value_is_not_examined(monkeypatch):
    message = create_model("Rows", rows=(list[dict], ...))(rows=[{"at": (None,)}] * 500)
    monkeypatch.setattr(Codec, "_examine", None)
    monkeypatch.setattr(codec_for(type(message)), "_screen", None)
    with pytest.raises(LimitExceeded, match="max_message_bytes"):
        encode(message, Settings(max_message_bytes=1000, max_state_bytes=1000))

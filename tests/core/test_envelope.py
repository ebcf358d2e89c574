"""Whatever an inbox entry holds, reading it gives a message that a worker can carry, or says why not."""

import json

import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from guild import InvalidMessage
from guild.core.envelope import FORMAT, Head, MoveTag, Reply, read_entry
from tests.support.fuzzing import fuzz

PLAIN = {"v": FORMAT, "id": "m", "type": "Deposit", "conv": "c"}

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.sampled_from([2**64, "\ud800"]),
)
names = st.sampled_from([*Head.__annotations__, *Reply.__annotations__, *MoveTag.__annotations__])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)
)


def entry(head, key=b"alice", body=b"{}"):
    return [
        b"key",
        key,
        b"head",
        head if isinstance(head, bytes) else json.dumps(head).encode(),
        b"body",
        body,
    ]


def read_or_refuse(fields):
    try:
        key, head, body = read_entry(fields)
    except InvalidMessage as error:
        assert str(error).encode().startswith(b"The entry cannot be read: ")
        assert len(str(error)) < 2000
    else:
        # Workers write a head again, into a dead letter for one.
        assert read_entry(entry(orjson.dumps(head), key.encode(), body)) == (key, head, body)


@fuzz
@given(st.text(min_size=1), st.text(), st.binary())
def test_what_is_written_is_read_back(key, user, body):
    head = {**PLAIN, "user": user, "reply": {"id": "m", "client": "x"}}
    assert read_entry(entry(orjson.dumps(head), key.encode(), body)) == (key, head, body)


@fuzz
@given(st.lists(st.binary() | st.sampled_from(entry(PLAIN)), max_size=8))
def test_any_fields_are_read_or_refused(fields):
    read_or_refuse(fields)


@fuzz
@given(st.dictionaries(names, values, max_size=2), st.binary(max_size=4))
@example({"hops": 2**64}, b"alice")
@example({"unknown": [2**64]}, b"alice")
def test_any_head_is_read_or_refused(changes, key):
    read_or_refuse(entry(PLAIN | changes, key))


@fuzz
@given(st.integers(0, 60), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_head_is_read_or_refused(position, length, damage):
    head = bytearray(orjson.dumps(PLAIN))
    head[position : position + length] = damage
    read_or_refuse(entry(bytes(head)))


def test_a_field_that_a_later_release_adds_is_kept():
    assert read_entry(entry(PLAIN | {"priority": 1}))[1] == PLAIN | {"priority": 1}


@pytest.mark.parametrize("head", [PLAIN | {"v": FORMAT + 1}, {"v": FORMAT + 1, "laid out": "otherwise"}])
def test_a_newer_format_is_named(head):
    with pytest.raises(InvalidMessage, match=f"it has format {FORMAT + 1}, .* upgrade Guild"):
        read_entry(entry(head))

"""A step's result, and the digest of what is bound to its function."""

from datetime import date
from functools import partial, wraps
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from guild import InvalidMessage, LossyValueWarning, ReplayMismatch, Settings
from guild.journal.values import bound_digest, read_result, write_result

if TYPE_CHECKING:
    from sqlite3 import Connection

REFUSE = Settings(lossy_values="refuse")


class Order(BaseModel):
    due: date | None = None


def find(database: "Connection") -> "list[Order]":
    return [Order()]


def connect() -> "Connection": ...


def untyped(): ...


@pytest.mark.parametrize("fn", [find, partial(find, None), wraps(find)(lambda: None)])
def test_only_the_return_annotation_has_to_resolve(fn):
    assert read_result(fn, *write_result(fn, [Order()], REFUSE)) == [Order()]


def test_a_refusal_names_the_function_and_an_annotation_that_was_of_no_use():
    with pytest.raises(InvalidMessage, match=r"connect\(\) holds Order.*'Connection'"):
        write_result(connect, [Order()], REFUSE)


def test_under_warn_a_changed_result_is_given_as_it_reads_back():
    with pytest.warns(LossyValueWarning, match=r"untyped\(\) holds tuple"):
        written = write_result(untyped, (1, 2), Settings())
    assert read_result(untyped, *written) == [1, 2]


def test_a_model_needs_no_annotation_unless_its_class_is_missing_on_replay():
    name, body, details = write_result(untyped, order := Order(due=date(2030, 1, 1)), REFUSE)
    assert read_result(untyped, name, body, details) == order
    with pytest.raises(ReplayMismatch, match="gone:Order"):
        read_result(untyped, "gone:Order", body, details)
    with pytest.warns(LossyValueWarning, match="gone:Order"):
        assert read_result(untyped, "gone:Order", body, b"") == {"due": "2030-01-01"}


def test_the_digest_of_bound_arguments_depends_on_their_values_alone():
    inner = partial(untyped, 1, a=1)
    inner.note = "An attribute keeps partial from flattening it."
    assert bound_digest(untyped) == bound_digest(partial(untyped)) == ""
    assert bound_digest(partial(inner, 2, a=3, b=4)) == bound_digest(partial(untyped, 1, 2, b=4, a=3))
    assert bound_digest(inner) != bound_digest(partial(untyped, 1, a=2))

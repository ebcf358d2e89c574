"""Checks a user's answer against the JSON Schema of its question.

The cost must not grow with the number of mistakes, since anybody who is signed in can send a million.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from guild.core.codec import plain_json
from guild.core.errors import InvalidMessage

_Keyword = Callable[..., Iterator[ValidationError] | None]


def _first_mistake(keyword: _Keyword) -> _Keyword:
    return lambda *arguments: islice(keyword(*arguments) or (), 1)


def _unique_items(_validator: object, wanted: bool, value: Any, _schema: object) -> Iterator[ValidationError]:
    """jsonschema's own check compares every pair of items unless it can sort them."""
    if wanted and isinstance(value, list) and len(set(map(plain_json, value))) < len(value):
        yield ValidationError("the list has non-unique elements")


_KEYWORDS = {name: _first_mistake(keyword) for name, keyword in Draft202012Validator.VALIDATORS.items()}
_KEYWORDS["uniqueItems"] = _unique_items
Validator = validators.extend(Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def check_answer(value: Any, schema: dict[str, Any]) -> None:
    # With an empty registry, a `$ref` in a stored schema can never be fetched from anywhere.
    if mistake := explain_best(Validator(schema, registry=Registry()).iter_errors(value)):
        raise InvalidMessage(f"The answer does not fit the question: {mistake}.")


def explain_best(mistakes: Iterator[ValidationError]) -> str | None:
    """The most telling mistake and its field, or None if there is none."""
    if (mistake := best_match(mistakes)) is None:
        return None
    field = ".".join(map(str, mistake.absolute_path))
    return f"{field[:200]}{': ' if field else ''}{mistake.message[:300]}"

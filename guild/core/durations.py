"""Parses durations, such as `500ms` or `7d`, and checks points in time."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from guild.core.errors import InvalidValue

Duration = float | timedelta | str

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PATTERN = r"^\s*(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)?\s*$"
_LONGEST = 100 * 365 * 86400


def seconds(duration: Duration) -> float:
    """A number of seconds, a `timedelta`, or text such as `500ms` or `7d`, in seconds."""
    value = math.nan
    if isinstance(duration, (float, int)) and not isinstance(duration, bool):
        value = duration
    elif isinstance(duration, timedelta):
        value = duration.total_seconds()
    elif isinstance(duration, str) and (match := re.match(_PATTERN, duration)):
        value = float(match[1]) * _UNITS[match[2] or "s"]
    if not 0 <= value <= _LONGEST:
        raise InvalidValue(
            f"{duration!r} is not a duration between 0 and 100 years. "
            "Give a number of seconds, or one with a unit: 500ms, 30s, 5m, 2h, 7d."
        )
    return float(value)


def milliseconds(duration: Duration) -> int:
    return math.ceil(seconds(duration) * 1000)


def epoch_ms(when: datetime) -> int:
    """An aware `datetime` in milliseconds since 1970, rounded up so that nothing happens early."""
    if not isinstance(when, datetime) or when.utcoffset() is None:
        raise InvalidValue(
            f"{when!r} is not a datetime with a time zone. "
            'Give one such as datetime(2030, 1, 31, 9, tzinfo=ZoneInfo("Europe/Berlin")).'
        )
    if (when - datetime.now(UTC)).total_seconds() > _LONGEST:
        raise InvalidValue(f"{when} is over 100 years away. Give an earlier time.")
    return max(-((datetime.fromtimestamp(0, UTC) - when) // timedelta(milliseconds=1)), 0)


def send_time(at: datetime, delay: Duration | None) -> int:
    """The `at=` of a send, in milliseconds since 1970."""
    if delay is not None:
        raise InvalidValue("A send takes at= or delay=, not both. Leave one out.")
    return epoch_ms(at)


def _positive_seconds(duration: Duration) -> float:
    if value := seconds(duration):
        return value
    raise InvalidValue("This duration must be longer than zero.")


Seconds = Annotated[
    float,
    BeforeValidator(_positive_seconds),
    WithJsonSchema(
        {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string", "pattern": _PATTERN}]}
    ),
]
"""A model field that takes a duration in any form and holds seconds."""

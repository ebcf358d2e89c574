"""Parses durations, such as `500ms` or `7d`."""

import math
import re
from datetime import timedelta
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

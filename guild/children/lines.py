"""JSON for the lines of the protocol. orjson is fast, but holds no integer of over 64 bits."""

import json
import math
from typing import Any

import orjson

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19


def dump(message: object) -> bytes:
    try:
        return orjson.dumps(message)
    except TypeError:
        return json.dumps(message, separators=(",", ":"), default=str).encode()


def load(line: bytes) -> Any:
    """Raises `ValueError` for all that is not JSON, and for a number that no float can hold."""
    if _LONG_NUMBER in line.translate(_DIGITS_AS_ZEROS):
        return json.loads(line, parse_float=_finite, parse_constant=_finite)
    return orjson.loads(line)


def _finite(text: str) -> float:
    if math.isfinite(number := float(text)):
        return number
    raise ValueError(f"{text[:20]} is not a number that JSON can hold")

"""A part of a long list, and the cursor that leads to the next part."""

import re
from dataclasses import dataclass
from typing import Generic, TypeVar

from guild.core.errors import InvalidValue

T = TypeVar("T")

MOST_STEPS = 200
"""The most round trips that one page takes. A filter that few items match may so give a short page."""


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """Opaque. It is None on the last page, which is the only sign that the list has ended."""


def numbers_in(cursor: str, count: int) -> list[int]:
    """Every cursor is some numbers with dashes between them."""
    if re.fullmatch("-".join(["[0-9]{1,19}"] * count), cursor):
        return [int(part) for part in cursor.split("-")]
    raise InvalidValue(f"{cursor[:80]!r} is not a cursor of this list. Start again from its first page.")

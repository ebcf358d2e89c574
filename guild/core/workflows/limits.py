"""`Limit`, a bound on the steps that all workers together may run against one service."""

import re
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from guild.core.durations import milliseconds
from guild.core.errors import InvalidValue

LimitName = str | tuple[str, object]
"""A limit, or a limit and a key that has it to itself."""

_RATE = re.compile(r"\s*([0-9]{1,9})\s*/\s*([0-9.]*)\s*(ms|s|m|h|d)\s*")


class Limit(BaseModel):
    """A limit that steps share across all workers."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    rate: str | None = None
    """The most steps in any period, such as 50/1m or 10/s."""
    concurrency: int | None = Field(None, ge=1)
    """The most steps at one moment."""

    @field_validator("rate", mode="before")
    @classmethod
    def _check_rate(cls, rate: object) -> object:
        if rate is not None:
            parse_rate(str(rate))
        return rate

    @model_validator(mode="after")
    def _check_something_is_limited(self) -> Self:
        if self.rate is None and self.concurrency is None:
            raise InvalidValue("A limit needs a rate, a concurrency or both.")
        return self


def parse_rate(rate: str) -> tuple[int, int]:
    """The count, and the period in milliseconds."""
    match = _RATE.fullmatch(rate)
    if match and int(match[1]) and (period_ms := milliseconds(f"{match[2] or 1}{match[3]}")):
        return int(match[1]), period_ms
    raise InvalidValue(f"{rate!r} is not a rate. Write a count and a period, such as 50/1m or 10/s.")

"""Writing a value by its type."""

from typing import Literal

import pytest
from pydantic import BaseModel

from guild import (
    InvalidMessage,
    Settings,
)
from guild.core.codec import codec_for


class Job(BaseModel):
    name: str = ""
    status: Literal["new", "done"] = "new"
    numbers: list[int] = []


@pytest.mark.parametrize(("field", "value"), [("name", None), ("status", "dome"), ("numbers", [None])])
def test_a_value_that_could_not_be_read_back_is_not_written(field, value):
    job = Job()
    setattr(job, field, value)
    with pytest.raises(InvalidMessage):
        codec_for(Job).dump(job, Settings())

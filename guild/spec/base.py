"""The base class and the kinds of field that the parts of a spec share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from guild.core.directory import Subscription
from guild.core.ids import AgentId, TopicId, check_name
from guild.core.messages import is_message_class, wire_name


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
        defer_build=True,
    )


def valid_name(what: str) -> AfterValidator:
    return AfterValidator(lambda name: check_name(name, what))


def _instance(text: str) -> str:
    AgentId.from_str(text)
    return text


Written = BeforeValidator(lambda value: str(value) if isinstance(value, AgentId | TopicId | Path) else value)
OneOrMany = BeforeValidator(
    lambda value: (value,) if isinstance(value, str | Path | Mapping | Subscription) else value
)
Recipient = Annotated[str, AfterValidator(_instance), Written]
WireName = Annotated[
    str,
    valid_name("message type"),
    BeforeValidator(lambda value: wire_name(value) if is_message_class(value) else value),
]

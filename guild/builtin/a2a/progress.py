"""What an `A2AAgent` records of a remote task. Part of the storage format, because journals hold it."""

from typing import Any, Literal

from pydantic import BaseModel

from guild.core.errors import GuildError
from guild.core.users import ContentPart


class ServerAway(GuildError):
    """The A2A server cannot be reached, or is too busy. Another attempt may succeed."""


class Progress(BaseModel):
    """Where a task stood at the end of a step."""

    state: Literal["working", "asking", "answered", "refused", "failed"]
    task_id: str
    """Empty if the server answered at once, with no task."""
    context_id: str
    content: str | list[ContentPart] = ""
    """The answer, the question, or the reason."""
    status_id: str = ""
    """Tells one question of a task from the next."""
    answer_type: str = ""
    """The JSON type that the question wants, if the server says."""


class Answer(BaseModel):
    """The user's answer to the question of one status."""

    status_id: str
    message_id: str
    value: Any

"""What a spec can configure in an agent: its scope and its properties."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Scope = Literal["user", "thread", "shared"]


class BaseAgentProps(BaseModel):
    """An agent's `properties`, from its spec. They stay in the worker, and never reach Redis."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def agent_references(self) -> dict[str, list[str]]:
        """The agent ids that each field names, so that a guild file's check finds a missing one."""
        return {}

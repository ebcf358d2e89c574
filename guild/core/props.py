"""What a spec can configure in an agent: its scope and its properties."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Scope = Literal["user", "thread", "shared"]


class BaseAgentProps(BaseModel):
    """An agent's `properties`, from its spec. They stay in the worker, and never reach Redis.

    A validator finds the guild file's folder in its context, as `folder`, if there is a file.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def agent_references(self) -> dict[str, list[str]]:
        """The agent ids that each field names, so that a guild file's check finds a missing one."""
        return {}

    def handler_references(self) -> dict[str, list[tuple[str, str | type]]]:
        """Likewise the `@rpc` handlers, each as an agent's id and the handler's name or message class."""
        return {}

    def limit_references(self) -> dict[str, list[str]]:
        """Likewise the guild's limits."""
        return {}

"""`resource` marks an agent's attribute as something that its worker opens once, such as a pool."""

from dataclasses import dataclass
from typing import Any

from guild.core.errors import DefinitionError
from guild.core.ids import check_name


@dataclass(frozen=True, slots=True)
class ResourceMark:
    """It stays on the class. The runtime puts the open resource on each object, which hides the mark."""

    name: str

    def __get__(self, agent: object, owner: type) -> Any:
        if agent is None:
            return self
        raise DefinitionError(
            f"No worker has given this {owner.__name__} the resource {self.name!r}. "
            "Let a guild make the object, or set the attribute yourself."
        )


def resource(name: str) -> Any:
    """The guild file's resource of this name, as in `db: Pool = resource("db")` in an agent's class."""
    return ResourceMark(check_name(name, "resource name"))

"""A file's content in one form for all formats, with the place and spelling of every value."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from guild.core.errors import GuildError
from guild.spec.parsing.lookalikes import lookalike_near

MAX_DEPTH = 50
TOO_DEEP = f"Lists, mappings and includes are nested over {MAX_DEPTH} deep. Flatten them."
MAX_PROBLEMS = 100
"""Checking stops here, because a hint for one problem can cost as much as reading the whole file."""
TOO_MANY = f"Checking stopped after {MAX_PROBLEMS} problems. Mend those that are listed, and check again."


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int | None = None
    path: tuple[str | int, ...] = ()
    """The keys that lead here within the file. TOML has these in place of lines."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a scalar."""
    place: Place
    text: str = ""
    """A scalar as it was written: `007` for the number 7."""
    keys: dict[str, Place] = field(default_factory=dict)
    """Where the keys of a dict are, which need not be where their values are."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables whose values are part of this text."""
    broken: bool = False
    """It could not be read and that has been reported, so nothing more is said about it."""
    size: int = field(init=False)
    """Its characters, counting a shared node each time it occurs."""
    height: int = field(init=False)

    def __post_init__(self) -> None:
        children = self.children
        size = 1 + len(self.text) + sum(map(len, self.keys)) + sum(child.size for child in children)
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "height", 1 + max((child.height for child in children), default=0))

    @property
    def children(self) -> list["Node"]:
        if isinstance(self.value, dict):
            return list(self.value.values())
        return self.value if isinstance(self.value, list) else []


class NodeBuilder(Protocol):
    """What a format's parser calls to make nodes. `Document` implements it, and enforces the limits."""

    def scalar(self, value: Any, text: str, place: Place) -> Node: ...

    def sequence(self, items: list[Node], place: Place) -> Node: ...

    def mapping(
        self, entries: list[tuple[str, Place, Node]], place: Place, merged: Iterable[Node] = ()
    ) -> Node: ...

    def reuse(self, node: Node, place: Place) -> Node: ...

    def include(self, written: str, place: Place) -> Node: ...

    def mistake(self, place: Place, message: str) -> Node: ...


class Unreadable(GuildError):
    """Raised for a mistake after which the rest of the file cannot be read."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


def syntax_error(language: str, reason: str, text: str, place: Place) -> Unreadable:
    """Make the error for bad syntax, with a hint if the text seems to have been pasted from a page."""
    if text.lstrip().startswith("```"):
        reason += " Remove the ``` lines around the content."
    else:
        reason += lookalike_near(text, place.line)
    return Unreadable(place, f"This is not {language}: {reason}")

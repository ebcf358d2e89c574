"""The rules of a dialogue as data: its nodes, its edges and the message class on each edge.

Nothing here knows about handlers, so `Context` and the session rules can depend on it. The classes that
users make, `Dialogue` and `BoundDialogue`, extend these in `guild.core.dialogues`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal, Self

from guild.core.errors import DefinitionError, did_you_mean
from guild.core.ids import check_name
from guild.core.messages import wire_name
from guild.core.protocols import Protocol, outline

Role = Literal["initiator", "responder"]
ROLES: tuple[Role, Role] = ("initiator", "responder")


class Node(str):
    """A state of a dialogue. It equals its name."""

    description: str

    def __new__(cls, name: str, description: str = "") -> Self:
        self = super().__new__(cls, check_name(str(name), "node name"))
        self.description = description
        return self

    @property
    def name(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class Edge:
    """A move from one node to another. With no source, it opens the dialogue.

    Edges that share a name are one move that is allowed from several nodes.
    """

    name: str
    source: Node | None
    target: Node
    by: Role | None = None
    """Who may make it. None means either side."""
    anytime: bool = False
    """Whether it may be made without having seen the peer's latest move."""
    description: str = ""

    def __post_init__(self) -> None:
        check_name(self.name, "edge name")
        if not isinstance(self.target, Node) or not isinstance(self.source, Node | None):
            raise DefinitionError(
                f"The edge {self.name!r} must join nodes, as in Edge(name, Node(…), Node(…))."
            )
        if self.by not in (None, *ROLES):
            raise DefinitionError(f"The edge {self.name!r} has by={self.by!r}. Use one of {ROLES} or None.")
        if self.source is None and self.by == "responder":
            raise DefinitionError(f"The edge {self.name!r} opens the dialogue, so the initiator makes it.")

    @property
    def roles(self) -> tuple[Role, ...]:
        """The sides that may make this move."""
        if self.source is None:
            return ("initiator",)
        return (self.by,) if self.by else ROLES


class DialogueGraph:
    """The nodes and edges of a dialogue, checked so that every node can be reached and can reach an end."""

    def __init__(self, name: str, version: str, edges: Iterable[Edge], *, description: str = "") -> None:
        self.name = check_name(name, "dialogue name")
        self.version = str(version)
        self.description = description
        self.edges = tuple(edges)
        if not all(isinstance(edge, Edge) for edge in self.edges):
            raise DefinitionError(f"The dialogue {name!r} takes a list of Edge(name, source, target).")
        self.nodes = tuple(
            dict.fromkeys(node for edge in self.edges for node in (edge.source, edge.target) if node)
        )
        self.ends = frozenset(self.nodes) - {edge.source for edge in self.edges}
        self._check_paths()
        _check_ambiguity(name, self.edges, lambda edge: edge.name, "Remove one, or rename it")

    def _check_paths(self) -> None:
        forwards = [(edge.source, edge.target) for edge in self.edges]
        reachable = _closure({None}, forwards)
        can_end = _closure(set(self.ends), [(target, source) for source, target in forwards])
        if reachable == {None}:
            problem = "has no entry. Add an edge whose source is None"
        elif lost := [node for node in self.nodes if node not in reachable]:
            problem = f"cannot reach {', '.join(lost)}. Add an edge that leads there"
        elif trapped := [node for node in self.nodes if node not in can_end]:
            problem = f"has no end reachable from {', '.join(trapped)}. Add an edge to a node with no way out"
        else:
            return
        raise DefinitionError(f"The dialogue {self.name!r} {problem}.")

    def __repr__(self) -> str:
        return f"<Dialogue {self.name} {self.version}>"


class DialogueProtocol(Protocol):
    """A dialogue graph with a message class on each edge, which is all that is needed to check a move."""

    def __init__(self, name: str, pattern: DialogueGraph, messages: Mapping[str, type]) -> None:
        self.name = name
        self.pattern = pattern
        self.messages = dict(messages)
        for edge in messages:
            self._check_edge(edge)
        if unbound := sorted({edge.name for edge in pattern.edges} - messages.keys()):
            raise DefinitionError(
                f"The dialogue {name!r} binds no message to {', '.join(unbound)}. Add them."
            )
        super().__init__(
            name, pattern.version, dict.fromkeys(messages.values()), description=pattern.description
        )
        _check_ambiguity(
            name,
            pattern.edges,
            lambda edge: wire_name(messages[edge.name]),
            "Bind them to different messages",
        )

    def _check_edge(self, edge: str) -> str:
        names = list(dict.fromkeys(known.name for known in self.pattern.edges))
        if edge not in names:
            raise DefinitionError(
                f"The dialogue {self.name!r} has no edge {edge!r}; it has {', '.join(names)}."
                + did_you_mean(edge, names)
            )
        return edge

    def _outline(self) -> Any:
        return sorted(
            (edge.name, str(edge.source or ""), str(edge.target), edge.roles, edge.anytime)  # noqa: RUF005
            + outline(self.messages[edge.name])
            for edge in self.pattern.edges
        )


def _closure(start: set[Node | None], steps: list[tuple[Any, Any]]) -> set[Node | None]:
    found = set(start)
    while new := {target for source, target in steps if source in found} - found:
        found |= new
    return found


def _check_ambiguity(name: str, edges: Iterable[Edge], label: Callable[[Edge], str], remedy: str) -> None:
    for one, other in combinations(edges, 2):
        if one.source == other.source and label(one) == label(other) and {*one.roles} & {*other.roles}:
            raise DefinitionError(
                f"The dialogue {name!r} is ambiguous: from {one.source or 'its start'}, {label(one)} could "
                f"be the edge {one.name!r} to {one.target} or {other.name!r} to {other.target}. {remedy}."
            )

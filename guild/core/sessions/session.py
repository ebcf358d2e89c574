"""A session, which is one run of a dialogue: the record that both sides share, and the rules for a move."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from guild.core.errors import DialogueClosed, DialogueError, StaleMove
from guild.core.ids import AgentId
from guild.core.sessions.graph import DialogueProtocol, Edge, Node, Role


@dataclass(frozen=True, slots=True)
class Move:
    """One entry of a session's history."""

    number: int
    edge: str
    by: Role
    sender: AgentId
    message: Any


class Session(ABC):
    """One side's view of a dialogue with one peer. Use it only in the handler that got it."""

    id: str
    peer: AgentId
    role: Role
    state: Node
    """The node that the session was at when this side last looked or moved."""
    open: bool

    @abstractmethod
    async def history(self) -> list[Move]:
        """The latest moves, oldest first. Empty once the session has expired."""

    @abstractmethod
    async def send(self, message: object) -> None:
        """Make the move that is bound to this message's class. A checkpoint."""


class SessionRecord(BaseModel):
    """Where a session stands. Part of the storage format."""

    dialogue: str
    sides: dict[Role, str]
    idle_ms: int
    user: str | None = None
    node: str | None = None
    open: bool = True
    moves: int = 0
    latest: dict[Role, int] = {}
    """The number of each side's latest move."""


def other(role: Role) -> Role:
    return "responder" if role == "initiator" else "initiator"


def choose_edge(dialogue: DialogueProtocol, record: SessionRecord, role: Role, seen: int, cls: type) -> Edge:
    """The edge that a message of this class takes, for a side that has handled moves up to `seen`."""
    if not record.open:
        raise DialogueClosed(f"This session of {dialogue.name!r} is closed, so {cls.__name__} was not sent.")
    allowed = [edge for edge in dialogue.pattern.edges if edge.source == record.node and role in edge.roles]
    edge = next((edge for edge in allowed if dialogue.messages[edge.name] is cls), None)
    behind = seen < record.latest.get(other(role), 0)
    if edge and (not behind or edge.anytime or edge.target == edge.source):
        return edge
    if behind and cls in dialogue.requests:
        raise StaleMove(
            f"The peer has made a move in {dialogue.name!r} that this side has yet to handle, so "
            f"{cls.__name__} was not sent. Decide again in the handler of that move."
        )
    options = ", ".join(f"{dialogue.messages[edge.name].__name__} ({edge.name})" for edge in allowed)
    raise DialogueError(
        f"At {record.node or 'the start'} of {dialogue.name!r}, the {role} cannot send {cls.__name__}. "
        + (f"It can send {options}." if options else "It must wait for the peer.")
    )


def after_move(dialogue: DialogueProtocol, record: SessionRecord, role: Role, edge: Edge) -> SessionRecord:
    number = record.moves + 1
    return record.model_copy(
        update={
            "node": edge.target.name,
            "open": edge.target not in dialogue.pattern.ends,
            "moves": number,
            "latest": {**record.latest, role: number},
        }
    )

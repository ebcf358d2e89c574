"""Sessions, which are single runs of a dialogue, and the graph that decides which moves they allow."""

from guild.core.sessions.graph import ROLES, DialogueGraph, DialogueProtocol, Edge, Node, Role
from guild.core.sessions.session import Move, Session, SessionRecord, after_move, choose_edge, other

__all__ = [
    "ROLES",
    "DialogueGraph",
    "DialogueProtocol",
    "Edge",
    "Move",
    "Node",
    "Role",
    "Session",
    "SessionRecord",
    "after_move",
    "choose_edge",
    "other",
]

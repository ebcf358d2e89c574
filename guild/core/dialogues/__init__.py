"""Dialogues, which are protocols that also say in what order two agents may send their messages."""

from guild.core.dialogues.dialogue import EXPIRY, BoundDialogue, Dialogue, DialogueExpired, MoveMark
from guild.core.sessions import ROLES, DialogueProtocol, Edge, Node, Role

__all__ = [
    "EXPIRY",
    "ROLES",
    "BoundDialogue",
    "Dialogue",
    "DialogueExpired",
    "DialogueProtocol",
    "Edge",
    "MoveMark",
    "Node",
    "Role",
]

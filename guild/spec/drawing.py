"""A guild or a dialogue as boxes and arrows. `mermaid.py` writes one out; it is also plain JSON data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from guild.core.dialogues import BoundDialogue, Dialogue
from guild.core.directory import AgentInfo
from guild.core.messages import wire_name
from guild.spec.models import Route

BoxKind = Literal["agent", "anyone", "topic", "protocol", "start", "node", "end"]
ArrowKind = Literal["route", "default", "subscription", "pattern", "speaks", "move"]


@dataclass(frozen=True, slots=True)
class Box:
    id: str
    """Its kind and name, as in `agent:billing`, so it stays the same while the guild changes."""
    kind: BoxKind
    label: str
    description: str = ""


@dataclass(frozen=True, slots=True)
class Arrow:
    source: str
    target: str
    kind: ArrowKind
    label: str = ""


@dataclass(slots=True)
class Drawing:
    """A graph of boxes and arrows. Labels are raw text, so whatever shows them must escape them."""

    boxes: dict[str, Box] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)

    def box(self, kind: BoxKind, name: str, *, label: str = "", description: str = "") -> str:
        """The id of this box, which is added if it is new."""
        box = Box(f"{kind}:{name}", kind, label or name, description)
        return self.boxes.setdefault(box.id, box).id

    def arrow(self, source: str, target: str, kind: ArrowKind, label: str = "") -> None:
        self.arrows.append(Arrow(source, target, kind, label))


def draw_guild(agents: Iterable[AgentInfo], routes: Iterable[Route]) -> Drawing:
    """Draw what a guild declares. Sends to a named recipient are left out, since only the code has them."""
    drawing, agents = Drawing(), sorted(agents, key=lambda agent: agent.id)
    for agent in agents:
        drawing.box("agent", agent.id, description=agent.description)
    for number, route in enumerate(routes, 1):
        _draw_route(drawing, number, route)
    for agent in agents:
        _draw_agent(drawing, agent)
    topics = [box for box in drawing.boxes.values() if box.kind == "topic"]
    for pattern in (box for box in topics if "*" in box.label):
        for topic in topics:
            if "*" not in topic.label and fnmatchcase(topic.label, pattern.label):
                drawing.arrow(topic.id, pattern.id, "pattern", "matches")
    return drawing


def _draw_route(drawing: Drawing, number: int, route: Route) -> None:
    source = drawing.box("agent", route.from_) if route.from_ else drawing.box("anyone", "any agent")
    name, _, key = str(route.to or route.topic).partition("/")
    terms = [route.type, route.when and f"when {route.when}", key and f"to key {key}"]
    label = ", ".join(filter(None, [f"route {number}", *terms]))
    drawing.arrow(source, drawing.box("agent" if route.to else "topic", name), "route", label)


def _draw_agent(drawing: Drawing, agent: AgentInfo) -> None:
    own = drawing.box("agent", agent.id)
    if agent.proxy and agent.proxy.default_target:
        target = drawing.box("agent", agent.proxy.default_target.partition("/")[0])
        drawing.arrow(own, target, "default", "default target")
    for each in agent.topics:
        label = f"to key {each.key}" if each.key else ""
        drawing.arrow(drawing.box("topic", each.topic), own, "subscription", label)
    for protocol in agent.protocols:
        # By digest, so that two forms of one name show as the two protocols that they are.
        spoken = drawing.box("protocol", protocol.digest, label=f"{protocol.name} {protocol.version}")
        drawing.arrow(*((spoken, own) if protocol.responds else (own, spoken)), "speaks")


def draw_dialogue(dialogue: Dialogue | BoundDialogue) -> Drawing:
    pattern, messages = (
        (dialogue.pattern, dialogue.messages) if isinstance(dialogue, BoundDialogue) else (dialogue, {})
    )
    drawing = Drawing()
    start = drawing.box("start", "start", description=pattern.description)
    boxes = {
        node: drawing.box("end" if node in pattern.ends else "node", node.name, description=node.description)
        for node in pattern.nodes
    }
    for edge in pattern.edges:
        message = f": {wire_name(messages[edge.name])}" if messages else ""
        side = edge.roles[0] if len(edge.roles) == 1 else "either"
        label = f"{edge.name}{message} ({side}{', anytime' if edge.anytime else ''})"
        drawing.arrow(boxes[edge.source] if edge.source else start, boxes[edge.target], "move", label)
    return drawing

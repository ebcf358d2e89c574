"""The dialogue patterns that ship. Bind them to your own messages.

Leaving is `anytime` in both, so that a peer who keeps moving cannot hold the other side in a session.
"""

from guild.core.dialogues.dialogue import Dialogue
from guild.core.sessions import Edge, Node

_invited = Node("invited", "The responder decides whether to talk")
_chatting = Node("chatting", "Either side may speak")
_rejected = Node("rejected", "The responder did not want to talk")
_concluded = Node("concluded", "One side has left")

chit_chat = Dialogue(
    "chit_chat",
    "1.0",
    description="An invitation, then free talk until either side leaves",
    edges=[
        Edge("initiate", None, _invited, description="Ask to talk"),
        Edge("accept", _invited, _chatting, by="responder", description="Agree to talk"),
        Edge("reject", _invited, _rejected, by="responder", description="Decline to talk"),
        Edge("chat", _chatting, _chatting, description="Continue the talk"),
        Edge("conclude", _chatting, _concluded, anytime=True, description="Leave"),
    ],
)

# The node says whose terms are on the table. With a single node for haggling, two counter-offers
# could cross, and a side could accept its own.
_requested = Node("requested", "The responder has yet to name its terms")
_offered = Node("offered", "The responder's terms are on the table")
_countered = Node("countered", "The initiator's terms are on the table")
_agreed = Node("agreed", "Both sides are bound by the latest terms")
_settled = Node("settled", "The initiator has committed to pay")
_aborted = Node("aborted", "There is no deal")

negotiation = Dialogue(
    "negotiation",
    "1.0",
    description="A buyer and a seller take turns to name terms, until one accepts or walks away",
    edges=[
        Edge("request", None, _requested, description="Ask for terms"),
        Edge("offer", _requested, _offered, by="responder", description="Name the first terms"),
        Edge("counter", _offered, _countered, by="initiator", description="Name other terms"),
        Edge("counter", _countered, _offered, by="responder", description="Name other terms"),
        Edge("accept", _offered, _agreed, by="initiator", description="Take the peer's terms"),
        Edge("accept", _countered, _agreed, by="responder", description="Take the peer's terms"),
        Edge("commit", _agreed, _settled, by="initiator", description="Commit to the payment"),
        *(
            Edge("abort", node, _aborted, anytime=True, description="Walk away")
            for node in (_requested, _offered, _countered)
        ),
    ],
)

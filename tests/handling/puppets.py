"""An agent that makes whatever move a test tells it to, and reports what it saw."""

import asyncio

from pydantic import BaseModel

from guild import Agent, Context, Dialogue, DialogueError, DialogueExpired, Edge, Node, rpc
from tests.support.guilds import spec_of


class Note(BaseModel):
    text: str = ""


asking, haggling, paused, done = map(Node, ("asking", "haggling", "paused", "done"))
bargain = Dialogue(
    "bargain",
    "1.0",
    edges=[
        Edge("open", None, asking),
        Edge("offer", asking, haggling, by="responder"),
        Edge("counter", haggling, haggling),
        Edge("accept", haggling, done, by="initiator"),
        Edge("quit", haggling, done, anytime=True),
    ],
).extend("bargain", edges=[Edge("pause", haggling, paused), Edge("resume", paused, haggling)])

MESSAGES = {edge.name: type(edge.name.title(), (Note,), {"__module__": __name__}) for edge in bargain.edges}
deal = bargain.bind("deal", MESSAGES)


class Start(BaseModel):
    to: str
    edge: str = "open"
    text: str = ""
    idle: float | None = None


class Play(BaseModel):
    session: str
    edge: str
    text: str = ""
    gate: str | None = None


class Look(BaseModel):
    session: str


class View(BaseModel):
    error: str = ""
    detail: str = ""
    id: str = ""
    peer: str = ""
    role: str = ""
    state: str = ""
    open: bool = False
    history: list[tuple[int, str, str, str]] = []


class Heard(BaseModel):
    moves: list[tuple[str, str, str]] = []
    users: list[str | None] = []
    expired: list[tuple[str, str, bool]] = []


class Gate:
    """Holds a handler until the test lets it go on."""

    named = {}

    def __init__(self, name):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        Gate.named[name] = self


class Puppet(Agent):
    protocols = [deal]
    state: Heard

    @deal.on("open")
    @deal.on("offer")
    @deal.on("counter")
    @deal.on("pause")
    @deal.on("resume")
    @deal.on("accept")
    @deal.on("quit")
    async def hear(self, message: Note, ctx: Context) -> None:
        self.state.moves.append((ctx.dialogue.id, type(message).__name__.lower(), message.text))
        self.state.users.append(ctx.user_id)

    @deal.on_expired
    async def expired(self, message: DialogueExpired, ctx: Context) -> None:
        self.state.expired.append((message.session_id, message.state, ctx.dialogue.open))

    @rpc
    async def start(self, order: Start, ctx: Context) -> View:
        try:
            message = MESSAGES[order.edge](text=order.text)
            return await view_of(await ctx.start_dialogue(deal, order.to, message, idle=order.idle))
        except DialogueError as error:
            return View(error=type(error).__name__, detail=str(error))

    @rpc
    async def play(self, order: Play | Look, ctx: Context) -> View:
        try:
            session = await ctx.resume_dialogue(order.session)
            if isinstance(order, Play):
                if order.gate:
                    Gate.named[order.gate].reached.set()
                    await Gate.named[order.gate].opened.wait()
                await session.send(MESSAGES[order.edge](text=order.text))
            return await view_of(session)
        except DialogueError as error:
            return View(error=type(error).__name__, detail=str(error))


async def view_of(session):
    history = [(move.number, move.edge, move.by, move.message.text) for move in await session.history()]
    return View(
        id=session.id,
        peer=str(session.peer),
        role=session.role,
        state=session.state,
        open=session.open,
        history=history,
    )


def pair(**settings):
    return spec_of(buyer=Puppet, seller=Puppet, settings={"partitions": 1, **settings})


async def start(guild, agent="buyer", to="seller", **fields):
    return await guild.ask(agent, Start(to=to, **fields), expect=View)


async def play(guild, agent, session, edge, text="", gate=None):
    return await guild.ask(agent, Play(session=session, edge=edge, text=text, gate=gate), expect=View)


async def look(guild, agent, session):
    return await guild.ask(agent, Look(session=session), expect=View)


async def heard(guild, agent):
    return Heard.model_validate(await guild.state(agent) or {})


async def haggle(guild, **fields):
    """The id of a new session in which the seller has made its offer."""
    session = (await start(guild, **fields)).id
    assert (await play(guild, "seller", session, "offer")).state == "haggling"
    return session

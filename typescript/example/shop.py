"""The Python half of the pizza shop. `pricing.mjs` is the other."""

from pydantic import BaseModel

from guild import Agent, Context, Request, event, message_handler, rpc


class Quote(BaseModel):
    cents: int
    sold: int


class Want(Request[Quote]):
    item: str
    count: int = 1


class Take(BaseModel):
    count: int


class Quoted(BaseModel):
    cents: int


class Sales(BaseModel):
    quotes: int = 0
    cents: int = 0


class Shelf(BaseModel):
    sold: int = 0


class Desk(Agent):
    """One for each customer."""

    state: Sales

    @message_handler
    async def order(self, message: Want, ctx: Context) -> Quote:
        quote = await ctx.ask(f"pricing/{self.id.key}", message, timeout="10m")
        self.state.quotes += 1
        self.state.cents += quote.cents
        return quote


class Stock(Agent):
    """One for each item."""

    state: Shelf

    @rpc
    async def take(self, message: Take, ctx: Context) -> Shelf:
        self.state.sold += message.count
        return self.state


class Ledger(Agent):
    state: Sales

    @event
    async def enter(self, message: Quoted, ctx: Context) -> None:
        self.state.quotes += 1
        self.state.cents += message.cents

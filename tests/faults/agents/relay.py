"""Two stateful agents in a row, for workers that are killed."""

from pydantic import BaseModel

from guild import Agent, event


class Numbered(BaseModel):
    number: int


class Tally(BaseModel):
    count: int = 0
    total: int = 0
    out_of_order: int = 0


class Last(Agent):
    state: Tally

    @event
    async def take(self, message: Numbered, ctx):
        self.state.out_of_order += message.number != self.state.count
        self.state.count += 1
        self.state.total += message.number


class First(Last):
    @event
    async def take(self, message: Numbered, ctx):
        await super().take(message, ctx)
        await ctx.send(f"last/{self.id.key}", message)


class Crossing(Last):
    """It sends to another key than its own, which is mostly in another shard."""

    @event
    async def take(self, message: Numbered, ctx):
        await super().take(message, ctx)
        await ctx.send(f"last/to-{self.id.key}", message)

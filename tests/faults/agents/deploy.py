"""Two revisions of one guild. The second has a new agent, a new message type and a new state field."""

from pydantic import BaseModel

from guild import Agent, event
from tests.faults.agents.relay import First, Last, Numbered, Tally


class Bonus(BaseModel):
    pass


class TallyWithBonuses(Tally):
    bonuses: int = 0


class NewFirst(First):
    @event
    async def take(self, message: Numbered, ctx):
        await super().take(message, ctx)
        await ctx.send(f"last/{self.id.key}", Bonus())
        await ctx.send(f"auditor/{self.id.key}", Bonus())


class NewLast(Last):
    state: TallyWithBonuses

    @event
    async def reward(self, message: Bonus, ctx):
        self.state.bonuses += 1


class Audit(BaseModel):
    bonuses: int = 0


class Auditor(Agent):
    state: Audit

    @event
    async def note(self, message: Bonus, ctx):
        self.state.bonuses += 1

"""The agents of two guilds that count to each other."""

from pydantic import BaseModel

from guild import Agent, Context, event, message_handler


class Number(BaseModel):
    n: int


class Numbers(BaseModel):
    seen: list[int] = []


def is_asked(n):
    return n % 10 == 9


class Origin(Agent):
    """Passes each number on, as a send or as an ask, and keeps the answers."""

    state: Numbers

    @event
    async def pass_on(self, message: Number, ctx: Context) -> None:
        if is_asked(message.n):
            answer = await ctx.ask(f"peer/{self.id.key}", message, expect=Number, timeout="1h")
            self.state.seen.append(answer.n)
        else:
            await ctx.send(f"peer/{self.id.key}", message)


class Tally(Agent):
    """Keeps the numbers, and answers with how many came before."""

    state: Numbers

    @message_handler
    async def count(self, message: Number, ctx: Context) -> Number:
        self.state.seen.append(message.n)
        return Number(n=len(self.state.seen) - 1)

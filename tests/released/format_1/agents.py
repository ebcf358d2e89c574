"""The everyday agents of the guild in `sample.json`. Their handlers must keep making the same calls."""

from datetime import timedelta

from pydantic import BaseModel

from guild import Agent, ChatRequest, Context, event, negotiation, rpc
from tests.released.format_1 import outside

LIFETIME = timedelta(days=99 * 365)
"""For every deadline and retention, so that the sample never grows too old."""


class Deposit(BaseModel):
    amount: int


class Balance(BaseModel):
    deposits: list[int] = []


class Account(Agent):
    state: Balance

    @event
    async def deposit(self, message: Deposit, ctx: Context) -> None:
        if message.amount < 0 and not outside.is_mended():
            raise ValueError("The amount is negative.")
        self.state.deposits.append(message.amount)

    @rpc
    async def balance(self, message: Balance, ctx: Context) -> Balance:
        return self.state


class Echo(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        if message.text == "ask me":
            return await ctx.ask_user("What?", timeout=LIFETIME)
        return " / ".join([*(entry.text for entry in message.history), message.text.upper()])


class Claim(BaseModel):
    amount: int


class Case(BaseModel):
    notes: list[str] = []


class Refund(Agent):
    state: Case

    @event
    async def claim(self, message: Claim, ctx: Context) -> None:
        self.state.notes.append(await ctx.step("reserve", reserve, message.amount))
        balance = await ctx.ask("account/alice", Balance(), expect=Balance)
        self.state.notes.append(f"deposits so far: {balance.deposits}")
        await ctx.send("account/fees", Deposit(amount=1))
        approved = await ctx.ask_user("Refund it?", user_id="manager", expect=bool, timeout=LIFETIME)
        self.state.notes.append(f"approved: {approved}")


def reserve(amount: int) -> str:
    outside.record("refund", "reserve")
    return f"reserved {amount}"


class Want(BaseModel):
    pass


class Offer(BaseModel):
    price: int


class Counter(Offer):
    pass


class Accept(BaseModel):
    pass


class Pay(BaseModel):
    pass


class Leave(BaseModel):
    pass


sale = negotiation.bind(
    "sale", request=Want, offer=Offer, counter=Counter, accept=Accept, commit=Pay, abort=Leave
)


class Deal(BaseModel):
    session: str = ""
    moves: list[str] = []


class Trader(Agent):
    state: Deal

    @event
    async def shop(self, message: Want, ctx: Context) -> None:
        self.state.session = (await ctx.start_dialogue(sale, "trader/seller", message, idle=LIFETIME)).id

    @event
    async def decide(self, message: Accept, ctx: Context) -> None:
        await (await ctx.resume_dialogue(self.state.session)).send(message)

    @sale.on("request")
    async def offer(self, message: Want, ctx: Context) -> None:
        await ctx.dialogue.send(Offer(price=12))

    @sale.on("offer")
    @sale.on("counter")
    @sale.on("accept")
    @sale.on("commit")
    @sale.on("abort")
    async def hear(self, message: BaseModel, ctx: Context) -> None:
        self.state.moves = [move.edge for move in await ctx.dialogue.history()]

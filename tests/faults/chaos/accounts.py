"""The agents. No payment depends on a balance, so the books come out the same in any interleaving."""

import asyncio
import random
from typing import Literal

from pydantic import BaseModel

from guild import Agent, Context, event, message_handler, rpc

Way = Literal["send", "publish", "ask", "request", "timer", "journal", "slow", "retry", "wait", "race"]

_PATIENCE = 3600  # No answer may be late, however long the faults last.

_unfinished = set()
"""The orders that this process has begun to wait in."""


class Order(BaseModel):
    """Pay `amount` to the last account of `route`, through those before it."""

    number: int
    way: Way
    amount: int
    route: list[int]
    pause: float


class Credit(BaseModel):
    amount: int
    onward: list[int] = []
    number: int | None = None
    """Its place among all that the sender has sent to this account. A timer promises no order."""
    confirm: int | None = None
    """The number of an order whose handler wants a `Confirmation`."""
    winner: str | None = None
    """A race names its winner in two credits, one before a wait and one after it."""


class Receipt(BaseModel):
    amount: int


class Confirmation(BaseModel):
    order: int
    amount: int


class Enquiry(BaseModel):
    pass


class Books(BaseModel):
    balance: int = 0
    turnover: int = 0
    receipts: int = 0
    enquiries: int = 0
    taken: int = 0
    """Confirmations that a `wait_for` took, which Guild does not count as handled."""
    next_order: int = 0
    gaps: list[tuple[int, int]] = []
    """The ranges of order numbers that never came."""
    sent: dict[str, int] = {}
    heard: dict[str, int] = {}
    winners: dict[str, str] = {}
    """By sender, the winner that the first credit of a race named, until the second comes."""
    disorder: list[str] = []
    seen: dict[str, int] = {}
    """How often each branch won a race, and a handler was replayed where it began. Chance decides these."""


class Stumble(Exception):
    pass


class Account(Agent):
    """Hosted as `account` and as `savings`. Only savings are asked, and they never wait, so none deadlock."""

    state: Books

    @event
    async def pay(self, order: Order, ctx: Context) -> None:
        books, amount, (payee, *onward) = self.state, order.amount, order.route
        if order.number < books.next_order:
            self._note(ctx, "order", f"order {order.number} came after order {books.next_order - 1}")
        elif order.number > books.next_order:
            books.gaps.append((books.next_order, order.number))
        books.next_order = max(books.next_order, order.number + 1)
        books.balance -= amount

        account, savings = f"account/{payee}", f"savings/{payee}"
        match order.way:
            case "send" | "retry":
                await ctx.send(account, self._numbered(account, amount, onward))
                if order.way == "retry" and ctx.attempt == 1:
                    raise Stumble
            case "publish":
                await ctx.publish(f"deposits/{payee}", self._numbered(savings, amount))
            case "ask":
                credit = self._numbered(savings, amount)
                receipt = await ctx.ask(savings, credit, expect=Receipt, timeout=_PATIENCE)
                self.state.receipts += receipt.amount
            case "request":
                await ctx.send(savings, self._numbered(savings, amount), reply_to=self.id, timeout=_PATIENCE)
            case "timer":
                await ctx.send(account, Credit(amount=amount, onward=onward), delay=order.pause)
            case "journal" | "slow":
                # The parts add up only if the step's result is the same on every run.
                await ctx.send(account, self._numbered(account, 1))
                part = await ctx.step("split", _split, amount - 1, order.pause)
                await ctx.send(account, self._numbered(account, part))
                await ctx.sleep(0.01)
                await ctx.send(account, self._numbered(account, amount - 1 - part))
            case "wait":
                again = (self.id, order.number) in _unfinished
                _unfinished.add((self.id, order.number))
                await ctx.send(savings, self._numbered(savings, amount, confirm=order.number))
                await self._await_confirmation(order, ctx)
                _unfinished.discard((self.id, order.number))
                if again:
                    self._count("replays in the same process")
            case "race":
                await ctx.send(savings, self._numbered(savings, amount - 2, confirm=order.number))
                winner = await self._race(order, savings, ctx)
                await ctx.send(savings, self._numbered(savings, 1, winner=winner))
                await ctx.sleep(order.pause)
                await ctx.send(savings, self._numbered(savings, 1, winner=winner))
                self._count(f"races won by {winner}")

    async def _race(self, order, savings, ctx):
        calls = {
            "ask": lambda: ctx.ask(savings, Enquiry(), timeout=_PATIENCE),
            "wait_for": lambda: self._await_confirmation(order, ctx),
            "sleep": lambda: ctx.sleep(order.pause),
            "step": lambda: ctx.step("run", _split, order.amount, order.pause),
        }
        # The order picks who runs, and in what order they start. With a step, a handler stays in memory.
        chance = random.Random(order.amount)
        names = chance.sample(list(calls), chance.randint(2, len(calls)))
        tasks = [asyncio.create_task(calls[name]()) for name in names]
        done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in losers:
            task.cancel()
        for task in done:
            task.result()
        return " and ".join(name for name, task in zip(names, tasks, strict=True) if task in done)

    async def _await_confirmation(self, order, ctx):
        """If this is cancelled, `file` gets the confirmation. So it is booked once in either case."""
        found = await ctx.wait_for(Confirmation, match=lambda c: c.order == order.number, timeout=_PATIENCE)
        self.state.receipts += found.amount
        self.state.taken += 1

    @message_handler
    async def credit(self, credit: Credit, ctx: Context) -> Receipt:
        books, sender = self.state, str(ctx.sender)
        if credit.number is not None:
            if credit.number != (expected := books.heard.get(sender, 0)):
                self._note(ctx, "order", f"credit {credit.number} from {sender} came in place of {expected}")
            books.heard[sender] = credit.number + 1
        if credit.winner:
            if (first := books.winners.pop(sender, None)) is None:
                books.winners[sender] = credit.winner
            elif first != credit.winner:
                self._note(ctx, "race", f"{sender} named {first} as the winner, and then {credit.winner}")
        if credit.confirm is not None:
            await ctx.send(sender, Confirmation(order=credit.confirm, amount=credit.amount))
        books.turnover += credit.amount
        if credit.onward:
            account = f"account/{credit.onward[0]}"
            await ctx.send(account, self._numbered(account, credit.amount, credit.onward[1:]))
        else:
            books.balance += credit.amount
        return Receipt(amount=credit.amount)

    @event
    async def file(self, receipt: Receipt | Confirmation, ctx: Context) -> None:
        self.state.receipts += receipt.amount

    @rpc
    async def enquire(self, enquiry: Enquiry, ctx: Context) -> int:
        self.state.enquiries += 1
        return self.state.next_order

    def _numbered(self, to, amount, onward=(), **fields):
        number = self.state.sent.get(to, 0)
        self.state.sent[to] = number + 1
        return Credit(amount=amount, onward=onward, number=number, **fields)

    def _note(self, ctx, kind, what):
        note = f"{kind}: at {self.id}, {ctx.now():%T.%f}, {what}"
        self.state.disorder = [*self.state.disorder, note][:3]

    def _count(self, what):
        self.state.seen[what] = self.state.seen.get(what, 0) + 1


async def _split(amount: int, pause: float) -> int:
    await asyncio.sleep(pause)
    return random.randrange(amount)

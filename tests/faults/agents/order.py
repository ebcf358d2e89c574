"""An order's handler as it was, after a careless change, and with that change behind a patch."""

from pathlib import Path

from pydantic import BaseModel

from guild import Agent, event


class Place(BaseModel):
    ledger: Path


class Paid(BaseModel):
    pass


class Shipped(BaseModel):
    order: str


class Shipments(BaseModel):
    orders: list[str] = []


class Warehouse(Agent):
    state: Shipments

    @event
    async def ship(self, message: Shipped, ctx):
        self.state.orders.append(message.order)


async def write(ledger, line):
    with ledger.open("a") as file:
        file.write(f"{line}\n")


class Order(Agent):
    def screens(self, ctx):
        return False

    @event
    async def place(self, message: Place, ctx):
        await ctx.step("reserve", write, message.ledger, f"reserve {self.id.key}")
        if self.screens(ctx):
            await ctx.step("screen", write, message.ledger, f"screen {self.id.key}")
        await ctx.wait_for(Paid, timeout="3d")
        await ctx.step("pack", write, message.ledger, f"pack {self.id.key}")
        await ctx.send("warehouse", Shipped(order=self.id.key))


class CarelessOrder(Order):
    def screens(self, ctx):
        return True


class PatchedOrder(Order):
    def screens(self, ctx):
        return ctx.patched("screening")

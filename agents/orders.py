"""A workflow: reserve, charge, wait for the bank and ship, or undo whatever was begun.

Place -> order/<number> -> sales
              ^
   Settled or Declined, from the bank
"""

from order_services import Bank, Warehouse
from pydantic import BaseModel, PositiveInt

from guild import (
    Agent,
    BaseAgentProps,
    Context,
    Refused,
    Request,
    Retry,
    Seconds,
    StateMap,
    cron,
    event,
    query,
    resource,
)


class Place(BaseModel):
    item: str
    cents: PositiveInt


class Settled(BaseModel):
    charge: str


class Declined(BaseModel):
    charge: str


class Release(BaseModel):
    key: str


class Refund(BaseModel):
    key: str


class Recall(BaseModel):
    key: str


class Shipped(BaseModel):
    item: str
    cents: int


class OrderState(BaseModel):
    history: list[str] = []
    charge: str | None = None


class Status(Request[OrderState]):
    pass


class OrderProps(BaseAgentProps):
    retry: Retry
    undo_retry: Retry
    call_timeout: Seconds
    settle_within: Seconds


class Order(Agent):
    props: OrderProps
    state: OrderState
    bank: Bank = resource("bank")
    warehouse: Warehouse = resource("warehouse")
    signals = [Settled, Declined]

    # Each step has its own retries. One of the whole handler would also wait for the bank a second time.
    @event(retries=0)
    async def place(self, message: Place, ctx: Context) -> None:
        order, history = self.id.key, self.state.history
        retry, timeout = self.props.retry, self.props.call_timeout
        if history and history[-1] != "released":
            raise Refused(f"order {order} was placed before")
        history.append("placed")

        # The undo comes before its step, because a call that fails may still have acted.
        key = ctx.idempotency_key("reserve")
        await ctx.compensate(self.id, Release(key=key))
        await ctx.step(
            "reserve", self.warehouse.reserve, key, order, message.item, retry=retry, timeout=timeout
        )
        history.append("reserved")

        key = ctx.idempotency_key("charge")
        await ctx.compensate(self.id, Refund(key=key))
        charge = self.state.charge = await ctx.step(
            "charge", self.bank.charge, key, order, message.cents, retry=retry, timeout=timeout, limit="bank"
        )
        history.append("charged")

        answer = await ctx.wait_for(
            (Settled, Declined),
            match=lambda answer: answer.charge == charge,
            timeout=self.props.settle_within,
        )
        if isinstance(answer, Declined):
            raise Refused("the bank declined the charge")
        history.append("settled")

        key = ctx.idempotency_key("ship")
        await ctx.compensate(self.id, Recall(key=key))
        await ctx.step("ship", self.warehouse.ship, key, order, retry=retry, timeout=timeout)
        history.append("shipped")

        # Detached, or a cancel that came too late for the order could still stop this message.
        await ctx.send("sales", Shipped(item=message.item, cents=message.cents), detach=True)

    @event
    async def recall(self, message: Recall, ctx: Context) -> None:
        retry, timeout = self.props.undo_retry, self.props.call_timeout
        await ctx.step(
            "recall", self.warehouse.recall, message.key, self.id.key, retry=retry, timeout=timeout
        )
        self.state.history.append("recalled")

    @event
    async def refund(self, message: Refund, ctx: Context) -> None:
        retry, timeout = self.props.undo_retry, self.props.call_timeout
        await ctx.step(
            "refund", self.bank.refund, message.key, self.id.key, retry=retry, timeout=timeout, limit="bank"
        )
        self.state.history.append("refunded")

    @event
    async def release(self, message: Release, ctx: Context) -> None:
        retry, timeout = self.props.undo_retry, self.props.call_timeout
        await ctx.step(
            "release", self.warehouse.release, message.key, self.id.key, retry=retry, timeout=timeout
        )
        self.state.history.append("released")

    @query
    async def status(self, message: Status, ctx: Context) -> OrderState:
        return self.state


class Takings(BaseModel):
    orders: int = 0
    cents: int = 0


class Sold(Request[int]):
    item: str


class Sales(Agent):
    state: Takings  # Since the last report.
    sold: StateMap[str, int]  # By item, of which a shop can have millions.

    @event
    async def count(self, message: Shipped, ctx: Context) -> None:
        self.state.orders += 1
        self.state.cents += message.cents
        await self.sold.set(message.item, await self.sold.get(message.item, 0) + 1)

    @query
    async def how_many(self, message: Sold, ctx: Context) -> int:
        return await self.sold.get(message.item, 0)

    @cron("0 9 * * 1-5", tz="Europe/Berlin")
    async def report(self, ctx: Context) -> None:
        await ctx.publish("takings", self.state)
        self.state = Takings()

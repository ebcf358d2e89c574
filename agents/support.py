"""A support desk, as config/support.yaml puts it together.

    customer -> user_proxy -> triage -> orders
                                     -> billing -> refund/<order> -> asks the manager, then pays

An agent that takes a `ChatRequest` has one instance per user, so each customer has an `orders` and a
`billing` of their own, with their own state. That state goes when the customer asks to be forgotten.
What the shop must keep is therefore in `refund`, which is shared: what it owes, and what it has paid.
"""

import re
from typing import Literal

from pydantic import BaseModel, Field

from guild import (
    Agent,
    AgentId,
    AskTimeout,
    BaseAgentProps,
    Cancelled,
    ChatRequest,
    Context,
    Forwarded,
    Refused,
    Request,
    Seconds,
    event,
    query,
    rpc,
)

RefundStatus = Literal["pending", "paid", "declined"]


class Order(BaseModel):
    number: int
    item: str
    price: int = Field(description="In dollars")
    status: str

    def __str__(self) -> str:
        return f"Order {self.number}, {self.item} (${self.price}): {self.status}."


class OrderBook(BaseModel):
    """There is no shop behind this desk, so every customer starts with the same three orders."""

    orders: list[Order] = [
        Order(number=1001, item="kettle", price=40, status="delivered"),
        Order(number=1002, item="espresso machine", price=250, status="delivered"),
        Order(number=1003, item="coffee grinder", price=85, status="on its way"),
    ]


class ListOrders(BaseModel):
    pass


class FindOrder(BaseModel):
    number: int = Field(description="The order's number, such as 1001")


class GetBill(BaseModel):
    pass


class Bill(BaseModel):
    charged: int
    refunded: int
    refunds: dict[int, RefundStatus]


class RequestRefund(BaseModel):
    number: int = Field(description="The number of the order to pay back")


class PayBack(BaseModel):
    order: Order


class RefundRecord(BaseModel):
    status: RefundStatus | None = None
    receipt: str | None = None


class GetRefund(Request[RefundRecord]):
    pass


class RefundEnded(BaseModel):
    number: int
    status: RefundStatus
    news: str


class Payout(BaseModel):
    """Published on the topic `payouts`, once for each refund that was paid."""

    customer: str
    number: int
    amount: int
    receipt: str


class Triage(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str | Forwarded:
        if re.search(r"refund|money|bill|invoice|charge|\bpa(y|id)", message.text, re.IGNORECASE):
            return await ctx.forward("billing")
        if re.search(r"order|deliver|parcel|where|\d", message.text, re.IGNORECASE):
            return await ctx.forward("orders")
        return 'I can help with orders and bills. Try "my orders", "my bill" or "refund order 1002".'


class Orders(Agent):
    state: OrderBook

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        if number := order_number(message.text):
            try:
                return str(await self.find_order(FindOrder(number=number), ctx))
            except Refused as refusal:
                return refusal.reason
        lines = [f"- {order}\n" for order in (await self.list_orders(ListOrders(), ctx)).orders]
        for line in lines:
            await ctx.stream(line)  # Shown at once. Only the returned answer is kept.
        return "".join(lines).rstrip()

    @rpc
    async def list_orders(self, message: ListOrders, ctx: Context) -> OrderBook:
        """List all of the customer's orders, with their prices and delivery status."""
        check_customer(self, ctx)
        return self.state

    @rpc
    async def find_order(self, message: FindOrder, ctx: Context) -> Order:
        """Look up one of the customer's orders by its number."""
        check_customer(self, ctx)
        for order in self.state.orders:
            if order.number == message.number:
                return order
        raise Refused(f"You have no order {message.number}.")


class Refunds(BaseModel):
    """The refunds that the customer has asked for, unless they have been forgotten since."""

    by_order: dict[int, RefundStatus] = {}


class Billing(Agent):
    state: Refunds

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        if not re.search(r"refund|money back", message.text, re.IGNORECASE):
            bill = await self.get_bill(GetBill(), ctx)
            refunds = [
                f" The refund of order {number} is {status}." for number, status in bill.refunds.items()
            ]
            return f"You were charged ${bill.charged}, and got ${bill.refunded} back.{''.join(refunds)}"
        if not (number := order_number(message.text)):
            return 'Which order? Say, for example, "refund order 1001".'
        try:
            return await self.request_refund(RequestRefund(number=number), ctx)
        except Refused as refusal:
            return refusal.reason

    @rpc
    async def get_bill(self, message: GetBill, ctx: Context) -> Bill:
        """Say how many dollars the customer was charged and refunded, and how each refund stands."""
        check_customer(self, ctx)
        book = await ctx.ask(AgentId("orders", self.id.key), ListOrders(), expect=OrderBook)
        refunds = {
            order.number: status for order in book.orders if (status := await self.status(order.number, ctx))
        }
        return Bill(
            charged=sum(order.price for order in book.orders),
            refunded=sum(order.price for order in book.orders if refunds.get(order.number) == "paid"),
            refunds=refunds,
        )

    @rpc
    async def request_refund(self, message: RequestRefund, ctx: Context) -> str:
        """Start the refund of one of the customer's orders. They are told later how it ended."""
        check_customer(self, ctx)
        if status := await self.status(message.number, ctx):
            raise Refused(f"The refund of order {message.number} is already {status}.")
        order = await ctx.ask(AgentId("orders", self.id.key), FindOrder(number=message.number), expect=Order)
        self.state.by_order[order.number] = "pending"
        # An instance that waits handles nothing else, so the wait for the manager gets one of its own.
        # It is detached, so it goes on even if the customer cancels this turn.
        await ctx.send(f"refund/{self.id.key}/{order.number}", PayBack(order=order), detach=True)
        return f"I have started a refund of ${order.price} for the {order.item}, and will let you know."

    @event
    async def note_refund(self, message: RefundEnded, ctx: Context) -> None:
        if message.number in self.state.by_order:
            self.state.by_order[message.number] = message.status
            await ctx.tell_user(message.news, user_id=self.id.key)
        elif not self.state.by_order:
            ctx.delete_self()  # The customer was forgotten, and news for them would start a new history.

    async def status(self, number: int, ctx: Context) -> RefundStatus | None:
        if known := self.state.by_order.get(number):
            return known
        return (await ctx.ask(f"refund/{self.id.key}/{number}", GetRefund())).status


class RefundProps(BaseAgentProps):
    approver: str = "manager"
    approval_above: int = 100
    approval_timeout: Seconds = 3 * 24 * 3600


class Refund(Agent):
    """One instance per order, keyed `<customer>/<number>`. Any worker may die at any line of it."""

    props: RefundProps
    state: RefundRecord

    @query
    async def get(self, message: GetRefund, ctx: Context) -> RefundRecord:
        return self.state

    @event
    async def pay_back(self, message: PayBack, ctx: Context) -> None:
        customer, order = self.id.key.rpartition("/")[0], message.order
        if status := self.state.status:
            news = f"The refund of order {order.number} is already {status}."
        else:
            status, news = await self.settle(customer, order, ctx)
        self.state.status = status
        await ctx.send(
            AgentId("billing", customer), RefundEnded(number=order.number, status=status, news=news)
        )

    async def settle(self, customer: str, order: Order, ctx: Context) -> tuple[RefundStatus, str]:
        self.state.status = "pending"
        if order.price > self.props.approval_above and not await self.approved(customer, order, ctx):
            return "declined", f"Sorry, the refund for the {order.item} was not approved."
        receipt = await ctx.step("pay", self.pay, customer, order.price, ctx.idempotency_key("pay"))
        self.state.receipt = receipt
        payout = Payout(customer=customer, number=order.number, amount=order.price, receipt=receipt)
        await ctx.publish("payouts", payout)
        return "paid", f"Your ${order.price} for the {order.item} is on its way back to you."

    async def approved(self, customer: str, order: Order, ctx: Context) -> bool:
        try:
            return await ctx.ask_user(
                f"Refund ${order.price} to {customer} for order {order.number}, the {order.item}?",
                user_id=self.props.approver,
                expect=bool,
                timeout=self.props.approval_timeout,
            )
        except (AskTimeout, Cancelled):  # The second is raised if the approver is forgotten.
            return False

    async def pay(self, customer: str, amount: int, idempotency_key: str) -> str:
        """Call your payment service here, and return its receipt.

        A step that a crash cuts off runs again, with the same key. Pass it on, and the service pays once.
        """
        return f"re_{idempotency_key[:8]}"


def order_number(text: str) -> int | None:
    found = re.search(r"\b\d{3,9}\b", text)
    return int(found[0]) if found else None


def check_customer(agent: Agent, ctx: Context) -> None:
    """Another agent may name any instance. Only an operator's request, which has no user, may too."""
    if ctx.user_id not in (None, agent.id.key):
        raise Refused("That belongs to another customer.")

"""The repairs desk of config/assistant.yaml: a language model whose tools are its own methods."""

from pydantic import BaseModel
from support import FindOrder, Order

from guild import Context, LLMAgent, Refused, Usage, tool

WARRANTY_MONTHS = {"kettle": 12, "espresso machine": 24, "coffee grinder": 12}


class Record(BaseModel):
    tokens: int = 0


class Repairs(LLMAgent):
    state: Record

    @tool
    async def warranty_months(self, item: str) -> int:
        """Say for how many months the warranty of an item lasts, such as a kettle's."""
        if item not in WARRANTY_MONTHS:
            raise Refused(f"The shop sells only these: {', '.join(WARRANTY_MONTHS)}.")
        return WARRANTY_MONTHS[item]

    @tool(approval=["manager"])
    async def send_replacement(self, order_number: int, fault: str, ctx: Context) -> str:
        """Send the customer a new item in the place of a broken one."""
        order = await ctx.ask("orders", FindOrder(number=order_number), expect=Order)
        parcel = await ctx.step("ship", ship, order.item, ctx.idempotency_key("ship"))
        return f"A new {order.item} is on its way, in the parcel {parcel}."

    async def on_usage(self, usage: Usage, ctx: Context) -> None:
        self.state.tokens += usage.total_tokens


async def ship(item: str, idempotency_key: str) -> str:
    """Call your warehouse here. Give it the key, and it ships once."""
    return idempotency_key[:8].upper()

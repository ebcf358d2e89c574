"""Uses of Guild for `test_types.py`, which never runs them.

A wrong use has a `type: ignore` with the error that it must give. Strict mypy reports one that is not needed.
"""

from datetime import timedelta
from typing import Any, assert_type

from pydantic import BaseModel

from guild import (
    Agent,
    AgentId,
    BlockingGuild,
    Context,
    Guild,
    Request,
    Retry,
    StateMap,
    event,
    every,
    resource,
)


class Order(BaseModel):
    total: int = 0


class Status(Request[Order]):
    pass


class Notice(BaseModel):
    pass


class Shop(Agent):
    items: StateMap[str, Order]
    orders: list[Order] = resource("orders")

    @event(timeout="5m")
    async def requests(self, message: Order, ctx: Context) -> None:
        assert_type(await ctx.ask("order", Status()), Order)
        assert_type(await ctx.ask("order", Status(), expect=str), str)
        assert_type(await ctx.ask("order", message), Any)
        len(await ctx.ask("order", Status()))  # type: ignore[arg-type]

    @event
    async def steps(self, message: Notice, ctx: Context) -> None:
        async def charge(cents: int, note: str = "") -> bool:
            return True

        assert_type(await ctx.step("charge", charge, 5, retry=Retry(3, delay="1s"), timeout="20s"), bool)
        assert_type(await ctx.step("count", len, "text", limit=("bank", 7)), int)
        await ctx.step("charge", charge, "five")  # type: ignore[arg-type]
        await ctx.step("charge", charge)  # type: ignore[arg-type, call-arg]
        assert_type(await ctx.wait_for((Order, Notice)), Order | Notice)
        assert_type(await self.items.get("a"), Order | None)
        await self.items.set("a", 5)  # type: ignore[arg-type]

    @every("1h")
    async def durations(self, ctx: Context) -> None:
        await ctx.sleep("3d")
        await ctx.sleep(timedelta(days=3))
        await ctx.send("order", Order(), delay="1s")
        await ctx.wait_for(Order, timeout="3d")
        await ctx.sleep(None)  # type: ignore[arg-type]


async def clients(guild: Guild, blocking: BlockingGuild) -> None:
    assert_type(await guild.ask("order", Status(), timeout="5s"), Order)
    assert_type(blocking.ask("order", Status(), timeout="5s"), Order)
    assert_type(await guild.state("order", expect=Order), Order | None)
    assert_type(blocking.state("order", expect=Order), Order | None)
    assert_type(blocking.state("order"), dict[str, Any] | None)
    assert_type(await anext(guild.instances("order")), AgentId)
    assert_type(next(blocking.instances("order")), AgentId)

"""The guild that the services' doors are tried on."""

from datetime import date
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from guild import (
    Agent,
    AgentSpec,
    ChatRequest,
    Context,
    GuildBuilder,
    Refused,
    Request,
    UserProxyAgent,
    event,
    query,
    rpc,
)
from tests.support.gateways import bearer

HOOK_SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


class Line(BaseModel):
    sku: Annotated[str, Field(pattern=r"^\p{L}+$")]
    unit_count: int = Field(1, validation_alias="unitCount")


class Place(BaseModel):
    n: int
    lines: list[Line] = []
    due: date | None = None


class Settled(BaseModel):
    amount: int


class Status(Request["Book"]):
    pass


class Do(BaseModel):
    what: str

    @field_validator("what")
    @classmethod
    def not_shouted(cls, what):
        if what == "SHOUT":
            raise ValueError("lower your voice")
        return what


class Hold(BaseModel):
    pass


class Latest(BaseModel):
    wait: bool


class Book(BaseModel):
    placed: list[Place] = []
    settled: list[int] = []
    calls: int = 0
    conversation: str = ""


class Order(Agent):
    state: Book

    @event
    async def place(self, message: Place, ctx: Context) -> None:
        """Takes an order."""
        self.state.placed.append(message)

    @event
    async def settle(self, message: Settled, ctx: Context) -> None:
        self.state.settled.append(message.amount)

    @query
    async def status(self, message: Status, ctx: Context):
        return self.state

    @rpc
    async def do(self, message: Do, ctx: Context) -> str | int | None:
        self.state.calls += 1
        match message.what:
            case "refuse":
                raise Refused("Sold out")
            case "fail":
                raise KeyError("shelf")
            case "wait":
                await self.wait(ctx)
            case "nap":
                await ctx.sleep(1)
            case "text":
                return "héllo"
            case "nothing":
                return None
        return self.state.calls

    @rpc(busy="reject")
    async def hold(self, message: Hold, ctx: Context) -> None:
        await self.wait(ctx)

    @rpc(busy="supersede")
    async def latest(self, message: Latest, ctx: Context) -> None:
        if message.wait:
            await self.wait(ctx)

    async def wait(self, ctx):
        self.state.conversation = ctx.conversation_id
        await ctx.sleep(3600)


class Desk(Agent):
    scope = "thread"

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        if message.text.endswith("?"):
            return str(await ctx.ask_user(message.text, expect=bool))
        return f"{self.id.key}: {message.text}"


def shop(**gateway):
    builder = GuildBuilder("shop").set_settings(grace=1, retry_delay=0.01).set_gateway(**gateway)
    builder.add_agent_spec(AgentSpec(id="order", class_name=Order, topics=["fees.paid"], partitions=1))
    builder.add_agent_spec(AgentSpec(id="desk", class_name=Desk, partitions=1))
    proxy = AgentSpec(id="user_proxy", class_name=UserProxyAgent, properties={"default_target": "desk"})
    return builder.add_agent_spec(proxy).build_spec()


def service(*scopes, name="till"):
    return bearer(name, allow=scopes or ["agent:order", "topic:fees.*"])


async def book(guild, key="default"):
    await guild.wait_idle()
    return await guild.state(f"order/{key}", expect=Book) or Book()


async def waiting_conversation(guild, key):
    return (await guild.state(f"order/{key}") or {}).get("conversation")

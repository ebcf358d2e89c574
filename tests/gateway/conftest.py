from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from guild import Agent, ChatRequest, Context, Guild, Refused, ToolUse, UserChatResponse, UserProxyAgent, rpc
from tests.support.browser import browser  # noqa: F401
from tests.support.gateways import serving
from tests.support.guilds import spec_of


class Booking(BaseModel):
    name: str
    seats: int
    room: Literal["inside", "garden"]
    note: str | None = None


class Stop(BaseModel):
    city: str
    then: "Stop | None" = None


class Trip(BaseModel):
    budget: Decimal
    day: date
    leaves: datetime
    names: list[str]
    meals: list[Literal["breakfast", "lunch", "dinner"]]
    route: Stop
    bags: dict[str, int] = {}
    seat: int | Literal["any"] = "any"
    remark: str | None

    @field_validator("budget")
    @classmethod
    def _enough(cls, budget):
        if budget < 10:
            raise ValueError("that buys no ticket")
        return budget


class Notes(BaseModel):
    note: str = ""


class Desk(Agent):
    """Does what the first word says, and echoes anything else."""

    scope = "thread"
    state: Notes

    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str | UserChatResponse:
        verb, _, rest = message.text.partition(" ")
        match verb:
            case "stream" | "hang":
                for word in rest.split():
                    await ctx.stream(word)
                if verb == "hang":
                    await ctx.sleep(3600)
                return rest
            case "confirm":
                return f"You said {await ctx.ask_user(rest, expect=bool)}"
            case "book":
                return repr(await ctx.ask_user("Who is coming?", expect=Booking))
            case "plan":
                return (await ctx.ask_user("What is the plan?", expect=Trip)).model_dump_json()
            case "tool":
                await ctx.show(ToolUse(id="1", name="search", status="done"))
                return rest
            case "note":
                self.state.note += rest
                return f"Noted: {self.state.note}"
            case "refuse":
                raise Refused(rest)
            case "fail":
                raise RuntimeError("the database password is hunter2")
        return UserChatResponse(content=message.content)


class Named(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx: Context) -> str:
        return f"This is {self.id}"


@pytest.fixture(autouse=True)
def no_secret_from_outside(monkeypatch):
    monkeypatch.delenv("GUILD_JWT_SECRET", raising=False)


@pytest.fixture
def desk_spec():
    def build(settings=None, **more):
        return spec_of(
            settings={"grace": 1, **(settings or {})},
            user_proxy=(UserProxyAgent, {"properties": {"default_target": "desk"}}),
            desk=Desk,
            sales=(Named, {"user_facing": True, "name": "Sales", "description": "Sells"}),
            backoffice=Named,
            **more,
        )

    return build


@pytest.fixture
async def guild(desk_spec, redis_url):
    async with Guild.run(desk_spec(), redis_url) as running:
        yield running


@pytest.fixture
async def site(guild, redis_url):
    async with serving(guild.id, redis_url) as served:
        yield served


@pytest.fixture(params=["ws", "sse"])
def transport(request):
    """The name of the `Site` method that follows a user's events."""
    return request.param

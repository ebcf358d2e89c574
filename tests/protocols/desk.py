"""The guild behind the protocols' doors, and gateways that take over from each other."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import Literal

from pydantic import BaseModel

from guild import (
    Agent,
    ChatRequest,
    GuildBuilder,
    Refused,
    UserChatResponse,
    UserProxyAgent,
    query,
    rpc,
)
from tests.support.gateways import SECRET, serving
from tests.support.ports import Port
from tests.support.processes import GuildProcess

TRIP = ["Looking. ", "Found one. ", "Booked: True"]
"""What `trip` streams. It waits at its gate after the first piece, and asks after the second."""


class Booking(BaseModel):
    name: str
    seats: int
    room: Literal["inside", "garden"]
    note: str | None = None


class Order(BaseModel):
    text: str
    user_id: str = ""


class Peek(BaseModel):
    pass


class Secret(BaseModel):
    pass


class Seen(BaseModel):
    texts: list[str] = []


class Desk(Agent):
    """Does what the first word says, and echoes anything else."""

    state: Seen
    gates = defaultdict(asyncio.Event)
    stopped = []

    @rpc
    async def chat(self, message: ChatRequest, ctx):
        if message.text == "recall":
            return "|".join(entry.text for entry in message.history)
        return await self._do(message.text, ctx) or UserChatResponse(content=message.content)

    @rpc
    async def work(self, message: Order, ctx):
        """Do a piece of work."""
        return await self._do(message.text, ctx) or message

    @query
    async def peek(self, message: Peek, ctx) -> Seen:
        return self.state

    @rpc
    async def secret(self, message: Secret, ctx) -> str:
        return "not a tool"

    async def _do(self, text, ctx):
        self.state.texts.append(text)
        verb, _, rest = text.partition(" ")
        match verb:
            case "trip":
                await ctx.stream(TRIP[0])
                await ctx.step("gate", self._wait, rest)
                await ctx.stream(TRIP[1])
                last = f"Booked: {await ctx.ask_user('Book it?', expect=bool)}"
                await ctx.stream(last)
                return TRIP[0] + TRIP[1] + last
            case "book":
                return await ctx.ask_user("Who is coming?", expect=Booking)
            case "count":
                return repr(await ctx.ask_user("How many of each?", expect=dict[str, int]))
            case "both":
                return repr(await asyncio.gather(ctx.ask_user("First?"), ctx.ask_user("Second?")))
            case "approve":
                return f"Approved: {await ctx.ask_user('May they?', user_id=rest, expect=bool)}"
            case "draft":
                await ctx.stream("Thinking…")
                return "Done."
            case "flood":
                for _ in range(100):
                    await ctx.stream("x" * 200_000)
                await ctx.step("gate", self._wait, "flood")
            case "refuse":
                raise Refused(rest)
            case "fail":
                raise RuntimeError("the database password is hunter2")
        return None

    async def _wait(self, gate):
        try:
            if gate:
                await self.gates[gate].wait()
        except asyncio.CancelledError:
            self.stopped.append(gate)
            raise


class Sales(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx) -> str:
        return "This is sales."


def desk_spec(**settings):
    builder = GuildBuilder("desk").set_name("Front desk").set_description("Books things")
    builder.set_settings({"grace": 0.1, "retry_delay": 0.01, **settings})
    builder.set_gateway(mcp_tools=["desk.work", "desk.peek", "desk.chat"], a2a=True, ag_ui=True)
    for fields in (
        {"id": "proxy", "class_name": UserProxyAgent, "properties": {"default_target": "desk"}},
        {"id": "desk", "class_name": Desk, "scope": "thread"},
        {"id": "sales", "class_name": Sales, "user_facing": True, "description": "Sells"},
    ):
        builder.add_agent_spec(fields)
    return builder.build_spec()


class Gateways:
    """Stands in for a load balancer: `route` sends each request of a client to the newest gateway."""

    def __init__(self, guild_id, redis_url):
        self._guild = guild_id, redis_url
        self._running = AsyncExitStack()
        self.site = self.url = None

    async def replace(self, port=0, **limits):
        """Start a gateway that knows only the guild's id, and then stop the one before it."""
        before, self._running = self._running, AsyncExitStack()
        self.site = await self._running.enter_async_context(serving(*self._guild, port=port, limits=limits))
        self.url = self.site.url
        await before.aclose()

    async def restart(self):
        """For a client that cannot be routed."""
        await self.close()
        await self.replace(self.port)

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    async def start_process(self):
        """Like `replace`, with a process. The next `replace` kills it with SIGKILL."""
        await self.close()
        port = Port()
        self._running.callback(port.release)
        arguments = "gateway", self._guild[0], "--port", port.number, "--ready-timeout", "30s"
        process = GuildProcess(*arguments, url=self._guild[1], env={"GUILD_JWT_SECRET": SECRET})
        self._running.enter_context(process)
        await asyncio.to_thread(process.wait_for_log, "The gateway is listening")
        self.url = f"http://127.0.0.1:{port.number}"

    async def route(self, request):
        request.url = request.url.copy_with(port=self.port)

    async def close(self):
        await self._running.aclose()

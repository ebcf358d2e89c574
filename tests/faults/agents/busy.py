"""Agents that use everything which leaves something in Redis, and a client that dies in mid-ask."""

import asyncio
import gc
import os
import signal
import sys

from pydantic import BaseModel

from guild import Agent, ChatRequest, Dialogue, Edge, Guild, Node, Refused, event, rpc


class Errand(BaseModel):
    pass


class Hello(BaseModel):
    pass


class Bye(BaseModel):
    pass


class Trash(BaseModel):
    pass


class Weigh(BaseModel):
    pass


greeted, parted = Node("greeted"), Node("parted")
greeting = Dialogue(
    "greeting", "1.0", edges=[Edge("hello", None, greeted), Edge("bye", greeted, parted, by="responder")]
).bind("greeting", hello=Hello, bye=Bye)


class Busy(Agent):
    scope = "shared"

    @rpc
    async def errand(self, message: Errand, ctx) -> str:
        await ctx.publish("errands", message)
        await ctx.send("busy/bin", Trash(), delay=0.001)
        await ctx.step("think", asyncio.sleep, 0)
        await ctx.start_dialogue(greeting, f"busy/friend of {self.id.key}", Hello())
        return await ctx.ask(f"busy/aide of {self.id.key}", Bye())

    @rpc
    async def answer(self, message: Bye | ChatRequest, ctx) -> str:
        await ctx.stream("done")
        return "done"

    @greeting.on("hello")
    async def hello(self, message: Hello, ctx):
        await ctx.dialogue.send(Bye())

    @event
    async def bin(self, message: Trash, ctx):
        raise Refused("no thanks")

    @rpc
    async def weigh(self, message: Weigh, ctx) -> int:
        gc.collect()
        return len(gc.get_objects())


async def die_in_mid_ask(file):
    async with Guild.connect(file) as guild:
        asks = [asyncio.create_task(guild.ask(f"busy/{n % 2}", Errand())) for n in range(20)]
        await asks[0]
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(die_in_mid_ask(sys.argv[1]))

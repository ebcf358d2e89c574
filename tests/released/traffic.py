"""A guild that counts, and a client that keeps it busy.

    python -m tests.released.traffic URL NAME STOP_FILE

Both run on the released code and on this checkout's. The client prints how many rounds it made.
"""

import asyncio
import sys
from pathlib import Path

from pydantic import BaseModel

import guild
from guild import Agent, ChatRequest, Guild, event, rpc

KEYS = 24
CODE = str(Path(guild.__file__).parents[1])

FILE = """
id: mixed
settings: {lease: 2s, partitions: 4}
agents:
  - {id: front, class_name: tests.released.traffic.Front}
  - {id: back, class_name: tests.released.traffic.Back}
  - {id: audit, class_name: tests.released.traffic.Audit, topics: [counted]}
  - {id: chat, class_name: tests.released.traffic.Chat}
  - {id: proxy, class_name: guild.UserProxyAgent, properties: {default_target: chat}}
"""


class Numbered(BaseModel):
    client: str
    number: int


class Tally(BaseModel):
    counts: dict[str, int] = {}
    out_of_order: int = 0
    served_by: str = ""

    def count(self, message):
        self.out_of_order += message.number != self.counts.get(message.client, 0)
        self.counts[message.client] = self.counts.get(message.client, 0) + 1
        self.served_by = CODE
        return self.counts[message.client]


class Front(Agent):
    """It waits in several calls for each message, so a partition that moves has waiting handlers."""

    state: Tally

    @event
    async def take(self, message: Numbered, ctx):
        number = await ctx.step("look up", lambda: message.number)
        assert await ctx.ask(f"back/{self.id.key}", message, timeout=120) == number + 1
        await ctx.publish(f"counted/{self.id.key}", message)
        await ctx.sleep(0.05)
        self.state.count(message)

    @rpc
    async def report(self, message: Tally, ctx) -> Tally:
        return self.state


class Back(Agent):
    state: Tally

    @rpc
    async def take(self, message: Numbered, ctx) -> int:
        return self.state.count(message)


class Audit(Agent):
    state: Tally

    @event
    async def take(self, message: Numbered, ctx):
        self.state.count(message)


class Chat(Agent):
    state: Tally

    @rpc
    async def chat(self, message: ChatRequest, ctx) -> str:
        return str(self.state.count(Numbered(client=message.user_id, number=int(message.text))))


async def keep_busy(url, name, stopped):
    async def visit(key):
        await client.send(f"front/{key}", Numbered(client=name, number=rounds))
        tally = await client.ask(f"front/{key}", Tally(), expect=Tally, timeout=120)
        assert tally.counts[name] == rounds + 1, tally

    rounds = 0
    async with Guild.connect("mixed", url) as client:
        while not stopped():
            answer, *_ = await asyncio.gather(client.user(name).ask(str(rounds)), *map(visit, range(KEYS)))
            rounds += 1
            assert answer.text == str(rounds), answer
    return rounds


if __name__ == "__main__":
    url, name, stop_file = sys.argv[1:]
    print(asyncio.run(keep_busy(url, name, Path(stop_file).exists)))

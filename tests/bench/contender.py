"""Guild's agents and clients: `python -m tests.bench.contender ROLE URL FILE [ARGUMENTS]`.

The release's worker imports this too, so an agent that needs a newer feature goes in a file of its own.
"""

import asyncio
import sys
import time
from functools import cache

import uvloop
from pydantic import BaseModel

from guild import Agent, ChatRequest, Guild, event, rpc
from tests.bench.workload import (
    KEYS,
    STEPS,
    Order,
    Receipt,
    double,
    order,
    receipt_for,
    time_asks,
    time_calls,
    time_workflows,
)


@cache
def note_start():
    """Tells the rig, once, how much CPU time the worker used before its first message."""
    print(time.process_time(), flush=True)


class Tally(BaseModel):
    count: int = 0
    total: int = 0


class Relay(Agent):
    state: Tally

    @event
    async def relay(self, message: Order, ctx):
        note_start()
        self.state.count += 1
        self.state.total += message.number
        await ctx.publish("out", message)


class Sleeper(Relay):
    @event
    async def relay(self, message: Order, ctx):
        note_start()
        await asyncio.sleep(0.1)
        await super().relay(message, ctx)


class Stepper(Relay):
    @event
    async def relay(self, message: Order, ctx):
        note_start()
        for name in STEPS:
            assert await ctx.step(name, double, message.number) == 2 * message.number
        await super().relay(message, ctx)


class Passer(Agent):
    """Sends each order on to the ledger of its own key, which is in its own shard."""

    state: Tally
    stride = 0

    @event
    async def relay(self, message: Order, ctx):
        note_start()
        self.state.count += 1
        self.state.total += message.number
        await ctx.send(f"ledger/{(message.number + self.stride) % KEYS}", message)


class Crosser(Passer):
    """Sends to the ledger of the next key, which is in any shard."""

    stride = 1


class Ledger(Agent):
    state: Tally

    @event
    async def enter(self, message: Order, ctx):
        self.state.count += 1
        self.state.total += message.number


class Fulfiller(Agent):
    @rpc
    async def fulfil(self, message: Order, ctx) -> Receipt:
        total = message.number
        for name in STEPS:
            total = await ctx.step(name, double, total)
        return Receipt(number=message.number, total=total)


class Clerk(Agent):
    @rpc
    async def answer(self, message: Order, ctx) -> Receipt:
        return receipt_for(message)


class Chatter(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx) -> str:
        return f"{len(message.history)} {message.text}"


async def fill(guild, count, keys, part, parts):
    """Sends one part of a backlog."""
    count, keys = int(count), int(keys)

    async def lane(first):
        for number in range(first, count, KEYS):
            await guild.send(f"main/{number % keys}", order(number))

    await asyncio.gather(*map(lane, range(int(part), KEYS, int(parts))))


async def ask(guild, in_flight, seconds):
    await time_asks(
        lambda lane, message: guild.ask(f"main/{lane}", message, expect=Receipt), in_flight, seconds
    )


async def ask_each(guild, agents, seconds):
    """One ask at a time, of each agent in turn. All have been asked before the clock starts."""
    addresses = ["main/0", *(f"other{n}/0" for n in range(int(agents) - 1))]

    def ask_next(_, message):
        return guild.ask(addresses[message.number % len(addresses)], message, expect=Receipt)

    await time_asks(ask_next, 1, seconds, warm_up=max(len(addresses), 200))


async def run_workflows(guild, seconds):
    """Each has an instance of its own, as each has an id of its own at the peers."""
    await time_workflows(
        lambda message: guild.ask(f"main/{message.number}", message, expect=Receipt), seconds
    )


async def chat(guild, seconds):
    users = [guild.user(f"user-{number}") for number in range(KEYS)]
    for _ in range(5):
        await asyncio.gather(*(user.ask("w" * 200) for user in users))

    async def turn(lane, number):
        text = f"{number:<200}"
        assert (await users[lane].ask(text)).text == f"10 {text}"

    await time_calls(turn, KEYS, float(seconds), warm_up=0)


async def take_turns(guild, each, users):
    async def lane(user):
        for number in range(int(each)):
            text = f"{number:<200}"
            assert (await user.ask(text)).text.endswith(text)

    await asyncio.gather(*(lane(guild.user(f"user-{number}")) for number in range(int(users))))


async def main(role, url, file, *arguments):
    async with Guild.connect(file, url) as guild:
        await globals()[role](guild, *arguments)


if __name__ == "__main__":
    from tests.bench import contender  # So that the workers' classes and these are the same.

    uvloop.run(contender.main(*sys.argv[1:]))

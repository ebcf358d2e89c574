"""Guild's agents and clients: `python -m tests.bench.contender ROLE URL FILE [ARGUMENTS]`."""

import asyncio
import sys

import uvloop
from pydantic import BaseModel

from guild import Agent, ChatRequest, Guild, event, rpc
from tests.bench.workload import KEYS, Order, Receipt, order, receipt_for, time_asks, time_calls


class Tally(BaseModel):
    count: int = 0
    total: int = 0


class Relay(Agent):
    state: Tally

    @event
    async def relay(self, message: Order, ctx):
        self.state.count += 1
        self.state.total += message.number
        await ctx.publish("out", message)


class Sleeper(Relay):
    @event
    async def relay(self, message: Order, ctx):
        await asyncio.sleep(0.1)
        await super().relay(message, ctx)


async def double(number: int) -> int:
    return 2 * number


class Stepper(Relay):
    @event
    async def relay(self, message: Order, ctx):
        for name in ("reserve", "charge", "ship"):
            assert await ctx.step(name, double, message.number) == 2 * message.number
        await super().relay(message, ctx)


class Clerk(Agent):
    @rpc
    async def answer(self, message: Order, ctx) -> Receipt:
        return receipt_for(message)


class Chatter(Agent):
    @rpc
    async def chat(self, message: ChatRequest, ctx) -> str:
        return f"{len(message.history)} {message.text}"


async def fill(guild, count, keys):
    count, keys = int(count), int(keys)

    async def lane(first):
        for number in range(first, count, KEYS):
            await guild.send(f"main/{number % keys}", order(number))

    await asyncio.gather(*map(lane, range(KEYS)))


async def ask(guild, in_flight, seconds):
    await time_asks(
        lambda lane, message: guild.ask(f"main/{lane}", message, expect=Receipt), in_flight, seconds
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

"""What every contender handles, and how a client is timed. It imports none of them."""

import asyncio
import json
import statistics
import time

from pydantic import BaseModel

KEYS = 1000
BATCH = 500
STEPS = ("reserve", "charge", "ship")
WORKFLOWS_IN_FLIGHT = 64


class Order(BaseModel):
    number: int
    customer: str
    sku: str
    quantity: int
    price: float
    note: str


class Receipt(BaseModel):
    number: int
    total: float


def order(number):
    """About 200 bytes as JSON."""
    return Order(
        number=number,
        customer=f"customer-{number % KEYS}",
        sku="SKU-000123",
        quantity=2,
        price=9.5,
        note="n" * 100,
    )


def receipt_for(message):
    return Receipt(number=message.number, total=message.quantity * message.price)


async def double(number: int) -> int:
    """What each step does."""
    return 2 * number


async def time_calls(call, in_flight, seconds, warm_up=200):
    """Keep `in_flight` calls of `call(lane, number)` going, and print their rate and median time."""
    numbers, times = iter(range(10**9)), []

    async def lane(index, go_on):
        while go_on():
            started = time.perf_counter()
            await call(index, next(numbers))
            times.append(time.perf_counter() - started)

    await asyncio.gather(*(lane(index, lambda: len(times) < warm_up) for index in range(in_flight)))
    times.clear()
    started = time.perf_counter()
    await asyncio.gather(
        *(lane(index, lambda: time.perf_counter() < started + seconds) for index in range(in_flight))
    )
    rate = len(times) / (time.perf_counter() - started)
    print(json.dumps({"rate": rate, "ms": statistics.median(times) * 1000}), flush=True)


async def time_asks(ask, in_flight, seconds, warm_up=200):
    """`ask(lane, order)` gives the receipt, which is checked."""

    async def checked(lane, number):
        answer = await ask(lane, order(number))
        assert (answer.number, answer.total) == (number, 19), answer

    await time_calls(checked, int(in_flight), float(seconds), warm_up)


async def time_workflows(run, seconds):
    """`run(order)` starts a workflow and gives its receipt, whose total has been through every step."""

    async def checked(_, number):
        answer = await run(order(number))
        assert (answer.number, answer.total) == (number, number * 2 ** len(STEPS)), answer

    await time_calls(checked, WORKFLOWS_IN_FLIGHT, float(seconds), warm_up=1)  # One for each lane.

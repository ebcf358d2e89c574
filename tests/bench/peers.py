"""The peers' processes: `python -m tests.bench.peers ROLE URL [ARGUMENTS]`, in the peers' environment."""

import asyncio
import sys

import uvloop
from redis.asyncio import Redis

from tests.bench.workload import BATCH, Order, Receipt, order, receipt_for, time_asks


def faststream_broker(url):
    from faststream.redis import RedisBroker

    return RedisBroker(url, logger=None, max_connections=1000)


async def faststream_fill(url, count):
    async with faststream_broker(url) as broker, Redis.from_url(url) as redis:
        await redis.xgroup_create("in", "group", mkstream=True)
        async with redis.pipeline(transaction=False) as pipeline:
            for number in range(int(count)):
                await broker.publish(order(number), stream="in", pipeline=pipeline)
            await pipeline.execute()


async def faststream_serve(url, mode):
    from faststream.redis import Pipeline, StreamSub

    broker = faststream_broker(url)
    reading = {"batch": True, "max_records": BATCH} if mode == "batch" else {"max_records": 256}
    subscribe = broker.subscriber(stream=StreamSub("in", group="group", consumer="one", **reading))

    async def relay(message: Order) -> None:
        await broker.publish(message, stream="out")

    async def batch(messages: list[Order], pipeline: Pipeline) -> None:
        for message in messages:
            await broker.publish(message, stream="out", pipeline=pipeline)
        await pipeline.execute()

    async def answer(message: Order) -> Receipt:
        return receipt_for(message)

    subscribe({"relay": relay, "batch": batch, "answer": answer}[mode])
    await broker.start()
    print("ready", flush=True)
    await asyncio.Event().wait()


async def faststream_ask(url, in_flight, seconds):
    async with faststream_broker(url) as broker:

        async def ask(_, message):
            return Receipt.model_validate_json((await broker.request(message, stream="in")).body)

        await time_asks(ask, in_flight, seconds)


async def floor_fill(url, count):
    async with Redis.from_url(url) as redis, redis.pipeline(transaction=False) as pipeline:
        pipeline.xgroup_create("in", "group", mkstream=True)
        for number in range(int(count)):
            pipeline.xadd("in", {"m": order(number).model_dump_json()})
        await pipeline.execute()


async def floor_serve(url, mode):
    async with Redis.from_url(url, protocol=2, socket_timeout=None) as redis:
        if mode != "relay":
            await redis.xgroup_create("in", "group", mkstream=True)
        print("ready", flush=True)
        while True:
            for _, entries in await redis.xreadgroup("group", "one", {"in": ">"}, count=256, block=1000):
                pipeline = redis.pipeline(transaction=False)
                for _, fields in entries:
                    message = Order.model_validate_json(fields[b"m"])
                    result = message if mode == "relay" else receipt_for(message)
                    pipeline.xadd("out", {"m": result.model_dump_json()})
                pipeline.xack("in", "group", *(entry_id for entry_id, _ in entries))
                await pipeline.execute()


async def floor_ask(url, in_flight, seconds):
    """One at a time only."""
    async with Redis.from_url(url, protocol=2, socket_timeout=None) as redis:
        cursor = "0"

        async def ask(_, message):
            nonlocal cursor
            await redis.xadd("in", {"m": message.model_dump_json()})
            ((_, ((cursor, fields),)),) = await redis.xread({"out": cursor}, block=0)
            return Receipt.model_validate_json(fields[b"m"])

        await time_asks(ask, in_flight, seconds)


async def autogen_ask(_, in_flight, seconds):
    from autogen_core import AgentId, MessageContext, RoutedAgent, SingleThreadedAgentRuntime, rpc

    class Clerk(RoutedAgent):
        @rpc
        async def answer(self, message: Order, ctx: MessageContext) -> Receipt:
            return receipt_for(message)

    runtime = SingleThreadedAgentRuntime()
    await Clerk.register(runtime, "clerk", lambda: Clerk("Answers orders"))
    runtime.start()
    await time_asks(
        lambda lane, message: runtime.send_message(message, AgentId("clerk", str(lane))), in_flight, seconds
    )
    await runtime.stop()


if __name__ == "__main__":
    uvloop.run(globals()[sys.argv[1]](*sys.argv[2:]))

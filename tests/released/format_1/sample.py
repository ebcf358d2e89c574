"""Writes `sample.json` with the released code, and loads it into Redis.

The file stands for data that users already have, so only the code of 92e15f7 may write it. A new storage
format gets a folder of its own, and this one goes on being loaded. This command made it:

    make released && cd .tools/92e15f7
    PYTHONPATH=../.. ../../.venv/bin/python -m tests.released.format_1.sample
"""

import asyncio
import json
from pathlib import Path

from guild import Guild
from tests.released.format_1 import outside, script
from tests.released.format_1.agents import LIFETIME, Claim, Deposit, Want
from tests.released.format_1.waits import NAP
from tests.support.release import require_released_code
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

SAMPLE = Path(__file__).with_name("sample.json")


async def live(url):
    async with outside.fresh() as model:
        async with Guild.run(script.FILE, url) as guild:
            await guild.send("account/alice", Deposit(amount=10), idempotency_key="first")
            await guild.user("alice").ask("hello")
            await guild.user("carol").send("ask me")
            await guild.user("carol").send("next")
            await guild.send("refund/order-7", Claim(amount=30))
            await guild.send("trader/buyer", Want())
            await guild.send("account/dave", Deposit(amount=-1))
            await eventually(guild.dead_letters)
            await script.begin(guild, model)
        async with Guild.connect(script.FILE, url) as guild:
            for amount in (20, 30):
                await guild.send("account/alice", Deposit(amount=amount))
            await guild.send("account/alice", Deposit(amount=99), delay=LIFETIME)
            await guild.send("account/bob", Deposit(amount=5), delay=0.001)
            await guild.send("account/bob", Deposit(amount=6), delay=NAP)


def dump(redis):
    read = {
        "string": redis.get,
        "hash": redis.hgetall,
        "set": lambda key: sorted(redis.smembers(key)),
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: {
            member: int(score) for member, score in redis.zrange(key, 0, -1, withscores=True)
        },
        "stream": lambda key: dict(redis.xrange(key)),
    }
    kinds = {key: redis.type(key) for key in sorted(redis.keys()) if ":nudge:" not in key}
    return {key: {kind: value} for key, kind in kinds.items() if (value := read[kind](key))}


def load(redis):
    write = {
        "string": redis.set,
        "hash": lambda key, fields: redis.hset(key, mapping=fields),
        "set": lambda key, members: redis.sadd(key, *members),
        "list": lambda key, items: redis.rpush(key, *items),
        "zset": redis.zadd,
        "stream": lambda key, entries: [redis.xadd(key, fields, id) for id, fields in entries.items()],
    }
    for key, stored in json.loads(SAMPLE.read_text()).items():
        ((kind, value),) = stored.items()
        write[kind](key, value)


if __name__ == "__main__":
    require_released_code()
    with RedisServer() as server, server.client(decode_responses=True) as redis:
        asyncio.run(live(server.url))
        SAMPLE.write_text(json.dumps(dump(redis), indent=1) + "\n")

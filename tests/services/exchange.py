"""Two guilds on two servers count to each other through `RemoteAgent`, while their processes are killed.

The numbers go out in rounds. In each, once some have arrived, one process gets SIGKILL and is started again.
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, redirect_stderr
from io import StringIO
from itertools import cycle, pairwise
from pathlib import Path

from guild import Guild, Unavailable
from tests.services.peers import Number, is_asked
from tests.support.gateways import SECRET, token_for
from tests.support.ports import HOST, Port
from tests.support.processes import Processes
from tests.support.servers import RedisServer
from tests.support.waiting import eventually

KEYS = [f"k{number}" for number in range(10)]
PATIENCE = 120


class Side:
    def __init__(self, name, exits):
        self.name = name
        self.port = Port()
        exits.callback(self.port.release)
        self.server = exits.enter_context(RedisServer(appendonly="yes", appendfsync="always"))
        self.file = Path(exits.enter_context(tempfile.TemporaryDirectory()), "guild.json")
        self.processes = exits.enter_context(Processes())
        self.running = {}

    def write_file(self, other):
        peer = {"url": f"http://{HOST}:{other.port.number}", "agent": "tally", "token_env": "PEER_TOKEN"}
        agents = [
            {"id": "origin", "class_name": "tests.services.peers.Origin"},
            {"id": "tally", "class_name": "tests.services.peers.Tally"},
            {"id": "peer", "class_name": "guild.RemoteAgent", "properties": peer},
        ]
        settings = {"lease": 2, "retry_max_delay": 0.5, "partitions": 2}
        self.file.write_text(json.dumps({"id": self.name, "settings": settings, "agents": agents}))

    def start(self, part):
        token = token_for(self.name, allow=["agent:tally"], ttl="1d")
        env = {"GUILD_JWT_SECRET": SECRET, "PEER_TOKEN": token, "GUILD_GATEWAY_RATE": 10_000}
        arguments = ("--port", self.port.number) if part == "gateway" else ()
        self.running[part] = self.processes.start(part, self.file, *arguments, url=self.server.url, env=env)

    def kill_and_start(self, part):
        if part == "redis":
            self.server.kill()
            self.server.start()
        else:
            self.running[part].kill()
            self.start(part)

    async def seen(self, agent):
        states = await asyncio.gather(*(self.guild.state(f"{agent}/{key}") for key in KEYS))
        return [state["seen"] if state else [] for state in states]


async def exchange(messages, kills, parts=("worker", "gateway"), seed=1):
    """Counts what arrived, and what went wrong."""
    per_key, found = messages // (2 * len(KEYS)), Counter()
    async with AsyncExitStack() as exits:
        sides = [Side("east", exits), Side("west", exits)]
        for side, other in zip(sides, reversed(sides), strict=True):
            side.write_file(other)
            side.start("worker")
            side.start("gateway")
        for side in sides:
            side.guild = await exits.enter_async_context(Guild.connect(side.file, side.server.url))

        async def count(agent):
            return sum([len(numbers) for side in sides for numbers in await side.seen(agent)])

        async def until(agent, wanted):
            async def reached():
                return await count(agent) >= wanted

            await eventually(reached, PATIENCE, ignoring=Unavailable, interval=0.05)

        victims = [(side, part) for side in sides for part in parts]
        random.Random(seed).shuffle(victims)
        rounds = pairwise(per_key * number // kills for number in range(kills + 1))
        for (first, end), (victim, part) in zip(rounds, cycle(victims)):
            numbers = [(side, key, n) for n in range(first, end) for key in KEYS for side in sides]
            await asyncio.gather(*(side.guild.send(f"origin/{key}", Number(n=n)) for side, key, n in numbers))
            await until("tally", 2 * len(KEYS) * first + len(numbers) // 5)
            found["kills"] += 1
            found["kills with messages under way"] += await count("tally") < 2 * len(KEYS) * end
            victim.kill_and_start(part)

        asked = [n for n in range(per_key) if is_asked(n)]
        await until("tally", 2 * len(KEYS) * per_key)
        await until("origin", 2 * len(KEYS) * len(asked))
        for side in sides * 2:  # A late repeat would have shown by the time that both are idle.
            await side.guild.wait_idle(PATIENCE)
        for side in sides:
            found["dead letters"] += len(await side.guild.dead_letters())
            found["wrong answers"] += sum(answers != asked for answers in await side.seen("origin"))
            for seen in await side.seen("tally"):
                found["arrived"] += len(seen)
                found["lost"] += len(set(range(per_key)) - set(seen))
                found["doubled"] += len(seen) - len(set(seen))
                found["out of order"] += sum(a > b for a, b in pairwise(seen))
    return found


def is_whole(found):
    return not any(
        found[name] for name in ("lost", "doubled", "out of order", "wrong answers", "dead letters")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=18)
    parser.add_argument("--seed", type=int, default=1)
    options, logs, result = parser.parse_args(), StringIO(), None
    try:
        with redirect_stderr(logs):
            parts = ("worker", "gateway", "redis")
            result = asyncio.run(exchange(options.messages, options.kills, parts, options.seed))
    finally:
        if result is None or not is_whole(result):
            print(logs.getvalue())
    print(", ".join(f"{name}: {number}" for name, number in result.items()))
    raise SystemExit(not is_whole(result))

import asyncio
import random

import pytest

from guild import Guild
from tests.faults.agents.relay import Numbered
from tests.support.processes import Processes
from tests.support.waiting import eventually

KEYS, EACH, KILLS = 20, 1000, 8

FILE = """
id: relay
settings: {lease: 1s}
agents:
  - {id: first, class_name: tests.faults.agents.relay.First}
  - {id: last, class_name: tests.faults.agents.relay.Last}
"""


@pytest.mark.timeout(300)
async def test_killing_workers_at_random_loses_nothing_doubles_nothing_and_keeps_order(
    redis_url, redis_server, tmp_path
):
    file, chance, share = tmp_path / "relay.yaml", random.Random(7), EACH // KILLS
    file.write_text(FILE)

    def handled():
        return int(redis_server.call("HGET", "guild:{relay}:counts", "first:ok") or 0)

    async def send(numbers):
        await asyncio.gather(
            *(guild.send(f"first/{key}", Numbered(number=n)) for n in numbers for key in range(KEYS))
        )

    with Processes() as processes:
        async with Guild.connect(file, redis_url) as guild:
            workers, caught_in_mid_work = (
                await asyncio.to_thread(processes.workers, 2, file, url=redis_url),
                0,
            )
            for kill in range(KILLS):
                sending = asyncio.ensure_future(send(range(kill * share, (kill + 1) * share)))
                moment = int((kill + chance.uniform(0.01, 0.4)) * share * KEYS)
                await eventually(lambda moment=moment: handled() >= moment, 60, interval=0.001)
                workers.pop(chance.randrange(2)).kill()
                caught_in_mid_work += handled() < (kill + 1) * share * KEYS
                workers.append(await processes.worker(file, url=redis_url, ready=False).ready())
                await sending
            await guild.wait_idle(120)

            exact = {"count": EACH, "total": sum(range(EACH)), "out_of_order": 0}
            for agent in ("first", "last"):
                assert [await guild.state(f"{agent}/{key}") for key in range(KEYS)] == [exact] * KEYS
            assert await guild.dead_letters() == []
            assert caught_in_mid_work

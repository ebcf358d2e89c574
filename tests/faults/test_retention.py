"""Many times the retention limits pass through a guild, and nothing keeps growing."""

import asyncio
import signal
import sys

from guild import Guild
from tests.faults.agents import busy as busy_agents
from tests.faults.agents.busy import Errand, Weigh
from tests.faults.scenes import PATIENCE
from tests.support.processes import GuildProcess, environment
from tests.support.waiting import eventually

FILE = """
id: test
settings:
  partitions: 1
  max_instances: 10
  handled_log_length: 20
  topic_log_length: 20
  user_events_length: 20
  transcript_length: 20
  dead_letter_ttl: 200ms
  idempotency_ttl: 200ms
  cancel_ttl: 200ms
  piece_ttl: 200ms
  dialogue_idle: 200ms
agents:
  - {id: busy, class_name: tests.faults.agents.busy.Busy}
  - {id: proxy, class_name: guild.UserProxyAgent, properties: {default_target: busy}}
"""
ROUNDS, ERRANDS = 3, 150
PREFIX = "guild:{test}:"
SHORT_LIVED = ("outcomes", "writer", "nudge")
"""What a process leaves if it is killed. These expire within minutes, which is too long to wait for."""
PASSING = ("once", "kept", "pieces", "session", "moves", "journal", "progress", "cancelled", "waiting")
BELLS = ("signals", "news")


async def test_keys_and_memory_level_off(redis_url, redis_server, tmp_path):
    (file := tmp_path / "busy.yaml").write_text(FILE)

    async def one_round(turn):
        async with Guild.connect(file, redis_url) as client:

            async def errand(name):
                await client.ask(f"busy/{name}", Errand(), idempotency_key=name, timeout=PATIENCE)
                await client.user("alice").ask("hello")

            await asyncio.gather(*(errand(f"{turn}.{n}") for n in range(ERRANDS)))
            for n in range(3 * ERRANDS):
                await client.cancel(f"{turn}.{n}")
        doomed = await asyncio.create_subprocess_exec(
            sys.executable, "-m", busy_agents.__name__, file, env=environment({"GUILD_URL": redis_url})
        )
        assert await doomed.wait() == -signal.SIGKILL

    def lasting_keys():
        """Their sizes in bytes, once all that is due to expire has."""
        sizes = {}
        for key in redis.scan_iter(count=10_000):
            name = key.removeprefix(PREFIX)
            kind = name.partition(":")[0]
            assert kind not in PASSING
            if kind in SHORT_LIVED:
                assert -1 != redis.ttl(key) <= 300
            elif kind in BELLS:
                assert redis.xlen(key) <= 1100
            else:
                sizes[name] = redis.memory_usage(key, samples=0) or 0
        assert redis.xlen(PREFIX + "dead") == 0
        assert redis.zcard(PREFIX + "timers") == redis.hlen(PREFIX + "timer-data") == 1  # Alice's history.
        return sizes

    with GuildProcess.worker(file, url=redis_url), redis_server.client(decode_responses=True) as redis:
        async with Guild.connect(file, redis_url) as guild:
            keys, objects = [], []
            for turn in range(ROUNDS):
                await one_round(turn)
                await guild.wait_idle(PATIENCE)
                keys.append(await eventually(lasting_keys, PATIENCE, interval=0.05))
                objects.append(await guild.ask("busy", Weigh()))

    assert keys[-1].keys() == keys[0].keys()
    # To keep one log entry, or one object, for each errand would be to exceed these.
    errands = (ROUNDS - 1) * ERRANDS
    assert sum(keys[-1].values()) - sum(keys[0].values()) < 100 * errands
    assert objects[-1] - objects[0] < errands / 2

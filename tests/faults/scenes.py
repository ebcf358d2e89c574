"""What the fault tests share: a load whose outcome is exact, and views of a guild's insides."""

import asyncio
from itertools import count

from guild import SendUncertain
from guild.core.ids import partition_of
from guild.streams.scripts import script_command
from tests.faults.agents.relay import First, Last, Numbered
from tests.support.guilds import spec_of

KEYS = [f"k{number}" for number in range(10)]
PATIENCE = 60


def relay_spec(**settings):
    return spec_of(first=First, last=Last, settings=settings)


async def send_numbers(guild, numbers, keys=KEYS):
    await asyncio.gather(*(guild.send(f"first/{key}", Numbered(number=n)) for n in numbers for key in keys))


async def assert_each_arrived_once_in_order(guild, how_many, keys=KEYS):
    await guild.wait_idle(PATIENCE)
    exact = {"count": how_many, "total": sum(range(how_many)), "out_of_order": 0}
    for agent in ("first", "last"):
        for key in keys:
            state = await guild.state(f"{agent}/{key}")
            assert {field: state[field] for field in exact} == exact, f"{agent}/{key}"
    assert await guild.dead_letters() == []


class Traffic:
    """Sends numbers to every key for as long as its `async with` block lasts, then checks the outcome."""

    def __init__(self, guild, *, repeats=False):
        """If it `repeats`, it follows a `SendUncertain` as the manual says."""
        self.sent = 0
        self._repeats = repeats
        self._guild = guild
        self._enough = False

    async def __aenter__(self):
        await self._send()
        self._task = asyncio.create_task(self._keep_sending())
        return self

    async def __aexit__(self, error, *_):
        self._enough = True
        if error:
            self._task.cancel()
            await asyncio.wait([self._task])
        else:
            await self._task
            await self._send()
            await assert_each_arrived_once_in_order(self._guild, self.sent)

    async def flows(self):
        """Return once something that was sent after this call has passed through both agents."""
        wanted = self.sent + 2
        async with asyncio.timeout(PATIENCE):
            for key in KEYS:
                while (await self._guild.state(f"last/{key}") or {"count": 0})["count"] < wanted:
                    if self._task.done():
                        self._task.result()
                    await asyncio.sleep(0.01)

    async def _send(self):
        await asyncio.gather(*(self._send_to(f"first/{key}", Numbered(number=self.sent)) for key in KEYS))
        self.sent += 1

    async def _send_to(self, address, message):
        key = None
        while True:
            try:
                return await self._guild.send(address, message, idempotency_key=key)
            except SendUncertain as error:
                if not self._repeats:
                    raise
                key = error.idempotency_key

    async def _keep_sending(self):
        while not self._enough:
            await self._send()
            await asyncio.sleep(0.005)


def call_of(script):
    """Bytes that only a call of this Lua script holds, for a `Relay` to watch for."""
    return script_command(script, (), (), flags=True)[1]


def holders(server, guild_id="test"):
    """The worker that each held lease names, by `agent:partition`."""
    leases = server.call("HGETALL", f"guild:{{{guild_id}}}:leases")
    return {field: lease.split()[1] for field, lease in leases.items() if " " in lease}


def key_in(partition, partitions):
    return next(key for n in count() if partition_of(key := f"k{n}", partitions) == partition)

"""Pydantic AI's own conformance suite for durable engines, against a real worker and Redis.

A run's handler never returns. Its worker is stopped, and the next one recovers it from the journal.
"""

import asyncio
import re

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from guild import Agent, Context, Guild, event
from guild.integrations.pydantic_ai import GuildDurability
from guild.journal.values import RAISED
from tests.support.guilds import spec_of
from tests.support.scripted import Go


class Runner(Agent):
    engine = None

    @event
    async def go(self, message: Go, ctx: Context) -> None:
        await self.engine.handle(ctx)


SPEC = spec_of(runner=Runner, settings={"grace": 0.01})


class Engine:
    name = "Guild"

    def __init__(self, url, server):
        self._url, self._server = url, server

    def durability(self):
        return GuildDurability()

    async def run(self, agent, prompt):
        self._agent, self._prompt = agent, prompt
        return await self._work(lambda guild: guild.send("runner", Go()))

    async def recover(self, run, *, after=None):
        if after is not None:
            with self._server.client() as redis:
                (key,) = redis.keys(f"*journal:{run.id}")
                numbered = (re.fullmatch(rb"[exods](\d+)", field) for field in redis.hkeys(key))
                redis.hdel(
                    key, *(each[0] for each in numbered if each and int(each[1]) >= self._slots[after])
                )
        return await self._work(lambda guild: asyncio.sleep(0))

    async def _work(self, start):
        self._ended, Runner.engine = asyncio.get_running_loop().create_future(), self
        async with Guild.run(SPEC, self._url) as guild, asyncio.timeout(60):
            await start(guild)
            return await self._ended

    async def handle(self, ctx):
        try:
            output = (await self._agent.run(self._prompt)).output
        except Exception as error:
            output = error
        await ctx.flush()
        checkpoints = ctx._checkpoints()
        journal, run, self._slots = checkpoints.journal, EngineRun(checkpoints.id, output), []
        for slot, entry in sorted(journal.entries.items()):
            if entry.kind == "step" and slot in journal.outcomes:
                failed = journal.outcomes[slot].name == RAISED
                (run.failed if failed else run.units).append(entry.target.partition("__")[2])
                self._slots += [] if failed else [slot]
        self._ended.set_result(run)
        await asyncio.Event().wait()


class TestGuild(DurableEngineSuite):
    pytestmark = []  # pytest-asyncio runs these, in the place of anyio's plugin.

    @pytest.fixture
    def engine(self, redis_url, redis_server):
        return Engine(redis_url, redis_server)

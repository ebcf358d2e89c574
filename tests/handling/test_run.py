"""One attempt at one message, with plain objects in place of a worker and of Redis."""

import asyncio
from types import SimpleNamespace

import orjson

from guild import Refused
from guild.core.directory import Directory
from guild.core.log import get_logger
from guild.handling.actor import Actor
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery, Progress
from guild.handling.policies import Budget
from guild.handling.results import Abandoned, Finished, Parked, Retry
from guild.handling.run import Run
from guild.journal import activity
from guild.outbound.batch import Batch, new_head
from guild.outbound.clock import Clock
from guild.outbound.declarations import Hosting, describe
from guild.streams.keys import Keys
from tests.support.scripted import Note, guild_of


class Instance:
    """It confirms each commit at once, and keeps the journal that the commits write."""

    agent_id, key, address, epoch = "main", "default", "main/default", 1

    def __init__(self, script, journal=None, **options):
        spec = guild_of(script, **options)
        self.settings, self.journal, self.states = spec.settings, dict(journal or {}), []
        hostings = [Hosting.of(agent, spec) for agent in spec.agents]
        self.directory = Directory(describe(each, spec) for each in hostings)
        self.actor, self.changes = Actor(hostings[0], self.key, spec.settings), self
        self.services = Services(
            guild_id="test",
            worker_id="worker",
            settings=spec.settings,
            clock=Clock(),
            catalog=SimpleNamespace(directory=self.directory),
            reads=SimpleNamespace(journal=lambda _: asyncio.sleep(0, self.journal)),
            router=None,
            budget=Budget(spec.settings),
            cancelled=set(),
            journals={},
            log=get_logger(),
            stamp=None,
            fail=print,
            is_worker_failure=lambda _: False,
        )

    async def attempt(self, progress=None):
        watched = activity.Activity(asyncio.get_running_loop())
        watched.root = asyncio.current_task()
        delivery = Delivery(b"1-0", self.key, new_head("m", "Go"), b"{}", progress)
        self.run = Run(delivery, self, self.services, watched)
        try:
            return await self.run.execute()
        finally:
            watched.unwatch()

    def apply(self, effects):
        """The recipients of the messages among these effects."""
        batch = Batch(Keys("test"), self.directory, self.settings, strict=False)
        batch.put_fields = lambda key, fields: self.journal.update(
            (field, value.encode() if isinstance(value, str) else value)
            for field, value in fields.items()
            if ":journal:" in key
        )
        for effect in effects:
            effect(batch)
        return batch.load

    def commit(self, delivery, effects, state=None, takes=None):
        self.apply(effects)
        self.states += [orjson.loads(state)["texts"]] if state else []
        (done := asyncio.get_running_loop().create_future()).set_result([])
        return done

    def queue(self, delivery, effects):
        self.apply(effects)

    def save_progress(self, delivery):
        return lambda batch: None

    def request_slot(self):
        return True

    async def drain(self):
        pass


async def test_a_run_returns_its_state_and_its_sends_and_commits_neither():
    async def script(state, message, ctx):
        state.texts.append("done")
        await ctx.send("peer", Note())

    instance = Instance(script)
    result = await instance.attempt()
    assert isinstance(result, Finished)
    assert (result.outcome, result.state, instance.states) == ("ok", b'{"texts":["done"]}', [])
    assert instance.apply(result.effects) == {"peer": 1}


async def test_a_failure_is_retried_until_the_attempts_are_used_up():
    async def script(state, message, ctx):
        raise ConnectionError("away")

    first = await Instance(script).attempt()
    assert isinstance(first, Retry)
    assert (first.pause, first.error) == (0.01, "ConnectionError: away")
    last = await Instance(script).attempt(Progress(failures=2))
    assert (last.outcome, last.state) == ("dead", None)


async def test_a_refusal_is_not_retried():
    async def script(state, message, ctx):
        raise Refused("no")

    assert (await Instance(script).attempt()).outcome == "dead"


async def test_an_abandoned_run_decides_nothing():
    async def script(state, message, ctx):
        instance.run.life.interrupt("abandoned")
        await asyncio.sleep(3600)

    instance = Instance(script)
    assert isinstance(await asyncio.create_task(instance.attempt()), Abandoned)


async def test_a_second_run_replays_the_steps_and_other_code_is_parked():
    ran = []

    async def script(state, message, ctx):
        state.texts.append("before")
        await ctx.step("pay", ran.append, 1)

    async def changed(state, message, ctx):
        await ctx.step("check", ran.append, 2)

    first = Instance(script)
    await first.attempt()
    assert first.states == [["before"]]
    assert (await Instance(script, first.journal).attempt(Progress(journal="j"))).outcome == "ok"
    other = Instance(changed, first.journal)
    result = await other.attempt(Progress(journal="j"))
    assert isinstance(result, Parked)
    assert "called step(check) where it had called step(pay)" in str(result.error)
    assert (ran, other.journal) == ([1], first.journal)

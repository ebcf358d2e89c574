"""Wherever the support desk's refund is interrupted: one question, one payout and one payment key."""

import asyncio
import json
from itertools import count

import pytest
from ruamel.yaml import YAML

from guild import Guild, RawMessage
from guild.streams.link import ServerChanged
from guild.streams.writer import Writer
from tests.support.processes import ROOT, Processes
from tests.support.relay import Relay
from tests.support.scripted import leftovers
from tests.support.waiting import eventually

PATIENCE = 60


class Desk:
    """The shipped guild file, with a payment service that writes down each call."""

    def __init__(self, folder, **settings):
        self.file, self.ledger = folder / "support.json", folder / "ledger"
        self.ledger.touch()
        spec = YAML(typ="safe").load(ROOT / "config/support.yaml")
        spec["import_paths"] = [str(ROOT / "agents"), str(ROOT / "tests/faults")]
        spec["settings"] = {"partitions": 1, **settings}
        refund = next(agent for agent in spec["agents"] if agent["id"] == "refund")
        refund["class_name"] = "watched_refund.Refund"
        refund["properties"]["ledger"] = str(self.ledger)
        self.file.write_text(json.dumps(spec))

    def payment_keys(self, customer):
        return [key for name, key in map(str.split, self.ledger.read_text().splitlines()) if name == customer]

    async def check(self, guild, customers):
        """Each of these customers was refunded once, and nobody else was."""
        await guild.wait_idle(PATIENCE)
        await guild.publish("payouts", RawMessage("End", {}))
        payouts = await read_until(guild.listen("payouts", after="0"), lambda event: event.type == "End")
        await guild.user("manager").send("Hello")
        shown = await read_until(guild.user("manager").events("0"), lambda event: event.ends_turn)
        questions = [event.text for event in shown if event.kind == "question"]
        assert len(questions) == len(payouts) == len(customers)
        for customer in customers:
            assert sum(f" to {customer} " in question for question in questions) == 1
            (key,) = set(self.payment_keys(customer))
            (payout,) = [event.payload for event in payouts if event.payload["customer"] == customer]
            assert (payout["amount"], payout["receipt"]) == (250, f"re_{key[:8]}")
            assert sorted(entry.text for entry in await guild.user(customer).history()) == [
                "I have started a refund of $250 for the espresso machine, and will let you know.",
                "Refund order 1002",
                "Your $250 for the espresso machine is on its way back to you.",
            ]
            assert await guild.state(f"billing/{customer}") == {"by_order": {"1002": "paid"}}
        assert await guild.dead_letters() == []


async def read_until(events, is_end):
    seen = []
    while not is_end(event := await anext(events)):
        seen.append(event)
    return seen


async def refund(guild, customer):
    await guild.user(customer).send("Refund order 1002")
    (question,) = await eventually(guild.user("manager").questions, PATIENCE)
    await guild.user("manager").answer(question.id, True)
    await guild.wait_idle(PATIENCE)


class Tripwire:
    """Makes the worker lose all that it holds in memory, just before or after one of its commits.

    A commit is the only way in which a worker writes what handlers did.
    """

    def __init__(self, monkeypatch, moment):
        self.commits_left = None
        commit = Writer.commit

        async def commit_or_trip(writer, *arguments, **options):
            if self.commits_left != 0:
                self.commits_left = self.commits_left and self.commits_left - 1
                return await commit(writer, *arguments, **options)
            self.commits_left = None
            if moment == "after":
                await commit(writer, *arguments, **options)
            raise ServerChanged("The test interrupts the worker.")

        monkeypatch.setattr(Writer, "commit", commit_or_trip)
        # Otherwise timing would decide which writes share a commit, and some would never get their turn.
        monkeypatch.setattr("guild.worker.partitions.commits._MOST_CHANGES", 1)


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_interrupted_at_each_of_the_workers_writes(redis_url, tmp_path, monkeypatch, moment):
    desk, tripwire, customers = Desk(tmp_path), Tripwire(monkeypatch, moment), []
    async with Guild.run(desk.file, redis_url) as guild:
        for number in count():
            customers.append(f"customer-{number}")
            tripwire.commits_left = number
            await refund(guild, customers[-1])
            if tripwire.commits_left is not None:
                break  # The refund ended before this write, so each one has had its turn.
        tripwire.commits_left = None
        await desk.check(guild, customers)
        # Only the proxies' reminders to expire the history remain.
        await eventually(lambda: leftovers(redis_url) == {"timers", "timer-data", "delayed"})
    assert len(customers) > 10
    assert all(len(desk.payment_keys(customer)) <= 2 for customer in customers)


@pytest.mark.parametrize("drop", [Relay.drop_command, Relay.drop_reply])
async def test_interrupted_at_each_of_the_users_writes(redis_server, redis_url, tmp_path, drop):
    desk = Desk(tmp_path)
    with Relay(redis_server) as relay:
        async with Guild.run(desk.file, redis_url), Guild.connect(desk.file, relay.url) as client:
            dropped = [drop(relay, "Refund order 1002"), drop(relay, "(question_closed)")]
            await refund(client, "ann")
            assert all(each.is_set() for each in dropped)
            await desk.check(client, ["ann"])


async def test_interrupted_by_sigkill_at_each_stage(redis_url, tmp_path):
    desk, customers = Desk(tmp_path, lease=1), [f"customer-{number}" for number in range(20)]
    hang = desk.ledger.with_suffix(".hang")
    async with Guild.connect(desk.file, redis_url) as guild:
        manager = guild.user("manager")

        async def all_asked():
            return len(await manager.questions()) == len(customers)

        with Processes() as processes:
            worker = await processes.worker(desk.file, url=redis_url, ready=False).ready()

            async def kill_when(condition):
                await eventually(condition, PATIENCE, interval=0.001)
                worker.kill()

            def successor():
                return processes.worker(desk.file, url=redis_url, ready=False)

            for customer in customers:
                await guild.user(customer).send("Refund order 1002")
            await kill_when(manager.questions)

            worker = successor()
            await eventually(lambda: worker.logs("Worker ready"), PATIENCE)
            await guild.wait_idle(PATIENCE)
            await kill_when(all_asked)
            await asyncio.gather(*(manager.answer(each.id, True) for each in await manager.questions()))

            hang.touch()
            worker = successor()
            await kill_when(lambda: all(map(desk.payment_keys, customers)))
            hang.unlink()

            worker = successor()
            await kill_when(lambda: len(desk.payment_keys(customers[0])) > 1)

            successor()
            await desk.check(guild, customers)
    assert all(len(desk.payment_keys(customer)) >= 2 for customer in customers)

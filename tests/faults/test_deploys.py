"""Old and new code meet: in a rolling deploy, and through what Redis holds."""

import asyncio

import pytest
from pydantic import BaseModel, model_validator

from guild import Agent, BrokerError, Guild, rpc
from tests.faults.agents.deploy import Auditor, Bonus, NewFirst, NewLast
from tests.faults.agents.relay import Numbered
from tests.faults.scenes import KEYS, PATIENCE, Traffic, holders, relay_spec, send_numbers
from tests.support.guilds import spec_of
from tests.support.processes import Processes
from tests.support.waiting import eventually

OLD = """
id: test
revision: 1
agents:
  - {id: first, class_name: tests.faults.agents.relay.First}
  - {id: last, class_name: tests.faults.agents.relay.Last}
"""
NEW = """
id: test
revision: 2
agents:
  - {id: first, class_name: tests.faults.agents.deploy.NewFirst}
  - {id: last, class_name: tests.faults.agents.deploy.NewLast}
  - {id: auditor, class_name: tests.faults.agents.deploy.Auditor}
"""
NEW_SPEC = spec_of(first=NewFirst, last=NewLast, auditor=Auditor, revision=2)


async def bonuses(guild, agent):
    return [(await guild.state(f"{agent}/{key}"))["bonuses"] for key in KEYS]


async def test_a_rolling_deploy_under_load_loses_nothing(redis_url, redis_server, tmp_path):
    (old := tmp_path / "old.yaml").write_text(OLD)
    (new := tmp_path / "new.yaml").write_text(NEW)
    with Processes() as processes:

        def start(file):
            return processes.worker(file, url=redis_url, ready=False).ready()

        retiring = await asyncio.gather(start(old), start(old))
        async with Guild.connect(old, redis_url) as guild:
            async with Traffic(guild) as traffic:
                await traffic.flows()
                newcomer = await start(new)
                await eventually(
                    lambda: set(holders(redis_server).values()) == {newcomer.worker_id}, PATIENCE
                )
                deployed_at = traffic.sent + 1

                # An old worker that restarts in mid-deploy takes nothing back, and undoes nothing.
                retiring.append(await start(old))
                await start(new)
                for worker in retiring:
                    assert await asyncio.to_thread(worker.stop) == 0
                    await traffic.flows()

            assert await bonuses(guild, "last") == await bonuses(guild, "auditor")
            assert min(await bonuses(guild, "last")) >= traffic.sent - deployed_at


@pytest.mark.parametrize("sender", ["client", "worker"])
async def test_a_new_message_type_waits_for_new_code_when_its_sender_is_upgraded_first(redis_url, sender):
    upgraded = (
        Guild.connect(NEW_SPEC, redis_url)
        if sender == "client"
        else Guild.run(NEW_SPEC, redis_url, agents=["first"])
    )
    async with Guild.run(relay_spec(), redis_url, agents=["last"]) as old, upgraded as guild:
        await guild.send("last/a", Bonus())
        await guild.send("last/a", Numbered(number=0))

        async def is_decided():
            return old._worker.tenures[0].agents["last"].scheduler.blocked or await guild.dead_letters()

        await eventually(is_decided)
        assert await guild.dead_letters() == []
        async with Guild.run(NEW_SPEC, redis_url, agents=["last"]):
            await guild.wait_idle(PATIENCE)
        assert await guild.state("last/a") == {"count": 1, "total": 0, "out_of_order": 0, "bonuses": 1}


async def test_old_code_that_takes_over_again_keeps_the_state_fields_that_it_does_not_know(redis_url):
    async with Guild.run(relay_spec(), redis_url) as old:
        async with Guild.run(NEW_SPEC, redis_url) as new:
            await new.send("last/a", Bonus())
            await new.wait_idle(PATIENCE)
        await old.send("last/a", Numbered(number=0))
        await old.wait_idle(PATIENCE)
        assert await old.state("last/a") == {"count": 1, "total": 0, "out_of_order": 0, "bonuses": 1}


class Greet(BaseModel):
    pass


class Person(BaseModel):
    name: str = "Ada Lovelace"
    visits: int = 0


class Porter(Agent):
    state: Person

    @rpc
    async def greet(self, message: Greet, ctx) -> int:
        self.state.visits += 1
        return self.state.visits


class SplitPerson(BaseModel):
    given: str = ""
    family: str = ""
    visits: int = 0

    @model_validator(mode="before")
    @classmethod
    def split_the_name(cls, stored):
        if "name" in stored:
            stored["given"], _, stored["family"] = stored.pop("name").partition(" ")
        return stored


class NewPorter(Porter):
    state: SplitPerson


async def test_state_migrates_in_a_validator_when_its_instance_is_next_used(redis_url):
    async with Guild.run(spec_of(porter=Porter), redis_url) as guild:
        await guild.gather(["porter/used", "porter/unused"], Greet())
    async with Guild.run(spec_of(porter=NewPorter, revision=2), redis_url) as guild:
        assert await guild.ask("porter/used", Greet()) == 2
        assert await guild.state("porter/used") == {"given": "Ada", "family": "Lovelace", "visits": 2}
        assert await guild.state("porter/unused") == {"name": "Ada Lovelace", "visits": 1}


def upgrade_the_format(server):
    server.call("HSET", "guild:{test}:meta", "format", 3, "version", "from-a-later-release")


@pytest.mark.parametrize("opening", [Guild.run, Guild.connect])
async def test_a_newer_storage_format_is_refused_and_left_as_it_is(redis_url, redis_server, opening):
    def everything():
        with redis_server.client() as client:
            return {key: client.dump(key) for key in client.scan_iter()}

    async with Guild.connect(relay_spec(), redis_url) as client:
        await send_numbers(client, range(3))
    upgrade_the_format(redis_server)
    before = everything()
    with pytest.raises(BrokerError, match="storage format 3, and this release of Guild reads format 2"):
        await opening(relay_spec(), redis_url).__aenter__()
    assert everything() == before


async def test_a_running_worker_stops_when_the_storage_format_becomes_newer(
    redis_url, redis_server, tmp_path
):
    (old := tmp_path / "old.yaml").write_text(OLD)
    with Processes() as processes:
        worker = processes.worker(old, url=redis_url)
        async with Guild.connect(old, redis_url) as client:
            upgrade_the_format(redis_server)
            with pytest.raises(BrokerError, match="storage format 3"):
                await send_numbers(client, [0], ["a"])
        assert worker.wait() == 1
        assert "storage format 3" in worker.stderr

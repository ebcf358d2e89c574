"""Worker processes that freeze, die or leave, and what becomes of their partitions."""

import asyncio
import os
import signal

import pytest

from guild import Guild
from tests.faults.agents.fragile import Task, Where
from tests.faults.scenes import PATIENCE, holders, key_in
from tests.support.processes import Processes
from tests.support.waiting import eventually

FILE = """
id: test
settings: {{lease: {lease}, blocked_loop_limit: 2h, max_crashes: 1}}
agents:
  - {{id: clerk, class_name: tests.faults.agents.fragile.Clerk, partitions: 2}}
  - {{id: archive, class_name: tests.faults.agents.fragile.Archive, partitions: 1}}
"""
EACH_PARTITION = [key_in(0, 2), key_in(1, 2)]


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes


def guild_file(folder, lease):
    (file := folder / "guild.yaml").write_text(FILE.format(lease=lease))
    return file


async def names(guild, instance):
    return (await guild.state(instance) or {}).get("names", [])


async def serving_pids(guild):
    return {await guild.ask(f"clerk/{key}", Where(), timeout=PATIENCE) for key in EACH_PARTITION}


async def shared_by_two(guild):
    async def both():
        return pids if len(pids := await serving_pids(guild)) == 2 else None

    return await eventually(both, PATIENCE)


async def test_the_late_commit_of_a_worker_that_was_frozen_past_its_lease_is_refused(
    redis_url, tmp_path, processes
):
    file, frozen = guild_file(tmp_path, "1s"), tmp_path / "frozen"
    first = processes.worker(file, url=redis_url)
    async with Guild.connect(file, redis_url) as guild:
        await guild.send("clerk", Task(name="a", freeze_once=frozen))
        await eventually(frozen.exists, PATIENCE)
        second = processes.worker(file, url=redis_url)
        await guild.ask("clerk", Task(name="b"), timeout=PATIENCE)

        first.signal(signal.SIGCONT)
        first.wait_for_log("Starting over from what Redis holds")
        assert await shared_by_two(guild) == {first.pid, second.pid}
        await guild.wait_idle(PATIENCE)
        assert await guild.state("clerk") == {"names": ["a", "b"], "pids": [second.pid] * 2}
        assert await names(guild, "archive") == ["a", "b"]


async def test_a_third_worker_recovers_everything_when_the_second_dies_while_taking_over(
    redis_url, tmp_path, processes
):
    file = guild_file(tmp_path, "500ms")
    async with Guild.connect(file, redis_url) as guild:
        sent = {key: [f"{key}.{n}" for n in range(4)] for key in EACH_PARTITION}
        for key, tasks in sent.items():
            for name in tasks:
                # One stops the first worker. The other, just behind it, is what the second finds to do.
                deadly = key == EACH_PARTITION[0] and name in tasks[1:3]
                await guild.send(
                    f"clerk/{key}", Task(name=name, die_once=tmp_path / name if deadly else None)
                )
        for _ in range(2):
            assert processes.worker(file, url=redis_url, ready=False).wait() == -signal.SIGKILL
        processes.worker(file, url=redis_url)
        await guild.wait_idle(PATIENCE)

        assert {key: await names(guild, f"clerk/{key}") for key in sent} == sent
        assert sorted(await names(guild, "archive")) == sorted(
            name for each in sent.values() for name in each
        )
        assert await guild.dead_letters() == []


async def test_a_message_that_ends_its_process_alone_becomes_a_dead_letter(redis_url, tmp_path, processes):
    file, beside = guild_file(tmp_path, "500ms"), ["b", "c", "d", "e"]
    async with Guild.connect(file, redis_url) as guild:
        await guild.send("clerk/a", Task(name="poison", fatal=True))
        for key in ["a", *beside]:
            await guild.send(f"clerk/{key}", Task(name=key))

        deaths = 0
        while not await guild.dead_letters():
            worker = processes.worker(file, url=redis_url, ready=False)

            async def is_decided(worker=worker):
                return not worker.alive or await guild.dead_letters()

            await eventually(is_decided, PATIENCE)
            deaths += not worker.alive
            assert deaths <= 3 + guild.settings.max_crashes
        await guild.wait_idle(PATIENCE)

        (letter,) = await guild.dead_letters()
        assert (letter.payload["name"], letter.reason) == ("poison", "crashed")
        assert sorted(await names(guild, "archive")) == ["a", *beside]


async def test_a_killed_workers_partitions_move_when_its_lease_runs_out(redis_url, tmp_path, processes):
    file = guild_file(tmp_path, "1s")
    victim, survivor = processes.workers(2, file, url=redis_url)
    async with Guild.connect(file, redis_url) as guild:
        await shared_by_two(guild)
        victim.kill()
        assert await serving_pids(guild) == {survivor.pid}


async def test_the_partitions_of_a_worker_that_leaves_do_not_wait_for_its_lease(
    redis_url, redis_server, tmp_path, processes
):
    file = guild_file(tmp_path, "1h")
    leaver, survivor = processes.workers(2, file, url=redis_url)
    async with Guild.connect(file, redis_url) as guild:
        await shared_by_two(guild)
        assert leaver.stop() == 0
        assert await serving_pids(guild) == {survivor.pid}
        assert set(holders(redis_server).values()) == {survivor.worker_id}


async def test_the_partitions_of_a_supervised_worker_that_dies_do_not_wait_for_its_lease(
    redis_url, tmp_path, processes
):
    file = guild_file(tmp_path, "1h")
    supervisor = processes.start("run", file, "--workers", 2, url=redis_url)
    async with Guild.connect(file, redis_url) as guild:
        os.kill(victim := min(await shared_by_two(guild)), signal.SIGKILL)
        await asyncio.to_thread(supervisor.wait_for_log, "A process died")
        assert victim not in await serving_pids(guild)
    assert supervisor.stop() == 0

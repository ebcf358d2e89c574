"""`make test-mixed`: workers and clients of the release and of this checkout share one guild."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import pytest

from guild import AskTimeout, Guild
from tests.released import traffic
from tests.released.format_1 import outside, script
from tests.support.processes import ROOT, Processes, environment
from tests.support.release import released_code
from tests.support.waiting import eventually

OLD, NEW = released_code(), ROOT

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def start(redis_url):
    with Processes() as processes:
        yield lambda file, code: processes.worker(file, url=redis_url, cwd=code, ready=False).ready()


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)], ids=["upgrade", "rollback"])
async def test_one_finishes_each_kind_of_wait_that_the_other_began(
    redis_url, redis_server, start, first, second, end
):
    async with outside.fresh() as model:
        leaving = await start(script.FILE, first)
        async with Guild.connect("sample", redis_url) as guild:
            await script.begin(guild, model)
            steps_before = {case: outside.steps_run(case) for case in script.ENDINGS}
            await start(script.FILE, second)
            await asyncio.to_thread(getattr(leaving, end))
            outside.mend()
            with redis_server.client() as redis:
                script.end_the_nap(redis)
            await script.finish(guild, model)
            assert await script.endings(guild, steps_before) == script.ENDINGS
            assert len(model.requests) == 3
            assert await guild.dead_letters() == []


@contextmanager
def client(code, *arguments):
    command = [sys.executable, "-m", "tests.released.traffic", *arguments]
    with subprocess.Popen(command, cwd=code, env=environment(), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_counts_stay_exact_while_partitions_move_both_ways(redis_url, start, tmp_path):
    file, stop_file = tmp_path / "mixed.yaml", tmp_path / "stop"
    file.write_text(traffic.FILE)

    async def tallies(agent):
        return [await guild.state(f"{agent}/{key}") or {} for key in range(traffic.KEYS)]

    async def served_by(*codes):
        async def settled():
            if any(each.poll() is not None for each in (old_client, new_client)):
                raise RuntimeError("A client has failed.")
            for agent in ("front", "back", "audit"):
                assert {tally.get("served_by") for tally in await tallies(agent)} == set(map(str, codes))
            return True

        await eventually(settled, 60, interval=0.1)

    worker = await start(file, OLD)
    async with Guild.connect("mixed", redis_url) as guild:
        with (
            client(OLD, redis_url, "old", stop_file) as old_client,
            client(NEW, redis_url, "new", stop_file) as new_client,
        ):
            await served_by(OLD)
            for code, end in [(NEW, "stop"), (OLD, "stop"), (NEW, "kill"), (OLD, "kill")]:
                leaving, worker = worker, await start(file, code)
                await served_by(OLD, NEW)
                await asyncio.to_thread(getattr(leaving, end))
                await served_by(code)
            stop_file.touch()
            rounds = {
                name: int((await asyncio.to_thread(process.communicate, timeout=60))[0])
                for name, process in [("old", old_client), ("new", new_client)]
            }
        await guild.wait_idle()

        assert min(rounds.values()) > 0
        for agent in ("front", "back", "audit"):
            found = [(tally["counts"], tally["out_of_order"]) for tally in await tallies(agent)]
            assert found == [(rounds, 0)] * traffic.KEYS
        assert await guild.dead_letters() == []


KEYED_ASK = """
import asyncio, sys
from guild import Guild
from tests.released.traffic import Numbered

async def main():
    async with Guild.connect("mixed", sys.argv[1]) as guild:
        message = Numbered(client="c", number=0)
        print(await guild.ask("back/a", message, timeout=20, idempotency_key=sys.argv[2]))

asyncio.run(main())
"""


@pytest.mark.parametrize("code", [OLD, NEW], ids=["released worker", "new worker"])
async def test_an_idempotency_key_holds_across_releases(redis_url, start, tmp_path, code):
    (file := tmp_path / "mixed.yaml").write_text(traffic.FILE)

    def ask(client_code, key):
        command = [sys.executable, "-c", KEYED_ASK, redis_url, key]
        return int(subprocess.check_output(command, cwd=client_code, env=environment()))

    await asyncio.to_thread((await start(file, code)).stop)
    async with Guild.connect("mixed", redis_url) as guild:
        with pytest.raises(AskTimeout):
            await guild.ask(
                "back/a", traffic.Numbered(client="c", number=0), timeout=0.2, idempotency_key="late"
            )
        await start(file, code)
        await guild.wait_idle()
    calls = [(NEW, "late"), (OLD, "late"), (NEW, "late"), (OLD, "other"), (NEW, "other")]
    assert [await asyncio.to_thread(ask, *call) for call in calls] == [1, 1, 1, 2, 2]

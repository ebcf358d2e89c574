import asyncio

import pytest

from guild import Guild
from tests.faults.agents.slow import Dawdle
from tests.support.processes import Processes
from tests.support.waiting import eventually

FILE = """
id: slow
settings: {lease: 1s}
agents:
  - {id: slow, class_name: tests.faults.agents.slow.Slow, partitions: 2}
"""


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_handler_that_takes_five_lease_times_runs_once_while_another_worker_joins(
    redis_url, tmp_path, blocking
):
    file = tmp_path / "slow.yaml"
    file.write_text(FILE)
    with Processes() as processes:
        first = await processes.worker(file, url=redis_url, ready=False).ready()
        async with Guild.connect(file, redis_url) as guild:
            # One key in each partition, so the newcomer wants one that is in use.
            diaries = {key: tmp_path / key for key in ("alice", "bob")}
            asks = asyncio.gather(
                *(
                    guild.ask(f"slow/{key}", Dawdle(seconds=5, blocking=blocking, diary=diary), timeout=60)
                    for key, diary in diaries.items()
                )
            )
            await eventually(lambda: any(diary.exists() for diary in diaries.values()))
            await processes.worker(file, url=redis_url, ready=False).ready()
            assert await asks == ["done", "done"]
        assert [diary.read_text() for diary in diaries.values()] == ["ran\n", "ran\n"]
        reports = first.logs("Something blocks the event loop; move it into ctx.step")
        assert any("dawdle" in report["stack"] for report in reports) == blocking

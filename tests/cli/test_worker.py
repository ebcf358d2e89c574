import signal
import subprocess
import sys

import pytest

from guild import Guild
from guild.cli.exit_codes import FAILED
from tests.cli.agents import Deposit, Hold
from tests.support.processes import PATIENCE, run_guild
from tests.support.waiting import eventually


async def hold(guild, gate, **options):
    await guild.send("account/held", Hold(gate=gate, **options))
    await eventually(gate.with_suffix(".reached").exists, PATIENCE)


async def test_a_worker_hosts_only_the_agents_named(bank, redis_url, processes):
    worker = processes.worker(bank, "--agent", "account", url=redis_url)
    async with Guild.connect("bank", redis_url) as guild:
        await guild.send("account/alice", Deposit(amount=5))
        await guild.wait_idle()
        assert await guild.state("account/alice") == {"total": 5}
        [listed] = (await guild.directory()).workers
        assert (listed.id, listed.pid, listed.agents) == (worker.worker_id, worker.pid, ("account",))


def test_an_unknown_agent_is_a_bad_call(bank):
    result = run_guild("worker", bank, "--agent", "acount", url="memory://")
    assert (result.returncode, "Did you mean 'account'?" in result.stderr) == (2, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_lets_running_handlers_finish(bank, redis_url, processes, tmp_path, number):
    worker = processes.worker(bank, url=redis_url, supervised=False)
    async with Guild.connect("bank", redis_url) as guild:
        await hold(guild, tmp_path / "gate")
        worker.signal(number)
        worker.wait_for_log("Draining")
        (tmp_path / "gate").touch()
        assert worker.wait() == 0
        assert await guild.state("account/held") == {"total": 1}
        assert not (await guild.directory()).workers


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_second_signal_stops_at_once(bank, redis_url, processes, tmp_path, blocking):
    worker = processes.worker(bank, url=redis_url, supervised=False)
    async with Guild.connect("bank", redis_url) as guild:
        await hold(guild, tmp_path / "gate", blocking=blocking)
        worker.signal(signal.SIGTERM)
        worker.signal(signal.SIGINT)
        worker.wait(timeout=30)
        assert await guild.state("account/held") is None


SIGNALLED_WITHIN_THE_HANDLER = """
import asyncio, signal, time
from guild.cli import shutdown

exit_after = shutdown._exit_after

def interrupted(*args):
    shutdown._exit_after = exit_after
    signal.raise_signal(signal.SIGINT)
    exit_after(*args)

async def block():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(3600)

shutdown._exit_after, shutdown._LAST_SECONDS = interrupted, 0.1
asyncio.run(shutdown.serve_until_signalled(block, patience=3600))
"""


def test_a_signal_that_interrupts_the_handler_of_the_first_counts_as_the_second():
    result = subprocess.run(
        [sys.executable, "-c", SIGNALLED_WITHIN_THE_HANDLER], capture_output=True, timeout=30
    )
    assert (result.returncode, result.stderr) == (FAILED, b"")

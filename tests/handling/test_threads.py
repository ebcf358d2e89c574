"""The pool in which plain steps run."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

from guild.handling import threads
from guild.handling.threads import allow_threads, start_in_thread
from tests.support.waiting import eventually


def run_in_thread(fn, args):
    return asyncio.wrap_future(start_in_thread(fn, args))


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool(2))


def meet(barrier):
    barrier.wait(10)
    return threading.current_thread()


async def together(count):
    barrier = threading.Barrier(count)
    return await asyncio.gather(*(run_in_thread(meet, (barrier,)) for _ in range(count)))


async def test_steps_in_a_row_share_the_latest_thread_but_not_their_context():
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    await together(2)
    assert len({await run_in_thread(threading.current_thread, ()) for _ in range(50)}) == 1
    await run_in_thread(variable.set, ("step",))
    assert await run_in_thread(variable.get, ()) == "caller"


async def test_steps_beyond_the_limit_wait_and_a_cancelled_one_never_runs():
    gate, ran = threading.Event(), []

    def work(number):
        gate.wait(10)
        ran.append(number)
        return threading.current_thread()

    calls = [run_in_thread(work, (number,)) for number in range(6)]
    calls.pop().cancel()
    await asyncio.sleep(0)
    gate.set()
    assert len(set(await asyncio.gather(*calls))) == 2
    await together(2)
    assert sorted(ran) == [0, 1, 2, 3, 4]


async def test_there_is_a_thread_for_each_handler_and_idle_ones_end(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.01)
    allow_threads("shop", "clerk", 8)
    used = await together(10)
    await eventually(lambda: not any(thread.is_alive() for thread in used))
    assert len(set(await together(2))) == 2


async def test_stop_iteration_becomes_an_error_that_a_future_can_hold():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await run_in_thread(next, (iter(()),))


def test_the_pool_works_after_a_fork_and_a_stuck_step_does_not_stop_an_exit():
    program = """
import asyncio, os, time
from guild.handling.threads import start_in_thread

async def main():
    start_in_thread(time.sleep, (3600,))
    await asyncio.wait_for(asyncio.wrap_future(start_in_thread(int, ())), 20)

asyncio.run(main())
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=50)

"""A quick share of `make soak-replay`, and the faults that it has found."""

import asyncio
from textwrap import dedent, indent

import pytest

from tests.journal.generated.programs import Program, generate
from tests.journal.generated.soak import describe, run_guild


async def check(url, programs, mode):
    cases, restarts = await run_guild(url, programs, mode)
    failed = [describe(case, mode) for case in cases if case.faults]
    assert not failed, "\n".join(failed)
    assert restarts or mode == "unload"
    return sum(case.runs for case in cases)


async def check_handler(url, body, mode="unload"):
    source = "async def handler(run):\n" + indent(dedent(body), "    ")
    await check(url, [Program("0:0", source, "flaky" in source)], mode)


@pytest.mark.parametrize(
    ("mode", "numbers"),
    [("before", range(8)), ("after", range(8, 20)), ("sometimes", range(20, 60)), ("unload", range(60, 260))],
)
async def test_generated_handlers_go_on_where_they_were(redis_url, mode, numbers):
    runs = await check(redis_url, [generate(0, number) for number in numbers], mode)
    assert runs > len(numbers)


async def test_losers_clean_up_in_one_order_however_they_are_cancelled(redis_url):
    """A `TaskGroup` cancels in the order of a set, and so does a loop over what `asyncio.wait` returns."""
    body = """
        async def loser(call, number):
            try:
                await call
            finally:
                await run.send(f"send{number}")
        calls = [run.sleep("sleep1", 3600), run.ask("ask2", 0.1), run.flush("flush3")]
        losers = [run.start(loser(call, number)) for number, call in enumerate(calls)]
        await asyncio.sleep(0)
        for task in losers[:: 1 if run.case.runs % 2 else -1]:
            task.cancel()
        await asyncio.wait(losers)
        await run.sleep("sleep5", 0.1)
    """
    await check_handler(redis_url, body)


async def test_an_unloaded_handler_ends_though_its_clean_up_waits_at_a_queue(redis_url):
    body = """
        queue = asyncio.Queue()
        async def produce():
            await run.flush("flush2")
            await queue.put(1)
        try:
            await run.sleep("sleep1", 0.1)
        finally:
            run.start(produce())
            await queue.get()
    """
    await check_handler(redis_url, body)


async def test_an_unloaded_handler_ends_though_a_failing_task_group_swallows_the_cancel(redis_url):
    body = """
        async def clean_up_slowly():
            try:
                await run.sleep("sleep1", 3600)
            finally:
                await run.sleep("sleep2", 0.1)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(clean_up_slowly())
                group.create_task(run.step("step3", ends="declined"))
        except* Expected:
            await run.send("send4")
    """
    await check_handler(redis_url, body)


async def test_a_task_that_only_started_callers_ends_with_the_handler(redis_url):
    body = """
        async def left_behind():
            run.start(run.sleep("sleep1", 3600))
            await queue.get()
        queue = asyncio.Queue()
        run.case.kept = run.start(left_behind())  # Or it would be collected.
        await run.sleep("sleep2", 0.01)
    """
    await check_handler(redis_url, body, "after")
    assert not [task for task in asyncio.all_tasks() if "left_behind" in repr(task)]


async def test_a_retry_need_not_make_the_calls_of_tasks_that_a_clean_up_started(redis_url):
    body = """
        try:
            await run.sleep("sleep1", 0)
            run.flaky("check2")
            await run.step("step3")
        finally:
            await run.gather("gather4", quorum=None)
    """
    await check_handler(redis_url, body)


async def test_a_handler_goes_on_after_cancelling_a_wait_whose_message_has_just_come(redis_url):
    body = """
        waiting, sleeping = run.start(run.wait_for("wait_for1", 0.05)), run.start(run.sleep("sleep2", 0.05))
        await run.flush("flush3")
        busy = asyncio.create_task(asyncio.sleep(0.3))
        while not busy.done():
            await asyncio.sleep(0)
        waiting.cancel()
        await sleeping
    """
    await check_handler(redis_url, body)


async def test_all_branches_of_a_cancelled_gather_clean_up_before_the_handler_goes_on(redis_url):
    body = """
        cleaned = []
        async def branch(number):
            try:
                await run.sleep(f"sleep{number}", 3600)
            finally:
                cleaned.append(number)
        both = asyncio.gather(branch(1), branch(2))
        await run.flush("flush3")
        both.cancel()
        await asyncio.wait([both])
        assert isinstance(both.exception(), asyncio.CancelledError) and cleaned == [1, 2]
    """
    await check_handler(redis_url, body)


async def test_a_wait_that_is_left_behind_takes_nothing_while_the_last_steps_unwind(redis_url):
    body = """
        started = asyncio.Event()
        async def unwind_slowly():
            try:
                started.set()
                await asyncio.sleep(3600)
            finally:
                await asyncio.sleep(0.5)
        run.start(run.wait_for("wait_for1", 0.2))
        run.start(run.ctx.step("slow", unwind_slowly))
        await started.wait()
    """
    await check_handler(redis_url, body)

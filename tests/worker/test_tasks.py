"""Whether a handler's `CancelledError` is its own affair, or means that the event loop is closing."""

import asyncio

from guild.worker.tasks import TaskScope


async def test_a_background_tasks_timeout_is_not_taken_for_the_loop_closing():
    scope = TaskScope(on_failure=lambda: None)

    async def wait_for_a_timer():
        while True:
            try:
                async with asyncio.timeout(0):
                    await asyncio.Event().wait()
            except TimeoutError:
                pass

    tasks = [scope.spawn(wait_for_a_timer()), scope.spawn(asyncio.sleep(3600))]
    while not tasks[0].cancelling():  # noqa: ASYNC110
        await asyncio.sleep(0)
    explained_by_a_timeout = scope.explains(asyncio.CancelledError())
    for task in tasks:
        task.cancel()
    explained_by_closing = scope.explains(asyncio.CancelledError())
    await scope.cancel()

    assert (explained_by_a_timeout, explained_by_closing) == (False, True)

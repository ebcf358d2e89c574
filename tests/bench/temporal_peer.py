"""Three-step workflows on Temporal: `python -m tests.bench.temporal_peer ADDRESS activities|local SECONDS`.

An activity is the like of a step. Local activities are recorded together at the end of a workflow task, so a
crash can repeat those that had finished. The client and the worker share a connection, which lets workflows
and activities start eagerly, without a poll.
"""

import sys
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from tests.bench.workload import STEPS, Order, Receipt, double, time_workflows

PATIENCE = timedelta(seconds=60)
"""Long enough that a slow machine repeats no task."""


@activity.defn
async def step(number: int) -> int:
    return await double(number)


@workflow.defn
class Fulfil:
    @workflow.run
    async def run(self, message: Order, local: bool) -> Receipt:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        total = message.number
        for _ in STEPS:
            total = await execute(step, total, start_to_close_timeout=PATIENCE)
        return Receipt(number=message.number, total=total)


async def main(address, kind, seconds):
    client = await Client.connect(address, data_converter=pydantic_data_converter)

    def run(message):
        return client.execute_workflow(
            Fulfil.run,
            args=[message, kind == "local"],
            id=str(message.number),
            task_queue="bench",
            request_eager_start=True,
            task_timeout=PATIENCE,
        )

    async with Worker(
        client,
        task_queue="bench",
        workflows=[Fulfil],
        activities=[step],
        # Otherwise the sandbox would import this file again for each workflow.
        workflow_runner=SandboxedWorkflowRunner(
            restrictions=SandboxRestrictions.default.with_passthrough_modules("tests")
        ),
    ):
        await time_workflows(run, seconds)


if __name__ == "__main__":
    from tests.bench import temporal_peer  # The sandbox would run `__main__` again for each workflow.

    uvloop.run(temporal_peer.main(*sys.argv[1:]))

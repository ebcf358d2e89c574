"""Answers a partition's `@query` requests. They pass the mailboxes by, and read the state from Redis."""

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import NoReturn

from guild.handling.actor import Actor
from guild.handling.mailbox import Delivery, Mailbox
from guild.handling.results import Finished
from guild.handling.run import Run
from guild.journal import activity
from guild.worker.partitions.changes import Changes
from guild.worker.partitions.inbox import Inbox
from guild.worker.partitions.instance import Collaborators


class Query:
    """The `InstanceAccess` of one query. It has an object of its own, and no slot, journal or mailbox."""

    last_read_at = None
    _stopped = False

    def __init__(self, delivery: Delivery, inbox: Inbox, shared: Collaborators) -> None:
        services = shared.services
        self.agent_id, self.key = inbox.agent_id, delivery.key
        self.address = f"{self.agent_id}/{self.key}"
        self.epoch, self.partition_number = inbox.epoch, inbox.number
        self.actor = Actor(shared.hosting, self.key, services.settings)
        self.actor.state_ttl = None  # Looking at an instance does not keep it.
        self.changes = Changes(
            self.key, Mailbox([delivery]), self.actor, inbox, shared.committer, services.clock
        )
        self._inbox, self._shared, loop = inbox, shared, shared.scheduler.loop
        self._activity = activity.Activity(loop)
        self._activity.unwatch()
        self._run = Run(delivery, self, services, self._activity)
        inbox.count(delivery, 1)
        shared.read_ahead.loading += 1
        state = services.reads.states(inbox.state_key, [self.key])
        self.task = self._activity.root = loop.create_task(self._answer(state), context=shared.context.copy())
        self._timeout = loop.call_later(
            services.settings.handler_timeout, self._run.life.interrupt, "timeout"
        )
        self.task.add_done_callback(self._ended)

    @property
    def must_run_again(self) -> bool:
        """Whether its run has started over, as it does when the agent's child process dies."""
        return self._run.life.interruption == "abandoned" and not self._stopped

    def stop(self) -> None:
        self._stopped = True
        self._run.life.interrupt("abandoned")

    async def _answer(self, states: Awaitable[list[bytes | None]]) -> None:
        run, started = self._run, monotonic()

        async def load() -> None:
            await self.actor.view((await states)[0])

        activity.current.set(self._activity)
        result = await run.execute(self._shared.watch, load)
        if isinstance(result, Finished):
            result.state, result.overruled = None, True  # It changes nothing that a cancel could take back.
            self.changes.finish(run.delivery, result, started, in_turn=False)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._timeout.cancel()
        self._shared.read_ahead.loading -= 1
        if not task.cancelled() and (error := task.exception()):
            self._shared.services.fail(error)

    @property
    def search(self) -> NoReturn:
        raise AssertionError("A query cannot wait.")

    def was_inherited(self, delivery: Delivery) -> bool:
        return False

    def vacate_slot(self, *, may_unload: bool) -> None:
        pass

    def request_slot(self) -> bool:
        return True

    def occupy_slot(self) -> None:
        pass

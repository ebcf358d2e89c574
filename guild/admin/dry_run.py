"""Replays one handler as far as its journal goes, with no way to write to Redis or to run a step."""

import asyncio
from collections.abc import Callable, Container, Sequence
from typing import Literal, NamedTuple

from guild.admin.unfinished import without_advice
from guild.handling.actor import Actor
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery
from guild.handling.results import NeedsNewerCode, Parked, Result, Retry
from guild.handling.run import Run
from guild.journal import activity
from guild.outbound.batch import Effect
from guild.outbound.declarations import Hosting

Verdict = Literal["parks", "unhosted", "undecided", "ok", "finished"]
"""From the most pressing to the least. A message is `finished` if it ended before it could be replayed."""

_UNWIND_SECONDS = 1.0


class Judgement(NamedTuple):
    verdict: Verdict
    why: str = ""


class DryRun:
    """The `InstanceAccess` of one replay, which is also its change queue and its empty mailbox.

    A handler can pass the end of its journal only by a commit, a further turn or a wait. Each of those comes
    through here, and stops the run once the replay is done.
    """

    epoch = 0
    last_read_at = None

    def __init__(
        self, hosting: Hosting, partition: int, delivery: Delivery, state: bytes | None, services: Services
    ) -> None:
        self.agent_id = hosting.spec.id
        self.key = delivery.key
        self.address = f"{self.agent_id}/{self.key}"
        self.partition_number = partition
        self.actor = Actor(hosting, self.key, services.settings)
        self.actor.saved = self.actor.good = state
        self.changes = self.search = self
        self.listeners: dict[Callable[[], None], Container[str]] = {}
        self._activity = activity.Activity(asyncio.get_running_loop())
        self._run = Run(delivery, self, services, self._activity)
        self._loaded = asyncio.Event()

    async def judge(self, timeout: float) -> Judgement:
        """The time limit starts once the journal is read, so a slow Redis is not blamed on the handler."""
        run = self._run
        task = self._activity.root = asyncio.create_task(self._execute())
        try:
            await self._loaded.wait()
            await asyncio.wait([task], timeout=timeout)
            return self._judgement(task.result() if task.done() else None, timeout)
        finally:
            if not task.done():
                run.life.interrupt("abandoned")
                await asyncio.wait([task], timeout=_UNWIND_SECONDS)
            self._activity.unwatch()
            await self.actor.close(run.services.log)

    async def _execute(self) -> Result:
        activity.current.set(self._activity)
        try:
            return await self._run.execute(before_handler=self._before_handler)
        finally:
            self._loaded.set()

    async def _before_handler(self) -> None:
        """Without a journal there is nothing to replay, and all of the handler's code would be new."""
        self._loaded.set()
        if self._stop_if_done():
            await asyncio.sleep(0)

    def _judgement(self, result: Result | None, timeout: float) -> Judgement:
        run = self._run
        assert run.checkpoints
        journal = run.checkpoints.journal
        if run.checkpoints.loading:
            return Judgement("undecided", "Its journal could not be read.")
        if not journal.stored or run.delivery.overruled_with:
            return Judgement("finished")
        if mismatch := result.error if isinstance(result, Parked) else run.life.mismatch:
            return Judgement("parks", without_advice(str(mismatch)))
        if isinstance(result, NeedsNewerCode):
            name = run.head["type"]
            return Judgement("unhosted", f"The file has no handler for {name}, and a later revision has.")
        if isinstance(result, Retry) and not journal.replay.caught_up:  # It parks at its last attempt.
            mismatch = journal.replay.mismatch(f"failed with {result.error.rstrip('.')},")
            return Judgement("parks", without_advice(str(mismatch)))
        if result is None and not journal.replay.done:
            where = "The handler" if self.actor.agent else "The agent's on_start"
            return Judgement(
                "undecided",
                f"{where} was still busy after {timeout:g} s with something that is not in the journal. "
                "Put slow work in a ctx.step(), or raise --timeout.",
            )
        return Judgement("ok")

    def _stop_if_done(self) -> bool:
        checkpoints, life = self._run.checkpoints, self._run.life
        done = checkpoints is None or checkpoints.journal.replay.done
        if done and not (life.interruption or life.over):
            life.interrupt("abandoned")
        return done

    # The instance

    def was_inherited(self, delivery: Delivery) -> bool:
        return True

    def vacate_slot(self, *, may_unload: bool) -> None:
        self._stop_if_done()

    def request_slot(self) -> bool:
        return not self._stop_if_done()

    def occupy_slot(self) -> None:
        pass

    # Its changes, which are all dropped

    def queue(self, delivery: Delivery, effects: Sequence[Effect]) -> None:
        pass

    def commit(
        self,
        delivery: Delivery,
        effects: Sequence[Effect],
        state: bytes | None = None,
        takes: Delivery | None = None,
    ) -> asyncio.Future[list[str]]:
        """A step starts only after the replay, once its commit is confirmed. That one never is.

        An earlier commit, such as that of streamed pieces, must be confirmed for the replay to go on.
        """
        confirmed: asyncio.Future[list[str]] = self._activity.loop.create_future()
        if not self._stop_if_done():
            confirmed.set_result([])
        return confirmed

    async def drain(self) -> None:
        pass

    def save_progress(self, delivery: Delivery) -> Effect:
        return lambda batch: None

    # Its mailbox

    async def find(
        self, name: str, wanted: Callable[[Delivery], bool], after: bytes
    ) -> tuple[Delivery | None, bytes]:
        return None, after

    async def has_all_by(self, until_ms: int) -> bool:
        return True

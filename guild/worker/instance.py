"""One instance in a worker: takes its messages one at a time, in inbox order.

An instance is in exactly one of these places, and only the arrows move it:

    loading -> quiet <-> host.ready -> host.working <-> host.blocked
                 |                        |
             host.idle                 set aside, while its partition is paused

It has a task only while it works, or waits in the journal. The task takes a few messages in a row.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from guild.core.outcomes import CANCELLED, Failure
from guild.handling.actor import Actor
from guild.handling.failures import dismiss
from guild.handling.mailbox import Delivery, Mailbox, id_of
from guild.handling.run import Run
from guild.worker.committer import Change

if TYPE_CHECKING:
    from guild.worker.partition import Partition
    from guild.worker.scheduler import Scheduler

_BURST_MESSAGES, _BURST_SECONDS = 32, 0.002
_REFILL, _REFILL_WHEN_FULL = 256, 32


class Instance:
    __slots__ = (
        "_holders", "_pause", "_slot", "active", "actor", "address", "arrivals", "host", "key",
        "mailbox", "partition", "run", "task", "uncommitted",
    )  # fmt: skip

    def __init__(self, partition: "Partition", key: str) -> None:
        self.partition = partition
        self.host: Scheduler = partition.host
        self.key = key
        self.address: str = f"{self.host.agent_id}/{key}"
        self.mailbox = Mailbox()
        self.actor: Actor = Actor(self.host.hosting, key, self.host.tenure.settings)
        self.active = True
        """Whether something is already due to move it on, so that a new message need not."""
        self.uncommitted = 0
        self.task: asyncio.Task[None] | None = None
        self.run: Run | None = None
        self.arrivals: list[asyncio.Event] = []
        """One for each `wait_for` in progress, set at each new message."""
        self._pause: asyncio.TimerHandle | None = None
        self._slot: asyncio.Future[None] | None = None
        self._holders: dict[str, Delivery] = {}

    # Messages in

    def begin(self, stored_state: bytes | None) -> None:
        self.actor.saved = self.actor.good = stored_state
        self.active = False
        self.wake()

    def accept(self, delivery: Delivery, *, spill: bool) -> bool:
        """Returns whether the message was kept in memory."""
        mailbox, head = self.mailbox, delivery.head
        contest = self._contest(delivery) if self.host.blueprint.competes and "reply" in head else None
        cancelled = head["conv"] in self.host.tenure.cancelled
        if spill and mailbox and not (contest or cancelled or delivery.progress or "control" in head):
            mailbox.append(delivery.entry_id)
            self.partition.spilled += 1
            kept = False
        else:
            if head.get("control") == "forget":
                self.overrule_all(None)
            mailbox.append(delivery)
            self.partition.hold(delivery)
            kept = True
        if cancelled:
            self.overrule(delivery, CANCELLED)
        elif contest:
            self._compete(delivery, *contest)
        for arrival in self.arrivals:
            arrival.set()
        if not self.active:
            self.wake()
        return kept

    def _contest(self, delivery: Delivery) -> tuple[str, str] | None:
        handler = Run(self, delivery).handler_if_valid()
        return (handler.name, handler.mark.busy) if handler and handler.mark.busy != "queue" else None

    def _compete(self, delivery: Delivery, handler: str, policy: str) -> None:
        holder = self._holders.get(handler)
        if holder and not (holder.finished or holder.verdict):
            if policy == "reject":
                busy = Failure(kind="busy", message=f"{self.address} is busy with another request.")
                return self.overrule(delivery, busy)
            self.overrule(
                holder, Failure(kind="superseded", message=f"A newer request to {self.address} won.")
            )
        self._holders[handler] = delivery
        return None

    # Ending messages from outside their handlers

    def overrule(self, delivery: Delivery, verdict: Failure) -> None:
        """End a message with this failure, stopping its handler if it has one."""
        delivery.verdict = verdict
        if delivery is not self.mailbox[0]:
            if not delivery.progress:
                dismiss(Run(self, delivery), verdict, in_turn=False)
        elif self.run:
            self.run.interrupt("superseded" if verdict.kind == "superseded" else "overruled")
        else:
            self.unblock()

    def overrule_all(self, conversations: set[str] | None) -> None:
        """Cancel the messages of these conversations, or every message."""
        for delivery in list(self.mailbox.loaded()):
            if conversations is None:
                if "control" not in delivery.head:
                    self.overrule(delivery, CANCELLED)
            elif delivery.head["conv"] in conversations:
                self.overrule(delivery, CANCELLED)

    def rewind(self, changes: list[Change]) -> None:
        """Undo changes that will never be committed. Their messages are handled again."""
        self.uncommitted -= len(changes)
        undone = [change.removes for change in changes if change.removes]
        for delivery in undone:
            delivery.finished = False
        if self.run:
            self.run.interrupt("abandoned")
        else:
            self.unblock()
        self.mailbox.put_back(undone)
        # Those made before the agent was started have no state to go back to.
        self.actor.go_back_to(
            next((each.state_before for each in changes if each.state_before), self.actor.good)
        )
        self.wake()
        self.host.pump()

    # Scheduling

    def wake(self) -> None:
        if self.active:
            return
        if self.mailbox:
            self.active = True
            self.host.idle.pop(self, None)
            self.host.ready.append(self)
        else:
            self.rest()

    def rest(self) -> None:
        """Become a candidate for eviction. Its state may be loaded again only once all of it is committed."""
        if not (self.active or self.mailbox or self.uncommitted or self.partition.paused):
            host = self.host
            host.idle[self] = monotonic()
            if len(host.idle) > host.tenure.settings.max_instances:
                host.evict()

    def take_turn(self) -> None:
        if self._slot is not None:
            self._slot.set_result(None)
            self._slot = None
            self.occupy_slot()
        elif self.task is None and self.partition.paused:
            self.active = False
        elif self.task is None:
            self.host.working.add(self)
            self.task = self._start(self._work())

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The caller is often another instance's task, whose context variables must not be inherited."""
        tenure = self.host.tenure
        return tenure.loop.create_task(work, context=tenure.context.copy())

    def block(self, seconds: float | None) -> None:
        """Leave the first message where it is for this long, or until `unblock`."""
        self.host.blocked.add(self)
        if seconds is not None:
            self._pause = self.host.tenure.loop.call_later(seconds, self.unblock)

    @property
    def retrying(self) -> bool:
        return self._pause is not None

    def reconsider(self) -> None:
        """The directory has changed or the clock has jumped, so what blocks it may be over, or shorter."""
        if self.task is None and self.retrying and isinstance(first := self.mailbox[0], Delivery):
            self._cancel_pause()
            self.block(max(first.track().retry_at - self.host.tenure.clock.now_ms(), 0) / 1000)
        else:
            self.unblock()

    def unblock(self) -> None:
        if self.task is None and self in self.host.blocked:
            self._cancel_pause()
            self.host.blocked.remove(self)
            self.host.ready.append(self)
            self.host.pump()

    def vacate_slot(self) -> None:
        """For a handler that starts to wait. Its message stops counting against the read-ahead too."""
        assert self.run
        self.host.working.remove(self)
        self.host.blocked.add(self)
        self.partition.let_go(self.run.delivery)
        self.host.pump()

    def occupy_slot(self) -> None:
        """Take a slot whether or not one is free."""
        if self.run and self in self.host.blocked:
            self.host.blocked.remove(self)
            self.host.working.add(self)
            self.partition.hold(self.run.delivery)
        if self._slot is not None:
            self._slot.set_result(None)
            self._slot = None
            self.host.ready.remove(self)

    async def wait_for_slot(self) -> None:
        if self in self.host.blocked:
            slot = self._slot
            if slot is None:
                slot = self._slot = self.host.tenure.loop.create_future()
                self.host.ready.append(self)
                self.host.pump()
            await asyncio.shield(slot)

    async def _work(self) -> None:
        host, mailbox = self.host, self.mailbox
        try:
            until, user = monotonic() + _BURST_SECONDS, None
            for count in range(_BURST_MESSAGES):
                if not mailbox or self.partition.paused:
                    break
                first = mailbox[0]
                if isinstance(first, bytes):
                    await self._refill()
                    continue
                last_user, user = user, first.head.get("user")
                if count and user != last_user:
                    break  # What one user's handler put in context variables must not reach another's.
                host.last_to_run = self.address
                # A failed TaskGroup leaves the task marked as cancelling, which no next handler may see.
                if not await Run(self, first).execute() or (self.task and self.task.cancelling()):
                    break
                if (now := monotonic()) > until:
                    if host.ready or host.last_to_run == self.address:
                        break
                    until = now + _BURST_SECONDS  # It has let others run, and nobody wants its slot.
        except Exception as error:
            host.tenure.fail(error)
        finally:
            self._end_task()

    def _end_task(self) -> None:
        self.task = None
        self.host.working.discard(self)
        if self not in self.host.blocked:
            self.active = False
            self.wake()
        self.host.pump()

    async def _refill(self) -> None:
        room = self.host.room()
        wanted = self.mailbox.next_spilled(_REFILL if min(room) > 0 else _REFILL_WHEN_FULL)
        self._load_spilled(await self.partition.fetch(wanted))

    async def search(self, wanted: Callable[[Delivery], bool], after: bytes) -> tuple[Delivery | None, bytes]:
        """The first wanted message behind an entry, and the entry behind which to search next time."""
        items = deque(self.mailbox.after(after))
        fetched: dict[bytes, Delivery | None] = {}
        while items:
            if isinstance(items[0], bytes) and items[0] not in fetched:
                fetched = await self.partition.fetch(
                    [i for i in islice(items, _REFILL) if isinstance(i, bytes)]
                )
            item = items.popleft()
            after, delivery = id_of(item), fetched[item] if isinstance(item, bytes) else item
            if delivery and not delivery.finished and wanted(delivery):
                if isinstance(item, bytes):
                    if item not in self.mailbox:
                        continue  # Another branch of the handler took it meanwhile.
                    self._load_spilled({item: delivery})
                return delivery, after
        return None, after

    def _load_spilled(self, fetched: dict[bytes, Delivery | None]) -> None:
        self.partition.spilled -= len(fetched)
        for delivery in self.mailbox.fill(fetched):
            self.partition.hold(delivery)

    # Leaving

    def evict(self) -> None:
        if self.key in self.host.hosting.ready_made:
            return
        if self.actor.needs_closing:
            # It keeps its place while it closes, so a new message waits and gets a new `on_start` after.
            self.active = True
            self.task = self._start(self._close_and_leave())
        else:
            del self.partition.instances[self.key]

    async def _close_and_leave(self) -> None:
        try:
            await self.actor.close(self.host.tenure.log)
        finally:
            if self.mailbox:
                self._end_task()
            else:
                self.partition.instances.pop(self.key, None)

    def stop(self) -> None:
        """Its partition is gone: stop its handler, and let nothing move it again."""
        self._cancel_pause()
        self.host.idle.pop(self, None)
        if self.run:
            self.run.interrupt("abandoned")
        elif self.task is None:
            self.host.blocked.discard(self)

    def _cancel_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None

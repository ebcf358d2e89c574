"""Decides how far one agent's inboxes are read ahead of its handlers. This is the worker's backpressure."""

from typing import Any

from guild.core.settings import Settings
from guild.streams.follower import Follower
from guild.worker.partitions.committer import Committer
from guild.worker.partitions.inbox import Inbox
from guild.worker.partitions.scheduler import Scheduler

_ENOUGH_READY = 128
_MOST_SPILLED = 2_000_000


class ReadAhead:
    def __init__(
        self, settings: Settings, scheduler: Scheduler[Any], committer: Committer, follower: Follower
    ) -> None:
        self.inboxes: list[Inbox] = []
        self.loading = 0
        """Instances whose state is being read."""
        self.throttled = False
        self._settings = settings
        self._scheduler = scheduler
        self._committer = committer
        self._follower = follower

    def room(self) -> tuple[int, int]:
        """What is left of the read-ahead, in messages and in bytes."""
        room, room_bytes = self._settings.read_ahead, self._settings.read_ahead_bytes
        for inbox in self.inboxes:
            room -= inbox.held
            room_bytes -= inbox.held_bytes
        return room, room_bytes

    def regulate(self) -> None:
        """Pause or resume the reading of the inboxes."""
        read = self._should_read()
        if read and not self.throttled:
            return
        self.throttled = not read
        (self._scheduler.on_none_ready.discard if read else self._scheduler.on_none_ready.add)(self.regulate)
        for inbox in self.inboxes:
            if inbox.feed and read and not inbox.held_back:
                self._follower.resume(inbox.feed)
            elif inbox.feed:
                inbox.feed.paused = True

    def close(self) -> None:
        self._scheduler.on_none_ready.discard(self.regulate)

    def hold_back(self, inbox: Inbox) -> None:
        inbox.held_back = True
        if inbox.feed:
            inbox.feed.paused = True

    def let_on(self, inbox: Inbox) -> None:
        inbox.held_back = False
        if inbox.feed and not self.throttled:
            self._follower.resume(inbox.feed)

    def _should_read(self) -> bool:
        settings, scheduler = self._settings, self._scheduler
        waiting = len(scheduler.blocked) + sum([len(inbox.sleepers.records) for inbox in self.inboxes])
        # A wait whose time is up can end only once its inbox has been read that far.
        if waiting >= settings.max_waiting and not any(inbox.behind for inbox in self.inboxes):
            return False
        return self.wants_more()

    def wants_more(self) -> bool:
        """True while a quarter of the read-ahead is free, or while what fills it cannot be worked on.

        In the second case, messages for instances that already have some are spilled. That is how the
        keys behind a flooded one keep moving.
        """
        settings, scheduler = self._settings, self._scheduler
        room, room_bytes = self.room()
        if room * 4 > settings.read_ahead and room_bytes * 4 > settings.read_ahead_bytes:
            return True
        return (
            len(scheduler.ready) + self.loading < (_ENOUGH_READY if room_bytes > 0 else 1)
            and len(self._committer.queue) * 2 < settings.read_ahead
            and sum(inbox.spilled for inbox in self.inboxes) < _MOST_SPILLED
        )

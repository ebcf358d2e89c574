"""One leased partition. It reads its inbox, and sorts the messages into its instances' mailboxes."""

import asyncio
from functools import partial

from guild.core.codec import codec_for
from guild.core.envelope import read_entry
from guild.core.errors import InvalidMessage
from guild.handling.mailbox import Delivery, Progress
from guild.outbound.batch import Batch
from guild.streams.broker import Entry, as_dict
from guild.streams.follower import Follower
from guild.worker.committer import Change
from guild.worker.inbox import Inbox
from guild.worker.instance import Collaborators, Instance


class Partition:
    def __init__(self, inbox: Inbox, shared: Collaborators, follower: Follower) -> None:
        self.inbox = inbox
        self.instances: dict[str, Instance] = {}
        self._shared = shared
        self._follower = follower
        self._progress: dict[bytes, Progress] = {}
        blueprint = shared.hosting.blueprint
        self._stateful = bool(blueprint.state_class or blueprint.custom_state)

    async def open(self) -> None:
        async for entry_id, record in self._shared.services.reads.progress(self.inbox.progress_key):
            self._progress[entry_id] = codec_for(Progress).load(record)
        self.inbox.feed = self._follower.follow(self.inbox.stream, b"0", self._accept)

    def working(self) -> list[Instance]:
        """Its instances that hold a concurrency slot."""
        return [each for each in self._shared.scheduler.working if each.inbox is self.inbox]

    def resume(self) -> None:
        """Let handlers start again, after a pause."""
        self.inbox.paused = False
        for instance in list(self.instances.values()):
            instance.wake()
        self._shared.scheduler.fill_slots()

    def stop(self) -> list[asyncio.Task[None]]:
        """Read no more, and interrupt every handler. Returns the tasks that have yet to unwind."""
        if self.inbox.feed:
            self._follower.drop(self.inbox.feed)
            self.inbox.feed = None
        for instance in self.instances.values():
            instance.stop()
        return [instance.task for instance in self.instances.values() if instance.task]

    def _accept(self, entries: list[Entry]) -> None:
        shared, instances, new = self._shared, self.instances, []
        room, room_bytes = shared.read_ahead.room()
        for entry_id, fields in entries:
            try:
                key, head, body = read_entry(fields)
            except InvalidMessage as error:
                self._reject_unreadable(entry_id, fields, str(error))
                continue
            instance = instances.get(key)
            if instance is None:
                instance = instances[key] = Instance(key, self.inbox, shared, instances)
                new.append(instance)
            delivery = Delivery(entry_id, key, head, body, self._progress.pop(entry_id, None))
            if instance.accept(delivery, spill=room <= 0 or room_bytes <= 0):
                room -= 1
                room_bytes -= len(body)
        if new and self._stateful:
            shared.read_ahead.loading += len(new)
            states = shared.services.reads.states(self.inbox.state_key, [instance.key for instance in new])
            states.add_done_callback(partial(self._loaded, new))
        else:
            for instance in new:
                instance.begin(None)
        shared.scheduler.fill_slots()
        shared.read_ahead.regulate()

    def _loaded(self, instances: list[Instance], states: asyncio.Future[list[bytes | None]]) -> None:
        shared = self._shared
        shared.read_ahead.loading -= len(instances)
        if error := states.exception():
            shared.services.fail(error)
            return
        for instance, state in zip(instances, states.result(), strict=True):
            instance.begin(state)
        shared.scheduler.fill_slots()
        shared.read_ahead.regulate()

    def _reject_unreadable(self, entry_id: bytes, fields: list[bytes], error: str) -> None:
        named, agent = as_dict(fields), self._shared.hosting.spec.id
        body = named[b"body"] if named.keys() == {b"key", b"head", b"body"} else b" ".join(fields)

        def move_to_dead_letters(batch: Batch) -> None:
            batch.remove_entries(self.inbox.stream, [entry_id])
            batch.add_dead_letter(
                agent, named.get(b"key", b""), named.get(b"head", b""), body, reason="unreadable", error=error
            )
            batch.count(f"{agent}:dead", 1)

        self._shared.services.log.error("An inbox entry became a dead letter", agent=agent, error=error)
        self._shared.committer.add(Change([move_to_dead_letters], self.inbox))

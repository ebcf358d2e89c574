"""One leased partition: reads its inbox into its instances' mailboxes."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

from guild.core.codec import codec_for
from guild.core.envelope import read_entry
from guild.core.errors import InvalidMessage
from guild.handling.mailbox import Delivery, Progress
from guild.outbound.batch import Batch
from guild.streams.broker import Entry, as_dict, entry_order
from guild.streams.follower import Feed
from guild.worker.committer import Change
from guild.worker.instance import Instance

if TYPE_CHECKING:
    from guild.worker.scheduler import Scheduler

_SUSPECTS = 256


class Partition:
    def __init__(self, host: "Scheduler", number: int, lease: str, *, abandoned: bool) -> None:
        keys, agent = host.tenure.keys, host.agent_id
        self.host: Scheduler = host
        self.number = number
        self.field = lease_field(agent, number)
        self.lease = lease
        self.inbox = keys.inbox(agent, number)
        self.state_key = keys.state(agent, number)
        self.progress_key = keys.progress(agent, number)
        self.instances: dict[str, Instance] = {}
        self.feed: Feed | None = None
        self.taken_at_ms = host.tenure.clock.now_ms()
        self.suspects = _SUSPECTS if abandoned else 0
        """How many more of the messages that the last owner left are marked before they run."""
        self.paused = False
        """Start no handler: the partition is about to change hands."""
        self.closed = False
        """Its release is queued. Whatever else is still to be done in it is the next owner's."""
        self.held = self.held_bytes = self.spilled = 0
        self._progress: dict[bytes, Progress] = {}

    async def open(self) -> None:
        tenure = self.host.tenure
        async for entry_id, record in tenure.broker.scan(self.progress_key):
            self._progress[entry_id] = codec_for(Progress).load(record)
        self.feed = tenure.follower.follow(self.inbox, b"0", self._accept)

    def hold(self, delivery: Delivery) -> None:
        """Count a message against the read-ahead."""
        self.held += 1
        self.held_bytes += len(delivery.body)

    def let_go(self, delivery: Delivery) -> None:
        self.held -= 1
        self.held_bytes -= len(delivery.body)

    async def fetch(self, entry_ids: list[bytes]) -> dict[bytes, Delivery | None]:
        """Read spilled messages again: the first ones, and as many as are of a moderate size together."""
        tenure = self.host.tenure
        found = await tenure.broker.fetch(self.inbox, entry_ids, tenure.settings.read_ahead_bytes // 64)
        return {
            entry_id: Delivery(entry_id, *read_entry(fields)) if fields else None
            for entry_id, fields in zip(entry_ids, found, strict=False)
        }

    async def catch_up(self, until_ms: int) -> None:
        """Wait briefly for the read to reach what had arrived by then. Under a backlog it may not."""
        tenure = self.host.tenure
        last = await tenure.broker.call(
            "XREVRANGE", self.inbox, until_ms - tenure.clock.skew_ms, "-", "COUNT", 1
        )
        for _ in range(100):
            if not last or not self.feed or entry_order(self.feed.cursor) >= entry_order(last[0][0]):
                return
            await asyncio.sleep(0.01)

    def _accept(self, entries: list[Entry]) -> None:
        host, instances, new = self.host, self.instances, []
        room, room_bytes = host.room()
        for entry_id, fields in entries:
            try:
                key, head, body = read_entry(fields)
            except InvalidMessage as error:
                self._bury_unreadable(entry_id, fields, str(error))
                continue
            instance = instances.get(key)
            if instance is None:
                instance = instances[key] = Instance(self, key)
                new.append(instance)
            delivery = Delivery(entry_id, key, head, body, self._progress.pop(entry_id, None))
            if instance.accept(delivery, spill=room <= 0 or room_bytes <= 0):
                room -= 1
                room_bytes -= len(body)
        if new and host.stateful:
            host.loading += len(new)
            states = host.tenure.broker.call("HMGET", self.state_key, *[instance.key for instance in new])
            states.add_done_callback(partial(self._loaded, new))
        else:
            for instance in new:
                instance.begin(None)
        host.pump()
        host.regulate()

    def _loaded(self, instances: list[Instance], states: asyncio.Future[Any]) -> None:
        host = self.host
        host.loading -= len(instances)
        if error := states.exception():
            return host.tenure.fail(error)
        for instance, state in zip(instances, states.result(), strict=True):
            instance.begin(state)
        host.pump()
        return host.regulate()

    def _bury_unreadable(self, entry_id: bytes, fields: list[bytes], error: str) -> None:
        named, agent = as_dict(fields), self.host.agent_id
        body = named[b"body"] if named.keys() == {b"key", b"head", b"body"} else b" ".join(fields)

        def bury(batch: Batch) -> None:
            batch.remove_entries(self.inbox, [entry_id])
            batch.add_dead_letter(
                agent, named.get(b"key", b""), named.get(b"head", b""), body, reason="unreadable", error=error
            )
            batch.count(f"{agent}:dead", 1)

        self.host.tenure.log.error("An inbox entry became a dead letter", agent=agent, error=error)
        self.host.tenure.committer.add(Change([bury], self))


def lease_field(agent: str, number: int) -> str:
    return f"{agent}:{number}"

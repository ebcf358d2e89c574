"""A leased partition's inbox, as its instances and the committer know it.

It has the partition's keys and lease, counts the messages that are in memory, and reads again those that
found no room there. Such a message is *spilled*: its mailbox holds only its entry id.
"""

from collections.abc import Callable

from guild.core.envelope import read_entry
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery, Mailbox
from guild.streams.broker import Entry, entry_order
from guild.streams.follower import Feed
from guild.streams.keys import Keys
from guild.worker.partitions.sleepers import Sleepers

PAGE, _PAGE_WHEN_FULL = 256, 32


class Inbox:
    def __init__(self, keys: Keys, agent_id: str, number: int, lease: str, services: Services) -> None:
        self.agent_id = agent_id
        self.number = number
        self.field = lease_field(agent_id, number)
        self.lease = lease
        self.epoch = int(lease.partition(" ")[0])
        self.stream = keys.inbox(agent_id, number)
        self.state_key = keys.state(agent_id, number)
        self.progress_key = keys.progress(agent_id, number)
        self.feed: Feed | None = None
        self.taken_at_ms = services.clock.now_ms()
        self.suspects = 0
        """How many more of the messages that a dead owner left are marked before they run."""
        self.paused = False
        """No handler may start, because the partition is about to change hands."""
        self.closed = False
        """Its release is queued. Whatever else is still to be done in it is the next owner's."""
        self.held_back = False
        """It is not read on until what was last read has been sorted."""
        self.sorted_up_to = b"0"
        self.behind: dict[str, int] = {}
        """The instances to wake once it has been read up to a time, with that time."""
        self.on_behind: Callable[[], None] | None = None
        self.sleepers = Sleepers()
        self.by_conversation: dict[str, dict[Delivery, None]] | None = None
        """The messages in memory, so that a cancel need not look at others. The first cancel starts it."""
        self.held = self.held_bytes = self.spilled = 0
        self._reads = services.reads
        self._clock = services.clock
        self._fetch_bytes = services.settings.read_ahead_bytes // 64

    def hold(self, delivery: Delivery) -> None:
        """Note that a message is in memory."""
        self.held += 1
        self.held_bytes += len(delivery.body)
        if self.by_conversation is not None:
            self.by_conversation.setdefault(delivery.head["conv"], {})[delivery] = None

    def let_go(self, delivery: Delivery) -> None:
        self.held -= 1
        self.held_bytes -= len(delivery.body)
        if self.by_conversation and (others := self.by_conversation.get(delivery.head["conv"])):
            others.pop(delivery, None)
            if not others:
                del self.by_conversation[delivery.head["conv"]]

    def count(self, delivery: Delivery, sign: int) -> None:
        """Stop or resume counting a message against the read-ahead, though it stays in memory."""
        self.held += sign
        self.held_bytes += sign * len(delivery.body)

    async def refill(self, mailbox: Mailbox, *, has_room: bool) -> None:
        """Bring the spilled messages at the front of a mailbox back into memory."""
        fetched = await self.fetch(mailbox.next_spilled(PAGE if has_room else _PAGE_WHEN_FULL))
        self.spilled -= len(fetched)
        for delivery in mailbox.fill(fetched):
            self.hold(delivery)

    async def fetch(self, entry_ids: list[bytes]) -> dict[bytes, Delivery | None]:
        return {
            entry_id: Delivery(entry_id, *read_entry(fields)) if fields else None
            for entry_id, fields in await self.fetch_entries(entry_ids)
        }

    async def fetch_entries(self, entry_ids: list[bytes]) -> list[Entry]:
        """The first of these, as many as are of a moderate size together. One that is gone has no fields."""
        found = await self._reads.entries(self.stream, entry_ids, self._fetch_bytes)
        return list(zip(entry_ids, found, strict=False))

    async def has_all_by(self, until_ms: int) -> bool:
        """Whether what had arrived by this time has been sorted into the mailboxes."""
        last = await self._reads.last_entry_by(self.stream, until_ms - self._clock.skew_ms)
        return not last or entry_order(self.sorted_up_to) >= entry_order(last)

    def wake_when_read(self, key: str, until_ms: int) -> None:
        self.behind[key] = min(until_ms, self.behind.get(key, until_ms))
        if self.on_behind:
            self.on_behind()


def lease_field(agent: str, number: int) -> str:
    return f"{agent}:{number}"

"""A leased partition's inbox, as its instances and the committer know it.

It has the partition's keys and lease, counts the messages that are in memory, and reads again those that
found no room there. Such a message is *spilled*: its mailbox holds only its entry id.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import islice

from guild.core.envelope import read_entry
from guild.handling.interfaces import Services
from guild.handling.mailbox import Delivery, Mailbox, id_of
from guild.streams.broker import entry_order
from guild.streams.follower import Feed
from guild.streams.keys import Keys

_PAGE, _PAGE_WHEN_FULL = 256, 32


class Inbox:
    def __init__(self, keys: Keys, agent_id: str, number: int, lease: str, services: Services) -> None:
        self.number = number
        self.field = lease_field(agent_id, number)
        self.lease = lease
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
        self.held = self.held_bytes = self.spilled = 0
        self._reads = services.reads
        self._clock = services.clock
        self._fetch_bytes = services.settings.read_ahead_bytes // 64

    def hold(self, delivery: Delivery) -> None:
        """Count a message against the read-ahead."""
        self.held += 1
        self.held_bytes += len(delivery.body)

    def let_go(self, delivery: Delivery) -> None:
        self.held -= 1
        self.held_bytes -= len(delivery.body)

    async def refill(self, mailbox: Mailbox, *, has_room: bool) -> None:
        """Bring the spilled messages at the front of a mailbox back into memory."""
        self._load(mailbox, await self._fetch(mailbox.next_spilled(_PAGE if has_room else _PAGE_WHEN_FULL)))

    async def search(
        self, mailbox: Mailbox, wanted: Callable[[Delivery], bool], after: bytes
    ) -> tuple[Delivery | None, bytes]:
        """The first wanted message behind an entry, and the entry behind which to search next time."""
        items = deque(mailbox.after(after))
        fetched: dict[bytes, Delivery | None] = {}
        while items:
            if isinstance(items[0], bytes) and items[0] not in fetched:
                fetched = await self._fetch([i for i in islice(items, _PAGE) if isinstance(i, bytes)])
            item = items.popleft()
            after, delivery = id_of(item), fetched[item] if isinstance(item, bytes) else item
            if delivery and not delivery.finished and wanted(delivery):
                if isinstance(item, bytes):
                    if item not in mailbox:
                        continue  # Another branch of the handler took it meanwhile.
                    self._load(mailbox, {item: delivery})
                return delivery, after
        return None, after

    async def catch_up(self, until_ms: int) -> None:
        """Wait briefly for the read to reach what had arrived by then. Under a backlog it may not."""
        last = await self._reads.last_entry_by(self.stream, until_ms - self._clock.skew_ms)
        for _ in range(100):
            if not last or not self.feed or entry_order(self.feed.cursor) >= entry_order(last):
                return
            await asyncio.sleep(0.01)

    async def _fetch(self, entry_ids: list[bytes]) -> dict[bytes, Delivery | None]:
        """The first of these messages, as many as are of a moderate size together."""
        found = await self._reads.entries(self.stream, entry_ids, self._fetch_bytes)
        return {
            entry_id: Delivery(entry_id, *read_entry(fields)) if fields else None
            for entry_id, fields in zip(entry_ids, found, strict=False)
        }

    def _load(self, mailbox: Mailbox, fetched: dict[bytes, Delivery | None]) -> None:
        self.spilled -= len(fetched)
        for delivery in mailbox.fill(fetched):
            self.hold(delivery)


def lease_field(agent: str, number: int) -> str:
    return f"{agent}:{number}"

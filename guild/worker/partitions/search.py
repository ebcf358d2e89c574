"""Finds the message that a `wait_for` wants among those that are queued at its instance.

It lists the queue's entry ids by type, once, so that a wait costs nothing for the messages of other types.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container

from guild.handling.mailbox import Delivery, Mailbox, id_of
from guild.streams.broker import entry_order
from guild.worker.partitions.inbox import PAGE, Inbox


class MailboxSearch:
    def __init__(self, key: str, mailbox: Mailbox, inbox: Inbox) -> None:
        self.listeners: dict[Callable[[], None], Container[str]] = {}
        self._key = key
        self._mailbox = mailbox
        self._inbox = inbox
        self._by_type: dict[str, list[bytes]] = {}
        """In inbox order. An id stays until a search finds that its message has gone."""
        self._unlisted: list[Delivery | bytes] = []
        """The oldest is last."""
        self._last_seen = b"0"
        self._lock = asyncio.Lock()

    def arrived(self, name: str | None) -> None:
        """Without a type, every listener hears."""
        for listener, wanted in self.listeners.items():
            if name is None or name in wanted:
                listener()

    async def find(
        self, name: str, wanted: Callable[[Delivery], bool], after: bytes
    ) -> tuple[Delivery | None, bytes]:
        fetched: dict[bytes, Delivery | None] = {}
        async with self._lock:
            self._forget_finished()
            ids = self._by_type.setdefault(name, [])
            while True:
                index = bisect_right(ids, entry_order(after), key=entry_order)
                if index == len(ids):
                    if await self._list_more():
                        continue
                    return None, after
                if (position := self._mailbox.position(ids[index])) is None:
                    del ids[index]
                    continue
                item = self._mailbox[position]
                if isinstance(item, bytes) and item not in fetched:
                    fetched = await self._inbox.fetch(ids[index : index + PAGE])
                    continue  # The mailbox may have changed meanwhile.
                delivery = fetched[item] if isinstance(item, bytes) else item
                if delivery and wanted(delivery):
                    if isinstance(item, bytes):
                        self._mailbox[position] = delivery
                        self._inbox.spilled -= 1
                        self._inbox.hold(delivery)
                    return delivery, after
                after = ids[index]

    async def has_all_by(self, until_ms: int) -> bool:
        if not (has_all := await self._inbox.has_all_by(until_ms)):
            self._inbox.wake_when_read(self._key, until_ms)
        return has_all

    async def _list_more(self) -> bool:
        """Returns False if all are listed."""
        if not self._unlisted:
            self._unlisted = self._mailbox.after(self._last_seen)
            if not self._unlisted:
                return False
            self._last_seen = id_of(self._unlisted[0])
        spilled = [item for item in self._unlisted[: -PAGE - 1 : -1] if isinstance(item, bytes)]
        fetched = await self._inbox.fetch(spilled) if spilled else {}
        while self._unlisted and (isinstance(item := self._unlisted[-1], Delivery) or item in fetched):
            self._unlisted.pop()
            if delivery := item if isinstance(item, Delivery) else fetched[item]:
                self._by_type.setdefault(delivery.head["type"], []).append(delivery.entry_id)
        return True

    def _forget_finished(self) -> None:
        first = entry_order(id_of(self._mailbox[0]))
        for name, ids in list(self._by_type.items()):
            del ids[: bisect_left(ids, first, key=entry_order)]
            if not ids:
                del self._by_type[name]

"""One leased partition. It reads its inbox, and sorts the messages into its instances' mailboxes.

Most messages are new, and are sorted as they are read. Two kinds need a look at Redis first: those that an
earlier owner had begun, and those of sleeping handlers, which must be fetched again. One task does that
for both, and the inbox is not read on meanwhile, so that each instance's messages keep their order.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import orjson

from guild.core.envelope import Head, read_entry
from guild.core.errors import InvalidMessage
from guild.core.outcomes import CANCELLED
from guild.handling.mailbox import Delivery, Progress
from guild.outbound.batch import Batch
from guild.streams.broker import Entry, as_dict, entry_order
from guild.streams.follower import Follower
from guild.worker.partitions.commits import Change
from guild.worker.partitions.inbox import PAGE, Inbox
from guild.worker.partitions.instance import Collaborators, Instance
from guild.worker.partitions.queries import Query

_IN_TURN = ("move", "control", "journal")
_NONE: Mapping[bytes, Any] = {}


class Partition:
    def __init__(
        self,
        inbox: Inbox,
        shared: Collaborators,
        follower: Follower,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self.inbox = inbox
        self.instances: dict[str, Instance] = {}
        self._shared = shared
        self._reads = shared.services.reads
        self._follower = follower
        self._spawn = spawn
        blueprint = shared.hosting.blueprint
        self._stateful = bool(blueprint.state_class or blueprint.custom_state or blueprint.maps)
        self._query_types = blueprint.queries
        self._queries: set[Query] = set()
        self._begun = 0
        """How many of the messages that earlier owners had begun are yet to be read."""
        self._last_inherited = (0, 0)
        self._trusted_epoch = inbox.epoch
        self._page: list[Entry] = []
        self._to_wake: dict[str, None] = {}
        self._heard: set[str] | None = None
        """The journals that were written to while a look at Redis was under way."""
        self._looking: asyncio.Task[None] | None = None
        self._rechecking: asyncio.Task[None] | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._missed = 0
        inbox.on_behind = self._catch_up

    async def open(self) -> None:
        inbox = self.inbox
        self._begun, last, epochs = await self._reads.inheritance(
            inbox.stream, inbox.progress_key, inbox.field
        )
        self._last_inherited = entry_order(last)
        # A worker of format 1 can leave a record of a wait that is over. So a record is trusted only if
        # every owner since its epoch has continued this chain, which those workers do not.
        if epochs and epochs[1] == inbox.epoch - 1:
            self._trusted_epoch = epochs[0]
        chain = partial(Batch.note_epochs, field=inbox.field, first=self._trusted_epoch, last=inbox.epoch)
        self._shared.committer.add(Change([chain], inbox))
        inbox.feed = self._follower.follow(inbox.stream, b"0", self._receive)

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
        for query in self._queries:
            query.stop()
        return [each.task for each in self.instances.values() if each.task] + [q.task for q in self._queries]

    # News

    def cancel(self, conversation: str) -> None:
        if (index := self.inbox.by_conversation) is None:
            index = self.inbox.by_conversation = {}
            for instance in self.instances.values():
                for delivery in instance.mailbox.loaded():
                    index.setdefault(delivery.head["conv"], {})[delivery] = None
        for delivery in list(index.get(conversation, ())):
            if not delivery.finished:
                self.instances[delivery.key].overrule(delivery, CANCELLED)
        for key in self.inbox.sleepers.in_conversation(conversation):
            self._wake(key)

    def journal_changed(self, journal_id: str) -> None:
        if self._heard is not None:
            self._heard.add(journal_id)
        if key := self.inbox.sleepers.with_journal(journal_id):
            self._wake(key)

    def signals_missed(self) -> None:
        """Any journal may have changed, so ask Redis which of the sleeping handlers still wait."""
        self._missed += 1
        if self._rechecking is None:
            self._rechecking = self._spawn(self._recheck())

    async def _recheck(self) -> None:
        sleepers, checked = self.inbox.sleepers, 0
        while checked != self._missed:
            checked, keys = self._missed, iter(list(sleepers.records))
            while page := list(islice(keys, 1000)):
                page = [key for key in page if key in sleepers.records]
                waits = await self._reads.waits([sleepers.journal_id(key) for key in page])
                for key, wait in zip(page, waits, strict=True):
                    if wait is None:
                        self._wake(key)
        self._rechecking = None

    def _catch_up(self) -> None:
        self._catching_up = self._catching_up or self._spawn(self._wake_when_read())

    async def _wake_when_read(self) -> None:
        inbox = self.inbox
        while inbox.feed and inbox.behind:
            await asyncio.sleep(0.01)
            until_ms = max(inbox.behind.values())
            # Redis is asked each time, since the entry that it named last time may have been removed.
            while inbox.feed and not await inbox.has_all_by(until_ms):
                self._shared.read_ahead.regulate()
                await asyncio.sleep(0.02)
            for key in [key for key, wanted_ms in inbox.behind.items() if wanted_ms <= until_ms]:
                del inbox.behind[key]
                if instance := self.instances.get(key):
                    instance.search.arrived(None)
                if key in inbox.sleepers.records:
                    self._wake(key)
        self._catching_up = None

    def _wake(self, key: str) -> None:
        if instance := self.instances.get(key):
            instance.rouse()
        else:
            self._to_wake[key] = None
            self._looking = self._looking or self._spawn(self._look_up())

    # Reading

    def _receive(self, entries: list[Entry]) -> None:
        if self._begun > 0 and entry_order(entries[0][0]) > self._last_inherited:
            self._begun = 0
        if self._begun > 0 or (self.inbox.sleepers.records and self._out_of_memory(_keys(entries))):
            self._page = entries
            self._shared.read_ahead.hold_back(self.inbox)
            self._looking = self._looking or self._spawn(self._look_up())
        else:
            self.inbox.sorted_up_to = entries[-1][0]
            self._sort(entries)

    def _out_of_memory(self, keys: Iterable[str]) -> list[str]:
        """Those that have a sleeping handler and no instance."""
        sleeping = self.inbox.sleepers.records
        return [key for key in dict.fromkeys(keys) if key in sleeping and key not in self.instances]

    async def _look_up(self) -> None:
        while self.inbox.feed and (self._page or self._to_wake):
            if self._page or self._shared.read_ahead.wants_more():
                await self._look_up_some()
            else:
                await asyncio.sleep(0.005)
        self._looking = None

    async def _look_up_some(self) -> None:
        """Sort the page that was held back, or else the messages of some handlers that are to wake."""
        sleepers, page, missed = self.inbox.sleepers, self._page, self._missed
        woken = [] if page else list(islice(self._to_wake, PAGE))
        for key in woken:
            del self._to_wake[key]
        self._heard = heard = set[str]()
        progress, waits = await self._read_progress(page if self._begun > 0 else [])
        self._begun -= len(progress)
        fetched: dict[str, Entry | None] = {}
        # While some are fetched, others can fall asleep.
        while keys := [key for key in self._out_of_memory([*woken, *_keys(page)]) if key not in fetched]:
            found = await self.inbox.fetch_entries([sleepers.entry_id(key) for key in keys])
            more_progress, more_waits = await self._read_progress([entry for entry in found if entry[1]])
            fetched |= {key: entry if entry[1] else None for key, entry in zip(keys, found, strict=False)}
            progress |= more_progress
            waits |= more_waits
        self._heard = None
        if not self.inbox.feed:
            return
        for key in fetched:
            sleepers.discard(key)
        asleep = {
            entry_id: wait
            for entry_id, wait in waits.items()
            if missed == self._missed and progress[entry_id].journal not in heard and self._may_sleep(wait)
        }
        self._sort([*filter(None, fetched.values()), *page], progress, asleep)
        if page:
            self._page, self.inbox.sorted_up_to = [], page[-1][0]
            self._shared.read_ahead.let_on(self.inbox)

    async def _read_progress(
        self, entries: list[Entry]
    ) -> tuple[dict[bytes, Progress], dict[bytes, dict[str, Any]]]:
        """The progress of those messages that have any, and the record of those whose handlers wait."""
        entry_ids = [entry_id for entry_id, _ in entries]
        records = await self._reads.progress(self.inbox.progress_key, entry_ids)
        progress = {
            each: Progress.from_json(record)
            for each, record in zip(entry_ids, records, strict=True)
            if record
        }
        journals = {entry_id: each.journal for entry_id, each in progress.items() if each.journal}
        waits = await self._reads.waits(list(journals.values()))
        return progress, {
            each: orjson.loads(wait) for each, wait in zip(journals, waits, strict=True) if wait
        }

    def _may_sleep(self, wait: dict[str, Any]) -> bool:
        """A parked handler is tried again by each new owner, since that one may have other code."""
        trusted = self.inbox.epoch if "mismatch" in wait else self._trusted_epoch
        cancelled = wait["conversation"] in self._shared.services.cancelled
        return bool(wait.get("sleeps")) and wait["epoch"] >= trusted and not cancelled

    def _sort(
        self,
        entries: list[Entry],
        progress: Mapping[bytes, Progress] = _NONE,
        asleep: Mapping[bytes, dict[str, Any]] = _NONE,
    ) -> None:
        shared, instances, new = self._shared, self.instances, []
        room, room_bytes = shared.read_ahead.room()
        counts = Counter(fields[1] for _, fields in entries) if asleep else _NONE
        for entry_id, fields in entries:
            wait = asleep.get(entry_id) if asleep else None
            if wait:
                begun = progress[entry_id]
                self.inbox.sleepers.add(begun.key, entry_id, str(begun.journal), wait["conversation"])
                if counts[fields[1]] == 1:
                    continue
            try:
                key, head, body = read_entry(fields)
            except InvalidMessage as error:
                self._reject_unreadable(entry_id, fields, str(error))
                continue
            if self._query_types and self._is_query(head) and entry_id not in progress:
                self._answer(Delivery(entry_id, key, head, body))
                room -= 1
                continue
            instance = instances.get(key)
            if instance is None:
                instance = instances[key] = Instance(key, self.inbox, shared, instances)
                new.append(instance)
            delivery = Delivery(entry_id, key, head, body, progress.get(entry_id) if progress else None)
            if "journal" in head:
                delivery.track().journal = head["journal"]
            if wait:
                instance.takes = wait["takes"]
            if instance.accept(delivery, spill=room <= 0 or room_bytes <= 0):
                room -= 1
                room_bytes -= len(body)
        if new and self._stateful:
            shared.read_ahead.loading += len(new)
            states = self._reads.states(self.inbox.state_key, [instance.key for instance in new])
            states.add_done_callback(partial(self._loaded, new))
        else:
            for instance in new:
                instance.begin(None)
        shared.scheduler.fill_slots()
        shared.read_ahead.regulate()

    def _is_query(self, head: Head) -> bool:
        return head["type"] in self._query_types and "reply" in head and head.keys().isdisjoint(_IN_TURN)

    def _answer(self, delivery: Delivery) -> None:
        self._queries.add(query := Query(delivery, self.inbox, self._shared))
        query.task.add_done_callback(lambda _: self._answered(query, delivery))

    def _answered(self, query: Query, delivery: Delivery) -> None:
        self._queries.remove(query)
        if query.must_run_again:
            self.inbox.count(delivery, -1)
            self._answer(delivery)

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
        named, agent = as_dict(fields), self.inbox.agent_id
        body = named[b"body"] if named.keys() == {b"key", b"head", b"body"} else b" ".join(fields)

        def move_to_dead_letters(batch: Batch) -> None:
            batch.remove_entries(self.inbox.stream, [entry_id])
            batch.add_dead_letter(
                agent, named.get(b"key", b""), named.get(b"head", b""), body, reason="unreadable", error=error
            )
            batch.count(f"{agent}:dead", 1)

        self._shared.services.log.error("An inbox entry became a dead letter", agent=agent, error=error)
        self._shared.committer.add(Change([move_to_dead_letters], self.inbox))


def _keys(entries: list[Entry]) -> Iterable[str]:
    return (fields[1].decode(errors="replace") for _, fields in entries)

"""`Connection` holds what `Guild`, `User` and the admin queries share: the broker, writer and listener.

A client has one for each shard. It starts from the first, and `at` leads to the one that has a key.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from guild.client.crossings import Crossings
from guild.client.idempotency import MessageIdentity
from guild.client.listener import Listener
from guild.client.writer import QueuedWriter
from guild.core.codec import codec_for
from guild.core.directory import AgentInfo, Directory
from guild.core.envelope import Head, set_user
from guild.core.ids import DEFAULT_KEY, AgentId, partition_of
from guild.core.messages import encode
from guild.core.settings import Settings
from guild.core.shards import shard_of, shards_named
from guild.core.threads import check_thread_id, split_key
from guild.core.users import ChatRequest
from guild.handling.observer import Observer
from guild.outbound.batch import Batch, Effect, new_head
from guild.outbound.catalog import Catalog
from guild.streams.broker import Broker
from guild.streams.commands import instances
from guild.streams.shards import Shards, if_reachable

_PATIENCE = 1.0
"""How long a shard may hold up a call that can do without it."""


class Connection:
    def __init__(
        self,
        broker: Broker,
        catalog: Catalog,
        declare: Callable[[], Awaitable[None]],
        observer: Observer | None,
        crossings: Crossings | None,
    ) -> None:
        self.broker = broker
        self.keys = broker.keys
        self.catalog = catalog
        self.writer = QueuedWriter(broker, catalog, declare, crossings)
        self.listener = Listener(broker)
        self.shards = [self]
        self._observer = observer
        self._crossings = crossings

    @classmethod
    def to(
        cls,
        shards: Shards,
        catalog: Catalog,
        declare: Callable[[], Awaitable[None]],
        observer: Observer | None,
    ) -> "Connection":
        """Make one for each shard, and return the first. `catalog` is that one's."""
        crossings = Crossings(shards, catalog.settings) if len(shards) > 1 else None
        connections = [
            cls(broker, catalog.for_shard(n) if n else catalog, declare, observer, crossings)
            for n, broker in enumerate(shards)
        ]
        for connection in connections:
            connection.shards = connections
        return connections[0]

    def at(self, key: str) -> "Connection":
        return self.shards[shard_of(key, len(self.shards))]

    def named(self, home: str | None) -> "list[Connection]":
        """Those of the shards that a record's `home` may mean."""
        return [self.shards[number] for number in shards_named(home, len(self.shards))]

    async def flush(self) -> None:
        """Have the other shards catch up with what this one has committed, unless they are down."""
        if self._crossings:
            await self._crossings.flush_all(self.keys.shard)

    async def bring_in(self) -> None:
        """Have this shard catch up with what all the others have committed."""
        if self._crossings:
            await self._crossings.bring_in(self.keys.shard)

    def write_after(self, read: asyncio.Future[Any]) -> None:
        """Write nothing more until this read is done. If this shard is down, the others wait only briefly."""
        self.writer.after(read)
        if self._crossings and not self.broker.seems_down:
            briefly = asyncio.ensure_future(asyncio.wait([read], timeout=_PATIENCE))
            for other in self.shards:
                other.writer.after(briefly)

    async def write_everywhere(self, effect: Effect) -> None:
        """Apply an effect in each shard. If one is down, the others have it all the same."""
        for outcome in await asyncio.gather(
            *(shard.writer.submit(effect) for shard in self.shards), return_exceptions=True
        ):
            if isinstance(outcome, BaseException):
                raise outcome

    async def directory(self) -> Directory:
        """With the workers of all the shards that can be reached."""

        async def read(broker: Broker) -> Directory:
            return await self.shards[broker.keys.shard].catalog.with_workers()

        reads = [if_reachable(each.broker, read, _PATIENCE) for each in self.shards if self._crossings]
        if found := [each for each in await asyncio.gather(*reads) if each is not None]:
            return Directory(
                found[0], {worker.id: worker for each in found for worker in each.workers}.values()
            )
        return await self.catalog.with_workers()

    @property
    def settings(self) -> Settings:
        return self.catalog.settings

    def compose(
        self,
        destination: object,
        message: object,
        idempotency_key: str | None,
        user: str | None = None,
        thread: str | None = None,
    ) -> tuple[MessageIdentity, Head, bytes]:
        """Encode a client's message, and give it the head of a new conversation."""
        name, body = encode(message, self.catalog.settings)
        identity = self.writer.identify(destination, idempotency_key, name, body)
        head = new_head(identity.message_id, name, user, thread)
        if self._observer:
            self._observer.stamp(head)
        return identity, head, body

    def address(
        self,
        to: AgentId,
        message: object,
        idempotency_key: str | None,
        delay_ms: int = 0,
        at_ms: int | None = None,
    ) -> tuple[MessageIdentity, Head, Effect]:
        """Compose a message for one instance, and return the effect that delivers it too.

        A `ChatRequest`, or a message for a user's proxy, is sent in that user's name.
        """
        user = thread = None
        if type(message) is ChatRequest and message.user_id != DEFAULT_KEY:
            user, thread = message.user_id, message.thread_id and check_thread_id(message.thread_id)
        identity, head, body = self.compose(to, message, idempotency_key, user, thread)

        def deliver(batch: Batch) -> None:
            if batch.directory[to.type].proxy and to.key != DEFAULT_KEY:
                set_user(head, *split_key(to.key))
            if "thread" in head:
                batch.touch_thread(head["user"], head["thread"])
            batch.deliver_after(to, head, body, delay_ms, at_ms)

        return identity, head, deliver

    async def stored_agent(self, agent_id: str) -> AgentInfo:
        """An agent that may have state, as one that was removed may."""
        await self.catalog.refresh()
        return self.catalog.about.retired.get(agent_id) or await self.catalog.agent(agent_id)

    async def read_state(self, instance: AgentId, expect: type | None = None) -> Any:
        shard = self.at(instance.key)
        agent = await shard.stored_agent(instance.type)
        partition = partition_of(instance.key, agent.partitions)
        stored = await instances.state(shard.broker, agent.id, partition, instance.key)
        if stored is None:
            return None
        return codec_for(expect, "state").load(stored) if expect else dict(codec_for(Any).load(stored))

    async def close(self) -> None:
        """Close the connections of all shards."""
        async with AsyncExitStack() as exits:
            for shard in self.shards:
                exits.push_async_callback(shard.listener.close)
            if self._crossings:
                exits.push_async_callback(self._crossings.close)
            await asyncio.gather(*(shard.writer.close() for shard in self.shards))

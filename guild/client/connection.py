"""`Connection` holds what `Guild`, `User` and the admin queries share: the broker, writer and listener."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from guild.client.idempotency import MessageIdentity
from guild.client.listener import Listener
from guild.client.writer import QueuedWriter
from guild.core.codec import codec_for
from guild.core.directory import AgentInfo
from guild.core.envelope import Head, set_user
from guild.core.errors import AskTimeout
from guild.core.ids import DEFAULT_KEY, AgentId, partition_of
from guild.core.messages import encode
from guild.core.settings import Settings
from guild.core.threads import check_thread_id, split_key
from guild.core.users import ChatRequest
from guild.handling.observer import Observer
from guild.outbound.batch import Batch, Effect, new_head
from guild.outbound.catalog import Catalog
from guild.outbound.screens import touch_thread
from guild.streams.broker import Broker
from guild.streams.commands import instances


class Connection:
    def __init__(
        self,
        broker: Broker,
        catalog: Catalog,
        declare: Callable[[], Awaitable[None]],
        observer: Observer | None,
    ) -> None:
        self.broker = broker
        self.keys = broker.keys
        self.catalog = catalog
        self.writer = QueuedWriter(broker, catalog, declare)
        self.listener = Listener(broker)
        self._observer = observer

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
                touch_thread(batch, batch.settings, head["user"], head["thread"])
            batch.deliver_after(to, head, body, delay_ms, at_ms)

        return identity, head, deliver

    async def stored_agent(self, agent_id: str) -> AgentInfo:
        """An agent that may have state, as one that was removed may."""
        await self.catalog.refresh()
        return self.catalog.about.retired.get(agent_id) or self.catalog.directory[agent_id]

    async def read_state(self, instance: AgentId, expect: type | None = None) -> Any:
        agent = await self.stored_agent(instance.type)
        partition = partition_of(instance.key, agent.partitions)
        stored = await instances.state(self.broker, agent.id, partition, instance.key)
        if stored is None:
            return None
        return codec_for(expect, "state").load(stored) if expect else dict(codec_for(Any).load(stored))

    async def wait_idle(self, timeout: float) -> None:
        catalog = self.catalog
        deadline, pause = monotonic() + timeout, 0.002
        while True:
            inboxes = [
                (agent.id, number) for agent in catalog.directory for number in range(agent.partitions)
            ]
            left = await self.broker.work_left(catalog.version, [self.keys.inbox(*each) for each in inboxes])
            if left is None:
                await catalog.refresh()
            elif not left[0]:
                return
            elif monotonic() > deadline:
                busy = sorted({agent for (agent, _), length in zip(inboxes, left[1], strict=True) if length})
                raise AskTimeout(
                    f"The guild is still busy after {timeout:g} s, at "
                    f"{', '.join(busy) or 'its timers'}. `guild status` says what is stuck."
                )
            else:
                await asyncio.sleep(pause := min(pause * 1.5, 0.05))

    async def close(self) -> None:
        try:
            await self.writer.close()
        finally:
            await self.listener.close()

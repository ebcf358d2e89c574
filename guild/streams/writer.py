"""Sends numbered batches of effects, one at a time, so that a repeat changes nothing."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import orjson

from guild.core.errors import BrokerError
from guild.streams.broker import Broker
from guild.streams.effects import Effects
from guild.streams.health import wait_refusal
from guild.streams.link import Link, NoReply
from guild.streams.wire import Command


class BatchResult(NamedTuple):
    """A script's reply: `ok` with the guards that failed, or a refusal with its details."""

    status: str
    details: list[str]


class Fence(NamedTuple):
    """What must still be true of a partition for a commit to count."""

    field: str
    lease: str
    inbox: str
    entry_id: str


class Writer:
    """Writes batches under an id of its own. Redis records its last batch, and so can ignore a repeat."""

    def __init__(self, broker: Broker, link: Link, ttl_ms: int) -> None:
        self.link = link
        self.ttl_ms = ttl_ms
        self._broker = broker
        self._can_wait = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Take a new id. Whether the last batch was applied stays on record under the old one."""
        self.id = secrets.token_hex(8)
        self.key = self._broker.keys.writer(self.id)
        self.number = 0

    async def commit(
        self, effects: Effects, version: str, *, fences: Sequence[Fence], conversations: Collection[str]
    ) -> BatchResult:
        """Write what a worker's handlers did, if the fences hold and no conversation is cancelled."""
        checks = [(fence.field, fence.lease, effects.index(fence.inbox), fence.entry_id) for fence in fences]
        return await self._run(
            "commit", effects, version, orjson.dumps(checks), orjson.dumps([*conversations])
        )

    async def send(
        self,
        effects: Effects,
        version: str,
        *,
        load: Sequence[tuple[str, int, int]],
        max_backlog: int,
        replicas: int,
    ) -> BatchResult:
        """Write a client's new messages, unless a recipient's backlog or Redis's memory is full.

        `load` has each recipient's id, its count of messages in the batch, and its count of partitions.
        """
        inbox = effects.keys.inbox
        checks = [
            (agent, count, [effects.index(inbox(agent, number)) for number in range(partitions)])
            for agent, count, partitions in load
        ]
        return await self._run("send", effects, version, orjson.dumps(checks), max_backlog, replicas)

    async def amend(self, effects: Effects, version: str, *, replicas: int) -> BatchResult:
        """Write a client's changes that add no work, such as a cancel, even when memory is full."""
        return await self._run("amend", effects, version, "", "", replicas)

    async def delete_record(self) -> None:
        """Delete the record of the last batch. That is safe only if no copy of the batch can still arrive."""
        await self.link.call("DEL", self.key)

    async def _run(
        self, script: str, effects: Effects, version: str, first: Any, second: Any, replicas: int = 0
    ) -> BatchResult:
        if replicas and not self._can_wait:
            if refusal := await wait_refusal(self._broker):
                raise BrokerError(f"Nothing was sent, since settings.wait_replicas needs WAIT. {refusal}")
            self._can_wait = True
        keys = (*effects.fixed_keys(self.key), *effects.named)
        args = (self.ttl_ms, version, first, second, *effects.pack())
        while True:
            self.number += 1
            result = await self._exchange(self._broker.script(script, keys, (self.number, *args)), replicas)
            if result.status != "paused":
                return result
            await self._wait_for_backup()

    async def _wait_for_backup(self) -> None:
        """Wait until a backup has ended its pause or let it run out. A batch is too large to poll with."""
        look = [("HGET", self._broker.keys.meta, "pause"), ("TIME",)]
        while True:
            await asyncio.sleep(0.05)
            match await self.link.exchange(look):
                case [bytes(pause), [seconds, _]] if int(pause.split()[0]) > int(seconds) * 1000:
                    pass
                case _:
                    return

    async def _exchange(self, command: Command, replicas: int) -> BatchResult:
        reply = await replicated(self.link, command, replicas, wrote=lambda reply: reply.startswith(b"ok"))
        status, *details = reply.decode().split(" ")
        return BatchResult(status, details)


async def replicated(
    link: Link, command: Command, replicas: int, wrote: Callable[[Any], bool] = lambda _: True
) -> Any:
    """Run a command, and return its reply once this many replicas have what it wrote."""
    patience = link.timeout if replicas else 0
    wait = [("WAIT", replicas, int(patience * 1000))] if replicas else []
    connections = max(link.connections, 1)
    reply, *copies = await link.exchange([command, *wait], patience)
    if isinstance(reply, Exception):
        if link.connections > connections and link.patience is not None:
            raise NoReply(f"The first try got no reply, and the second was refused: {reply}")
        raise reply
    if copies and wrote(reply) and (isinstance(copies[0], Exception) or copies[0] < replicas):
        raise NoReply(
            f"The primary has it, but settings.wait_replicas is {replicas} and WAIT gave {copies[0]}."
        )
    return reply

"""One connection to Redis, with its deadlines and its retries.

Every command that Guild sends is safe to repeat, so a link repeats whatever got no reply.
"""

import asyncio
import random
from collections.abc import Sequence
from time import monotonic
from typing import Any

from guild.core.errors import BrokerError, Overloaded, Unavailable
from guild.core.log import get_logger
from guild.streams.connect.connector import Connector
from guild.streams.connect.refusals import Rejection, explain, rejection_in
from guild.streams.scripts import with_source
from guild.streams.wire import Command, ReplyError, Wire

_SLOT_IS_MOVING = ("TRYAGAIN", "ASK")


class ServerChanged(BrokerError):
    """A pinned link reached another server, which may lack what the first one acknowledged."""


class NoReply(Unavailable):
    """Redis went away after the commands were written, so it may have run them."""


class _NotRun(Exception):
    """Redis refused a command for a reason that ends by itself, before a script's first write."""

    def __init__(self, rejection: Rejection) -> None:
        self.rejection = rejection


class Link:
    """A connection that reconnects and retries. It serves one caller at a time.

    A call gives up after `patience` seconds, or goes on until it is cancelled if that is None. A link that
    is pinned to a server's identity raises `ServerChanged` when it reaches any other server.
    """

    def __init__(
        self,
        connector: Connector,
        *,
        timeout: float,
        patience: float | None,
        pinned: bool = False,
        identity: str | None = None,
    ) -> None:
        self.timeout = timeout
        self.patience = patience
        self.identity = identity
        self.connections = 0
        """How many times it has connected."""
        self.failing = False
        """Whether its last try failed."""
        self.retrying = False
        """Whether it is trying again now."""
        self._connector = connector
        self._pinned = pinned
        self._wire: Wire | None = None

    async def call(self, *command: Any, block: float = 0) -> Any:
        """Run one command. `block` is how many seconds the command itself may wait in Redis."""
        (reply,) = await self.exchange((command,), block)
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def exchange(self, commands: Sequence[Command], block: float = 0) -> list[Any]:
        """Run commands in one round trip. One that Redis refuses has a `GuildError` as its reply."""
        started, pause, written = monotonic(), 0.01, False
        while True:
            try:
                wire = self._wire or await self._connect()
                replying = wire.exchange(commands, self.timeout + block)
                was_written, written = written, True
                replies = await replying
                if ReplyError in map(type, replies):
                    replies = await self._with_refusals(wire, commands, replies, block)
            except _NotRun as refusal:
                failure: OSError = refusal.rejection
                written = was_written or len(commands) > 1
            except OSError as error:
                failure = error
                self.close()
            except BaseException:
                self.retrying = False
                self.close()
                raise
            else:
                self.failing = self.retrying = False
                return replies
            lasting = isinstance(failure, Rejection) and failure.lasting
            if self.patience is not None and (lasting or monotonic() - started + pause > self.patience):
                self.failing, self.retrying = True, False
                kind = failure.error if isinstance(failure, Rejection) else Unavailable
                raise (NoReply if written else kind)(self._describe(failure))
            if not self.failing and self.patience is None:
                get_logger().warning(
                    "Redis is away; trying again",
                    redis=str(self._connector.location),
                    why=self._describe(failure),
                )
            self.failing = self.retrying = True
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 0.5)

    def close(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()

    async def _connect(self) -> Wire:
        self._wire, identity = await self._connector.connect(self.timeout)
        if self._pinned and (identity != self.identity or (identity is None and self.connections)):
            raise ServerChanged("Redis has restarted or failed over, or does not say whether it has.")
        self.identity = identity
        self.connections += 1
        return self._wire

    def _describe(self, failure: OSError) -> str:
        server = f"Redis at {self._connector.location}"
        if isinstance(failure, Rejection):
            return f"{server} {failure}"
        problem = str(failure).rstrip(".") or f"no connection within {self.timeout:g} s"
        return f"{server} cannot be reached: {problem}. Check that it is running, and the URL."

    async def _with_refusals(
        self, wire: Wire, commands: Sequence[Command], replies: list[Any], block: float
    ) -> list[Any]:
        if any(isinstance(reply, ReplyError) and reply.code == "NOSCRIPT" for reply in replies):
            # All of them again, so that they still run in order.
            replies = await wire.exchange(list(map(with_source, commands)), self.timeout + block)
        return [self._refusal(reply) if isinstance(reply, ReplyError) else reply for reply in replies]

    def _refusal(self, error: ReplyError) -> Exception:
        location = self._connector.location
        if error.code == "MOVED" and location.kind != "cluster":
            return BrokerError(f"Redis at {location} is part of a Cluster. Use a redis+cluster:// URL.")
        if rejection := rejection_in(error):
            self.close()  # The next connection may lead to another server.
            raise _NotRun(rejection)
        if error.code in _SLOT_IS_MOVING:
            raise _NotRun(Rejection("is moving the guild's Cluster slot. Try again when the move has ended."))
        if error.code == "OOM":
            return Overloaded(
                "Redis is at its maxmemory. Try again once the backlog has drained, or raise it."
            )
        return BrokerError(f"Redis at {location} refused a command: {explain(error)}")

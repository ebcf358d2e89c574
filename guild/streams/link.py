"""One connection to Redis, with its deadlines and its retries.

Every command that Guild sends is safe to repeat, so a link repeats whatever got no reply.
"""

import asyncio
import random
import re
import ssl
from collections.abc import Sequence
from time import monotonic
from typing import Any

from guild.core.errors import BrokerError, Overloaded, Unavailable
from guild.core.log import get_logger
from guild.streams.connector import Connector, LoginRefused
from guild.streams.scripts import with_source
from guild.streams.wire import Command, ReplyError, Wire

# Refusals that end by themselves, and that come before a script's first write.
_SLOT_IS_MOVING = ("TRYAGAIN", "ASK")
_CONNECT_AGAIN = re.compile(
    "MOVED|READONLY|CLUSTERDOWN|MASTERDOWN|UNBLOCKED|LOADING|BUSY|MISCONF|NOREPLICAS|NOAUTH"
)


class ServerChanged(BrokerError):
    """A pinned link reached another server, which may lack what the first one acknowledged."""


class NoReply(Unavailable):
    """Redis went away after the commands were written, so it may have run them."""


class _RetryLater(Exception):
    pass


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
                was_written, written = written, True
                replies = await wire.exchange(commands, self.timeout + block)
                if ReplyError in map(type, replies):
                    replies = await self._with_refusals(wire, commands, replies, block)
            except _RetryLater as refusal:
                problem, written = str(refusal), was_written or len(commands) > 1
            except OSError as error:
                problem = str(error).rstrip(".") or f"no connection within {self.timeout:g} s"
                self.close()
                if self.patience is not None:
                    self._raise_if_permanent(error, problem)
            except BaseException:
                self.close()
                raise
            else:
                self.failing = False
                return replies
            if self.patience is not None and monotonic() - started + pause > self.patience:
                self.failing = True
                raise (NoReply if written else Unavailable)(
                    f"Redis at {self._connector.location} cannot be reached: {problem}. "
                    "Check that it is running, and the URL."
                )
            if not self.failing and self.patience is None:
                get_logger().warning(
                    "Redis is away; trying again", redis=str(self._connector.location), why=problem
                )
            self.failing = True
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

    def _raise_if_permanent(self, error: OSError, problem: str) -> None:
        if isinstance(error, LoginRefused):
            raise BrokerError(
                f"Redis at {self._connector.location} refused the login: {problem}. "
                "Check the URL, as in redis://user:password@host."
            ) from None
        if isinstance(error, ssl.SSLCertVerificationError):
            raise Unavailable(
                f"Redis at {self._connector.location} cannot be trusted: {problem}. "
                "Name its authority in the URL, with ?ssl_ca_certs=/path/to/ca.pem."
            ) from None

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
        if _CONNECT_AGAIN.fullmatch(error.code) or "max number of clients" in str(error):
            raise ConnectionError(error)
        if error.code in _SLOT_IS_MOVING:
            raise _RetryLater("the guild's Cluster slot is being moved")
        if error.code == "OOM":
            return Overloaded(
                "Redis is at its maxmemory. Try again once the backlog has drained, or raise it."
            )
        return BrokerError(f"Redis at {location} refused a command: {error}")

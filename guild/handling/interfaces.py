"""All that a run may touch outside itself.

A worker supplies these. A test can supply plain objects in their place, and needs no worker and no Redis.
"""

import asyncio
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from guild.core.envelope import Head
from guild.core.settings import Settings
from guild.handling.actor import Actor
from guild.handling.mailbox import Delivery
from guild.handling.policies import Budget
from guild.outbound.backlogs import Backlogs
from guild.outbound.batch import Effect
from guild.outbound.catalog import Catalog
from guild.outbound.clock import Clock
from guild.outbound.courier import Courier
from guild.outbound.limiter import Limiter
from guild.spec.routes import Router
from guild.streams.commands.worker_reads import WorkerReads

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class JournalListener(Protocol):
    """Is told when somebody else has written to a journal, as an answer or a timer does."""

    def look_at(self, *fields: str) -> None: ...

    def look_at_everything(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Services:
    """What all the runs of a worker share. None of it commits anything."""

    guild_id: str
    worker_id: str
    settings: Settings
    clock: Clock
    catalog: Catalog
    reads: WorkerReads
    router: Router | None
    """None if the guild has no routes."""
    budget: Budget
    cancelled: Container[str]
    """The conversations that are known to be cancelled."""
    journals: dict[str, JournalListener]
    """Who listens to each journal, by its id."""
    log: "FilteringBoundLogger"
    stamp: Callable[[Head], None] | None
    """Sees, and may add to, the head of each new message."""
    fail: Callable[[BaseException], None]
    """Reports an error that no message is to blame for. The worker then stops all its runs."""
    is_worker_failure: Callable[[BaseException], bool]
    """Whether an error in a handler only means that the worker is starting over."""
    around_step: Callable[[Callable[..., Any], int, str | None], AbstractContextManager[None]] | None = None
    """Wraps each call of a step's function. It gets that, the attempt and the limit's name."""
    backlogs: Backlogs | None = None
    limiter: Limiter | None = None
    courier: Courier | None = None
    """For a call that must know that its writes have reached another shard."""


class ChangeQueue(Protocol):
    """An instance's way to commit. Its writes are made in the name of the message in hand."""

    def queue(self, delivery: Delivery, effects: Sequence[Effect]) -> None:
        """Queue writes, which are dropped if the message's conversation is cancelled."""

    def commit(
        self,
        delivery: Delivery,
        effects: Sequence[Effect],
        state: bytes | None = None,
        takes: Delivery | None = None,
    ) -> asyncio.Future[list[str]]:
        """Queue writes, a new state and the removal of another message, all or none.

        The future gets the guards that failed, once Redis has all of it.
        """

    async def drain(self) -> None:
        """Wait until Redis has all that this instance has queued."""

    def save_progress(self, delivery: Delivery) -> Effect: ...


class MessageSearch(Protocol):
    """Looks among the messages that are queued behind the one in hand."""

    listeners: dict[Callable[[], None], Container[str]]
    """Each of these is called when a message of one of its types arrives."""

    async def find(
        self, name: str, wanted: Callable[[Delivery], bool], after: bytes
    ) -> tuple[Delivery | None, bytes]:
        """The first wanted message of a type behind an entry, and the last entry that was not wanted."""

    async def has_all_by(self, until_ms: int) -> bool:
        """Whether the mailbox has what had arrived by this time. If not, the listeners hear when it has."""


class InstanceAccess(Protocol):
    """The instance that a run belongs to: its object, its way to commit, its slot and its mailbox."""

    agent_id: str
    key: str
    address: str
    actor: Actor

    @property
    def changes(self) -> ChangeQueue: ...

    @property
    def search(self) -> MessageSearch: ...

    @property
    def epoch(self) -> int:
        """The count of its partition's owners, this worker included."""

    @property
    def partition_number(self) -> int: ...

    @property
    def last_read_at(self) -> float | None:
        """When its inbox last brought messages, as a `monotonic()` time."""

    def was_inherited(self, delivery: Delivery) -> bool:
        """Whether an earlier owner of the partition may have started on this message."""

    def vacate_slot(self, *, may_unload: bool) -> None:
        """The handler waits. With `may_unload`, only its journal or a message can move it on."""

    def request_slot(self) -> bool:
        """Whether it has a slot now. If not, its journal is told to look again once it has."""

    def occupy_slot(self) -> None:
        """Take a slot whether or not one is free."""

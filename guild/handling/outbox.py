"""The sends that a run has queued, and what every send needs: a number, an id, a head and an address."""

import asyncio
import sys
from contextvars import ContextVar
from typing import NamedTuple

from guild.core.directory import instance_key
from guild.core.envelope import BASE_FORMAT, Head, set_user
from guild.core.errors import Deadlock, DefinitionError, LimitExceeded
from guild.core.ids import AgentId, as_agent_id, check_length, derive_id
from guild.core.outcomes import Deferred
from guild.core.settings import MIB
from guild.handling.interfaces import Services
from guild.handling.lifecycle import Lifecycle
from guild.handling.map_writes import MapWrites
from guild.journal.entries import Entry, Turn
from guild.journal.error_trail import ErrorTrail, call_site
from guild.journal.journal import Journal
from guild.outbound.batch import Effect

_MOST_QUEUED_BYTES = 256 * MIB  # A commit must fit in Redis's query buffer.

in_step: ContextVar[str | None] = ContextVar("in_step", default=None)
"""The name of the step whose function is running."""


class Send(NamedTuple):
    """A queued send, as a journal would need to know it."""

    slot: int
    kind: str
    target: str
    body: bytes
    root: bool
    branch: str
    site: str


class Outbox:
    __slots__ = (
        "_queued_bytes", "_sends", "address", "deletes",
        "effects", "errors", "handed_on", "head", "journal", "life", "map_writes",
        "next_slot", "own_work", "pauses", "pieces", "read_only", "services", "settings", "slept",
    )  # fmt: skip

    def __init__(self, head: Head, address: str, services: Services, life: Lifecycle) -> None:
        """`head` is that of the message in hand, and `address` that of the instance that handles it."""
        self.head = head
        self.address = address
        self.services = services
        self.settings = services.settings
        self.life = life
        self.journal: Journal | None = None
        """Set from the first checkpoint on, and in a replay."""
        self.errors: ErrorTrail | None = None
        """For sends that are made on an error's way out, before there is a journal."""
        self.handed_on = False
        """Whether somebody else is to answer the request."""
        self.deletes = False
        """Whether the instance's state goes with the handler's last commit."""
        self.map_writes: MapWrites | None = None
        self.read_only = False
        """Whether the handler is a query."""
        self.slept: str | None = None
        """The timer of the last sleep, from which the conversation's limits count afresh."""
        self.pauses = False
        """Whether the handler has made a call with `pause_timeouts`."""
        self.pieces = 0
        """How many pieces of the answer have been streamed."""
        self.own_work = 0
        """How many detached or delayed messages it has sent to its own agent."""
        self.next_slot = self._queued_bytes = 0
        self.effects: list[Effect] = []
        self._sends: list[tuple[int, str, str, bytes, bool, str, str]] = []

    @property
    def sends(self) -> list[Send]:
        """Those since the last checkpoint."""
        return list(map(Send._make, self._sends))

    def take_all(self) -> list[Effect]:
        """Empty the outbox for a checkpoint, and enter its sends in the journal."""
        assert self.journal
        for slot, kind, target, body, root, branch, site in self._sends:
            digest = derive_id(body.decode())
            self.journal.add(Entry(slot, kind, target, digest, root, lenient=True, branch=branch, site=site))
        effects, self.effects, self._sends, self._queued_bytes = self.effects, [], [], 0
        return effects

    def admit(self, kind: str, target: str, body: bytes) -> tuple[int, bool]:
        """A send's slot, and whether it is new. The caller adds a new one's effect to `effects`."""
        root, branch, site, life = self.is_root(), "", "", self.life
        if life.over or life.failing or life.interruption:
            life.check_alive()
        if self.journal:
            call = Entry(-1, kind, target, derive_id(body.decode()), root, lenient=True)
            if sent := self.journal.claim(call):
                return sent.slot, False
            branch, site = call.branch, call.site
        elif not root or sys.exception():
            branch, site = self._whereabouts()
        self._queued_bytes += len(body)
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            raise LimitExceeded("max_sends", "The handler queued over 256 MiB. Call ctx.flush() on the way.")
        slot = self.take_slot()
        self._sends.append((slot, kind, target, body, root, branch, site))
        return slot, True

    def _whereabouts(self) -> tuple[str, str]:
        """What a journal would note of the present call, in case this run gets one."""
        activity, task = self.life.activity, asyncio.current_task()
        branch = activity.name_of(task) if activity and task else ""
        if (error := activity.error_in_hand() if activity else None) is None:
            return branch, ""
        self.errors = self.errors or ErrorTrail()
        self.errors.handled_at(error, Turn(1, self.next_slot))
        return branch, call_site()

    def take_slot(self) -> int:
        """Number a new call. Slots are never reused, so neither are the ids that derive from them."""
        counter = self.journal or self
        slot = counter.next_slot
        counter.next_slot += 1
        if slot >= (most := self.settings.max_sends):
            raise LimitExceeded(
                "max_sends",
                f"The handler made over {most} sends, waits, steps and StateMap reads. Split the work.",
            )
        return slot

    def id_of(self, slot: int) -> str:
        head = self.head
        return derive_id(f"{self.address}\n{head['id']}\n{head.get('revived', 0)}\n{slot}")

    def is_root(self) -> bool:
        """Whether the caller is the handler itself, and not a task that it started."""
        if step := in_step.get():
            raise DefinitionError(
                f"The step {step!r} sends or waits, which a replay would skip. Do that after the step."
            )
        if self.read_only:
            raise query_acts("changes, sends or waits")
        activity = self.life.activity
        return activity is not None and asyncio.current_task(activity.loop) is activity.root

    def child_head(self, message_id: str, name: str) -> Head:
        """The head of a message that the one in hand causes."""
        head = self.head
        child: Head = {
            "v": BASE_FORMAT,
            "id": message_id,
            "type": name,
            "conv": head["conv"],
            "sender": self.address,
            "parent": head["id"],
            "hops": 1 if self.slept else head.get("hops", 0) + 1,
        }
        if "user" in head:
            child["user"] = head["user"]
            if "thread" in head:
                set_user(child, head["user"], head["thread"])
            if "turn" in head:
                child["turn"] = head["turn"]
        if spell := self.slept or head.get("spell"):
            child["spell"] = spell
        if stamp := self.services.stamp:
            stamp(child)
        return child

    async def resolve(self, to: AgentId | str, on_behalf_of: Deferred | None = None) -> AgentId:
        """The instance that an address means in this conversation. Raises `UnknownAgent`."""
        target, catalog = as_agent_id(to), self.services.catalog
        user, thread = self.head.get("user"), self.head.get("thread")
        if on_behalf_of:
            user, thread = on_behalf_of.user_id, on_behalf_of.thread_id
        agent = catalog.directory.agents.get(target.type) or await catalog.agent(target.type)
        key = check_length(instance_key(agent, target.key, user, thread), self.settings.max_key_length)
        return target if key is target.key else AgentId(target.type, key)


def query_acts(what: str) -> DefinitionError:
    return DefinitionError(f"A @query only reads, and this one {what}. Make it an @rpc.")


def check_cycle(outbox: Outbox, chain: list[str], target: AgentId, name: str) -> None:
    """Raise if the target is among the instances that wait for this request, and so cannot answer."""
    if str(target) in chain:
        handlers = outbox.services.catalog.directory[target.type].handlers
        if any(handler.query and handler.type == name for handler in handlers):
            return
        cycle = " -> ".join([*chain[chain.index(str(target)) :], str(target)])
        raise Deadlock(
            f"This request would wait for itself: {cycle}. An instance that waits handles nothing "
            "else; use send(reply_to=…), or another key."
        )


def change_conversation(head: Head, conversation: str, user: str | None, thread: str | None = None) -> None:
    head["conv"], head["hops"] = conversation, 0
    head.pop("spell", None)
    head.pop("turn", None)
    set_user(head, user, thread)

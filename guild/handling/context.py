"""The `Context` that handlers get. `guild/core/context.py` documents it, and `calls/` does the work."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from guild.children.control import RunControl
from guild.core.context import ASK_TIMEOUT, QUESTION_TIMEOUT, Args, Context, Targets
from guild.core.dialogues import BoundDialogue, DialogueProtocol
from guild.core.directory import Directory
from guild.core.durations import Duration
from guild.core.errors import DialogueError
from guild.core.ids import AgentId, TopicId, check_text, derive_id
from guild.core.log import get_logger
from guild.core.messages import Expected
from guild.core.outcomes import Deferred, Forwarded, Gathered, UserAnswer
from guild.core.protocols import Protocol
from guild.core.sessions import Session
from guild.core.settings import Settings
from guild.core.users import SystemAlert, ToolUse, UserChatRequest, UserChatResponse, UserMessage
from guild.core.workflows.limits import LimitName
from guild.core.workflows.retry import Retry
from guild.handling.calls import asking, dialogues, questions, receiving, screens, sending, steps
from guild.handling.checkpoints import Checkpoints
from guild.handling.control import Control
from guild.handling.interfaces import InstanceAccess
from guild.handling.mailbox import Delivery
from guild.handling.outbox import Outbox
from guild.journal import activity
from guild.outbound.clock import moment

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class HandlerContext(Context):
    _uuids = 0
    _session: Session | None = None

    def __init__(
        self,
        delivery: Delivery,
        instance: InstanceAccess,
        outbox: Outbox,
        checkpoints: Callable[[], Checkpoints],
    ) -> None:
        """`checkpoints` is called only by the methods that need a journal, since it may make one."""
        self._delivery = delivery
        self._head = delivery.head
        self._instance = instance
        self._outbox = outbox
        self._checkpoints = checkpoints

    def _control(self) -> RunControl:
        return Control(self._delivery, self._instance, self._outbox, self._checkpoints)

    # Facts

    @property
    def sender(self) -> AgentId | None:
        return AgentId.from_str(self._head["sender"]) if "sender" in self._head else None

    @property
    def topic(self) -> TopicId | None:
        return TopicId.from_str(self._head["topic"]) if "topic" in self._head else None

    @property
    def user_id(self) -> str | None:
        return self._head.get("user")

    @property
    def thread_id(self) -> str | None:
        return self._head.get("thread")

    @property
    def audience(self) -> Literal["user", "asker"] | None:
        return self._head.get("stream")

    @property
    def message_id(self) -> str:
        return self._head["id"]

    @property
    def conversation_id(self) -> str:
        return self._head["conv"]

    @property
    def in_reply_to(self) -> str | None:
        return self._head.get("re")

    @property
    def deadline(self) -> datetime | None:
        if "ttl" not in self._head:
            return None
        return moment(self._delivery.arrived_ms + self._outbox.services.clock.skew_ms + self._head["ttl"])

    @property
    def attempt(self) -> int:
        return self._delivery.attempt

    @property
    def logger(self) -> "FilteringBoundLogger":
        guild_id = self._outbox.services.guild_id
        return get_logger(guild=guild_id, agent=self._instance.address, conversation=self._head["conv"])

    @property
    def settings(self) -> Settings:
        return self._outbox.settings

    def now(self) -> datetime:
        if journal := self._outbox.journal:
            return moment(journal.time_ms)
        return moment(self._delivery.arrived_ms + self._outbox.services.clock.skew_ms)

    def uuid(self) -> UUID:
        self._uuids += 1
        return self._stable_uuid(f"uuid {self._uuids}")

    def idempotency_key(self, name: str) -> str:
        return str(self._stable_uuid(f"step {name}"))

    def _stable_uuid(self, purpose: str) -> UUID:
        seed = f"{self._outbox.services.guild_id}\n{self._instance.address}\n{self._head['id']}\n{purpose}"
        if undone := self._head.get("undone"):  # A service must not take the new charge for the refunded one.
            seed += f"\n{undone}"
        return UUID((derive_id(seed) + derive_id(f"{seed}\n"))[:32], version=4)

    def patched(self, name: str) -> bool:
        self._outbox.is_root()  # A step must not ask, since a replay would skip it.
        return self._checkpoints().journal.patched(check_text(name, "patch name"))

    async def directory(self, *, workers: bool = True) -> Directory:
        catalog = self._outbox.services.catalog
        return await catalog.with_workers() if workers else catalog.directory

    # Sending

    async def send(
        self,
        to: AgentId | str,
        message: object,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        reply_to: AgentId | str | None = None,
        timeout: Duration | None = None,
        detach: bool = False,
        on_behalf_of: Deferred | None = None,
    ) -> str:
        return await sending.send(
            self._outbox, to, message, delay, reply_to, timeout, detach, on_behalf_of, at
        )

    async def publish(
        self, topic: TopicId | str, message: object, *, on_behalf_of: Deferred | None = None
    ) -> str:
        return sending.publish(self._outbox, topic, message, on_behalf_of)

    async def broadcast(self, protocol: Protocol | str, message: object) -> list[AgentId]:
        if isinstance(protocol, BoundDialogue):
            return [session.peer for session in await self.start_dialogues(protocol, message)]
        recipients = await asking.speakers(self._checkpoints(), protocol, message)
        for recipient in recipients:
            await self.send(recipient, message)
        return recipients

    def route(self, message: object) -> AgentId | TopicId | None:
        return sending.route(self._outbox, self._instance.agent_id, message)

    async def emit(self, message: object) -> str:
        return await sending.emit(self._outbox, self._instance.agent_id, message)

    async def forward(self, to: AgentId | str, message: object = None) -> Forwarded:
        return await sending.forward(self._outbox, self._delivery, to, message)

    def defer(self) -> Deferred:
        return sending.defer(self._outbox)

    async def reply(self, deferred: Deferred, answer: object) -> None:
        sending.reply(self._outbox, self._instance.actor.blueprint, deferred, answer)

    async def cancel(self, conversation_id: str) -> None:
        sending.cancel(self._outbox, conversation_id)

    def delete_self(self) -> None:
        self._outbox.is_root()  # A step must not, since a replay would skip it.
        self._outbox.life.check_alive()
        self._outbox.deletes = True

    # Users

    async def tell_user(
        self, message: str | UserChatResponse | SystemAlert, *, user_id: str | None = None
    ) -> None:
        await screens.tell_user(self._outbox, message, user_id)

    async def show(
        self,
        message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert | ToolUse,
        *,
        ends: Deferred | None = None,
    ) -> None:
        screens.show(self._outbox, message, ends)

    async def stream(self, text: str) -> None:
        await screens.stream(self._outbox, self._delivery, self._instance, text)

    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        expect: Any = str,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> Any:
        return await questions.ask_user(self._checkpoints(), text, user_id, expect, timeout, pause_timeouts)

    async def ask_anyone(
        self,
        text: str,
        user_ids: Iterable[str],
        *,
        expect: Any = str,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> UserAnswer[Any]:
        return await questions.ask_anyone(
            self._checkpoints(), text, user_ids, expect, timeout, pause_timeouts
        )

    # Waiting

    async def flush(self) -> None:
        await asking.flush(self._checkpoints())

    async def agree(self) -> None:
        await asking.agree(self._checkpoints())

    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        pause_timeouts: bool = False,
    ) -> Any:
        return await asking.ask(self._checkpoints(), to, message, expect, timeout, on_agree, pause_timeouts)

    async def gather(
        self,
        targets_or_protocol: Targets,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        quorum: int | None = None,
    ) -> Gathered[Any]:
        return await asking.gather(self._checkpoints(), targets_or_protocol, message, expect, timeout, quorum)

    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        limit: LimitName | None = None,
    ) -> Any:
        steps.refuse_in_clean_up(self._outbox, name)
        return await steps.step(self._checkpoints(), name, fn, args, retry, timeout, limit)

    async def compensate(self, to: AgentId | str, message: object) -> None:
        await asking.compensate(self._checkpoints(), to, message)

    async def sleep(self, duration: Duration) -> None:
        await asking.sleep(self._checkpoints(), duration)

    async def sleep_until(self, when: datetime) -> None:
        await asking.sleep_until(self._checkpoints(), when)

    async def wait_for(
        self,
        cls: type | tuple[type, ...],
        *,
        match: Callable[..., bool] | None = None,
        timeout: Duration = ASK_TIMEOUT,
    ) -> Any:
        return await receiving.wait_for(self._checkpoints(), self, cls, match, timeout)

    # Dialogues

    @property
    def dialogue(self) -> Session:
        if self._session is None:
            raise DialogueError(
                "This message is not a move in a dialogue. Use ctx.start_dialogue() or ctx.resume_dialogue()."
            )
        return self._session

    async def _enter_dialogue(self) -> None:
        self._session = await dialogues.enter(self._checkpoints())

    async def start_dialogue(
        self, dialogue: DialogueProtocol, to: AgentId | str, message: object, *, idle: Duration | None = None
    ) -> Session:
        return await dialogues.start(self._checkpoints(), dialogue, to, message, idle)

    async def start_dialogues(
        self, dialogue: DialogueProtocol, message: object, *, idle: Duration | None = None
    ) -> list[Session]:
        return await dialogues.start_with_all(self._checkpoints(), dialogue, message, idle)

    async def resume_dialogue(self, id: str) -> Session:
        return await dialogues.resume(self._checkpoints(), id)


def current_context() -> Context | None:
    """The `ctx` of the handler whose code is running, for libraries that cannot be handed it.

    It is None outside a handler, and inside a step, where nothing can be recorded.
    """
    running = activity.current.get()
    return running.context if running else None

"""The interface through which a handler learns about its message and acts on the guild.

`guild.handling` implements it.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, TypeVarTuple, overload
from uuid import UUID

from guild.core.directory import Directory
from guild.core.durations import Duration
from guild.core.ids import AgentId, TopicId
from guild.core.messages import Expected
from guild.core.outcomes import Deferred, Forwarded, Gathered, UserAnswer
from guild.core.protocols import Protocol
from guild.core.sessions import DialogueProtocol, Session
from guild.core.settings import DAY, Settings
from guild.core.users import SystemAlert, ToolUse, UserChatRequest, UserChatResponse, UserMessage
from guild.core.workflows.limits import LimitName
from guild.core.workflows.requests import Request
from guild.core.workflows.retry import Retry

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
Args = TypeVarTuple("Args")

Targets = Protocol | str | Iterable[AgentId | str]
_Match = Callable[..., bool] | None

ASK_TIMEOUT = 30.0
QUESTION_TIMEOUT = 7 * DAY


class Context(ABC):
    """One run of one handler.

    Sends are queued, and leave together with the state change when the handler ends. The calls
    marked as *checkpoints* act earlier: they commit the state and the sends so far, and are
    recorded, so that a handler that runs again gets the same results and repeats none of them.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def sender(self) -> AgentId | None:
        """The instance that sent the message. None when it came from outside."""

    @property
    @abstractmethod
    def topic(self) -> TopicId | None:
        """The topic that the message came by, if it did."""

    @property
    @abstractmethod
    def user_id(self) -> str | None:
        """The user whose conversation this is."""

    @property
    def thread_id(self) -> str | None:
        """That user's thread. None in the main one."""
        return None

    @property
    def audience(self) -> Literal["user", "asker"] | None:
        """Who sees what the handler streams. It is `user` if the handler's answer ends a user's turn."""
        return None

    @property
    @abstractmethod
    def message_id(self) -> str: ...

    @property
    @abstractmethod
    def conversation_id(self) -> str:
        """Shared by all that one send from outside causes."""

    @property
    @abstractmethod
    def in_reply_to(self) -> str | None:
        """The id of the request, when this message is its outcome at `reply_to`."""

    @property
    def deadline(self) -> datetime | None:
        """When this request's timeout runs out, by the guild's clock. None if it has no timeout."""
        return None

    @property
    @abstractmethod
    def attempt(self) -> int:
        """1, plus the times that this message's handler has failed. Crashes do not count."""

    @property
    @abstractmethod
    def logger(self) -> "FilteringBoundLogger":
        """A structlog logger that names the guild, the instance and the conversation."""

    @property
    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def now(self) -> datetime:
        """When the message arrived, or the latest wait or step ended. The same on every run."""

    @abstractmethod
    def uuid(self) -> UUID:
        """A new id with each call. The same sequence on every run."""

    @abstractmethod
    def idempotency_key(self, name: str) -> str:
        """A key for the step of this name, for the service that it calls. The same on every run."""

    def patched(self, name: str) -> bool:
        """True, unless this handler had already gone past this point under code that lacked the call.

        Put a change to a handler's calls behind it, and messages that were waiting take the old path.
        The answer for a name never changes for one message.
        """
        raise NotImplementedError  # It is not abstract, so that a user's own subclass can still be made.

    @abstractmethod
    async def directory(self, *, workers: bool = True) -> Directory:
        """The guild's agents and live workers. Without the workers, it is served from the cache."""

    # Sending

    @abstractmethod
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
        """Queue a message for an inbox, and return its id.

        With `reply_to` it is a request, whose answer or `Failure` arrives there as a message; its
        `timeout` pauses while the conversation's user is being asked. `detach` starts a new
        conversation for the same user. `on_behalf_of` joins a deferred message's conversation, and
        shows the user what the recipient streams. It arrives after `delay`, or when the guild's clock
        reaches `at`, which is an aware `datetime`.
        """

    @abstractmethod
    async def publish(
        self, topic: TopicId | str, message: object, *, on_behalf_of: Deferred | None = None
    ) -> str:
        """Queue an event for each subscriber, except this instance, and return its id."""

    @abstractmethod
    async def broadcast(self, protocol: Protocol | str, message: object) -> list[AgentId]:
        """Queue a message for every other agent that speaks the protocol, and return them."""

    @abstractmethod
    def route(self, message: object) -> AgentId | TopicId | None:
        """Where the first matching route would send this message."""

    @abstractmethod
    async def emit(self, message: object) -> str:
        """Send or publish by the guild's routes. Raises `NoRoute` if none matches."""

    @abstractmethod
    async def forward(self, to: AgentId | str, message: object = None) -> Forwarded:
        """Hand this message on, or another in its place. Return the result: the other agent answers."""

    @abstractmethod
    def defer(self) -> Deferred:
        """Leave this request open when the handler ends, so that a later handler can `reply` to it."""

    @abstractmethod
    async def reply(self, deferred: Deferred, answer: object) -> None:
        """Queue the answer, or a `Failure`, to a deferred request."""

    @abstractmethod
    async def cancel(self, conversation_id: str) -> None:
        """Queue the cancelling of a conversation."""

    def delete_self(self) -> None:
        """Remove this instance's state when the handler returns. A later message finds a new instance."""
        raise NotImplementedError

    # Users

    @abstractmethod
    async def tell_user(
        self, message: str | UserChatResponse | SystemAlert, *, user_id: str | None = None
    ) -> None:
        """Queue something for a user, through their proxy."""

    @abstractmethod
    async def show(
        self,
        message: UserMessage | UserChatRequest | UserChatResponse | SystemAlert | ToolUse,
        *,
        ends: Deferred | None = None,
    ) -> None:
        """Queue an event for this user's screens, past the proxy and its history. For writing a proxy.

        Any handler may show a `ToolUse`. It is dropped unless the `audience` is the user.
        """

    @abstractmethod
    async def stream(self, text: str) -> None:
        """Show a piece of the answer now, if anybody is watching. Pieces are not part of the commit."""

    @overload
    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> str: ...

    @overload
    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        expect: type[T],
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> T: ...

    @overload
    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        expect: Any,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> Any: ...

    @abstractmethod
    async def ask_user(
        self,
        text: str,
        *,
        user_id: str | None = None,
        expect: Any = str,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> Any:
        """Wait for a person's answer, or raise `AskTimeout`. A checkpoint.

        With `pause_timeouts`, the turn and the asks that wait for this handler do not time out meanwhile.
        """

    @overload
    async def ask_anyone(
        self,
        text: str,
        user_ids: Iterable[str],
        *,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> UserAnswer[str]: ...

    @overload
    async def ask_anyone(
        self,
        text: str,
        user_ids: Iterable[str],
        *,
        expect: type[T],
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> UserAnswer[T]: ...

    @overload
    async def ask_anyone(
        self,
        text: str,
        user_ids: Iterable[str],
        *,
        expect: Any,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> UserAnswer[Any]: ...

    async def ask_anyone(
        self,
        text: str,
        user_ids: Iterable[str],
        *,
        expect: Any = str,
        timeout: Duration = QUESTION_TIMEOUT,
        pause_timeouts: bool = False,
    ) -> UserAnswer[Any]:
        """Ask several people at once, and wait for the first answer, or raise `AskTimeout`. A checkpoint."""
        raise NotImplementedError

    # Waiting

    @abstractmethod
    async def flush(self) -> None:
        """Commit the state and release the queued sends now. A checkpoint."""

    @abstractmethod
    async def agree(self) -> None:
        """Tell the asker that the work is accepted. A checkpoint."""

    @overload
    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: type[T],
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        pause_timeouts: bool = False,
    ) -> T: ...

    @overload
    async def ask(
        self,
        to: AgentId | str,
        message: Request[T],
        *,
        expect: None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        pause_timeouts: bool = False,
    ) -> T: ...

    # Without this, an answer that is assigned to the wrong type would fall through to `Any`.
    @overload
    async def ask(  # type: ignore[overload-cannot-match]
        self,
        to: AgentId | str,
        message: Request[object],
        *,
        expect: None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        pause_timeouts: bool = False,
    ) -> object: ...

    @overload
    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: tuple[type, ...] | None = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        pause_timeouts: bool = False,
    ) -> Any: ...

    @abstractmethod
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
        """Wait for an answer, as the class that `expect` or a `Request` names, or as JSON data. A checkpoint.

        Raises `Refused`, `RemoteError`, `AskTimeout`, `Cancelled` or `Deadlock`. With `pause_timeouts`, every
        question that the responder asks on the way has that option, and so pauses this `timeout` too.
        """

    @abstractmethod
    async def gather(
        self,
        targets_or_protocol: Targets,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        quorum: int | None = None,
    ) -> Gathered[Any]:
        """Ask several instances, or a protocol's speakers, until the quorum or the deadline. A checkpoint."""

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        limit: LimitName | None = None,
    ) -> T: ...

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], T],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        limit: LimitName | None = None,
    ) -> T: ...

    @abstractmethod
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        limit: LimitName | None = None,
    ) -> Any:
        """Run `fn(*args)`, in a thread unless it is async, and record its result. A checkpoint.

        A step that a crash cuts off runs again. Give the service `idempotency_key(name)`.
        `timeout` and `limit` apply to each attempt of a `retry`. A limit is a name, or a name and a key.
        """

    async def compensate(self, to: AgentId | str, message: object) -> None:
        """Have this message sent if the handler ends without success. A checkpoint.

        Such messages are sent once, newest first and detached. A retry, a crash or a deploy sends none.
        """
        raise NotImplementedError

    @abstractmethod
    async def sleep(self, duration: Duration) -> None:
        """Wait, across restarts. A checkpoint."""

    async def sleep_until(self, when: datetime) -> None:
        """Wait until the guild's clock reaches an aware `datetime`, across restarts. A checkpoint."""
        raise NotImplementedError

    @overload
    async def wait_for(self, cls: type[T], *, match: _Match = None, timeout: Duration = ASK_TIMEOUT) -> T: ...

    @overload
    async def wait_for(
        self, cls: tuple[type[T], type[U]], *, match: _Match = None, timeout: Duration = ASK_TIMEOUT
    ) -> T | U: ...

    @overload
    async def wait_for(
        self, cls: tuple[type[T], type[U], type[V]], *, match: _Match = None, timeout: Duration = ASK_TIMEOUT
    ) -> T | U | V: ...

    @overload
    async def wait_for(
        self, cls: tuple[type, ...], *, match: _Match = None, timeout: Duration = ASK_TIMEOUT
    ) -> Any: ...

    @abstractmethod
    async def wait_for(
        self, cls: type | tuple[type, ...], *, match: _Match = None, timeout: Duration = ASK_TIMEOUT
    ) -> Any:
        """Take the next such one-way message from this instance's inbox, ahead of the queue. A checkpoint.

        `match` gets the message. Raises `AskTimeout` if none comes.
        """

    # Dialogues

    @property
    @abstractmethod
    def dialogue(self) -> Session:
        """The session that this message is a move in. Raises `DialogueError` outside a dialogue."""

    @abstractmethod
    async def start_dialogue(
        self, dialogue: DialogueProtocol, to: AgentId | str, message: object, *, idle: Duration | None = None
    ) -> Session:
        """Open a session, which expires after `idle` without a move. A checkpoint."""

    @abstractmethod
    async def start_dialogues(
        self, dialogue: DialogueProtocol, message: object, *, idle: Duration | None = None
    ) -> list[Session]:
        """Open a session with every other agent that responds in this dialogue. A checkpoint."""

    @abstractmethod
    async def resume_dialogue(self, id: str) -> Session:
        """Find one of this instance's sessions again. Raises `DialogueClosed` once it has expired."""

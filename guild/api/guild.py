"""`Guild` is what a program uses to send to a guild's agents, and to host them."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, overload

from guild.client import dead_letters, idleness, instances, membership, topics
from guild.client.connection import Connection
from guild.client.dead_letters import DeadLetter
from guild.client.locator import GuildSource, Locator, read_source
from guild.client.log_reader import LogReader
from guild.client.requests import AnswerStream, agreement_listener
from guild.client.requests import Request as OpenRequest
from guild.client.topics import TopicEvent
from guild.client.users import User
from guild.core.agent import BaseAgent
from guild.core.context import ASK_TIMEOUT, Targets
from guild.core.directory import Directory
from guild.core.durations import Duration, milliseconds, seconds, send_time
from guild.core.errors import (
    BrokerError,
    InvalidValue,
    UnknownAgent,
    did_you_mean,
)
from guild.core.ids import (
    DEFAULT_KEY,
    AgentId,
    TopicId,
    as_agent_id,
    as_topic_id,
    check_length,
    check_name,
    shortest_form,
)
from guild.core.messages import Expected, encode
from guild.core.outcomes import Gathered, Receipt
from guild.core.protocols import Protocol
from guild.core.settings import Settings
from guild.core.workflows.requests import Request, expected_for
from guild.handling.observer import Observer
from guild.outbound import gathering
from guild.outbound.batch import Batch
from guild.outbound.catalog import Catalog, find_shards
from guild.outbound.declarations import Hosting, declaration, describe, registered, with_instance
from guild.spec.gateway import GatewaySpec
from guild.spec.models import GuildSpec
from guild.spec.problems import SpecError
from guild.streams.broker import Broker
from guild.streams.connect.connector import Connector
from guild.streams.health import check_server
from guild.streams.keys import Keys
from guild.streams.shards import Shards
from guild.telemetry.configuration import choose_observer
from guild.worker.resources import Resources
from guild.worker.worker import Worker

T = TypeVar("T")

_CONNECT_TIMEOUT = 2.0


class Guild:
    """Get one from `run` or `connect`, and use it in an `async with` block, on one event loop."""

    def __init__(
        self,
        guild: GuildSpec | str,
        url: str | None,
        hosted: Iterable[str] | None,
        resources: Mapping[str, object] | None = None,
        served: Iterable[int] | None = None,
    ) -> None:
        self._spec = guild if isinstance(guild, GuildSpec) else None
        self._id = guild if isinstance(guild, str) else guild.id
        self._locator = Locator(guild, url)
        self._hosted = None if hosted is None else list(hosted)
        self._served = None if served is None else list(served)
        self._observer: Observer | None = choose_observer(self._id)
        self._resources = Resources(resources)
        self._worker: Worker | None = None
        self._open: Connection | None = None
        self._exits = AsyncExitStack()
        self._registering = asyncio.Lock()
        self._strict_keys = False

    @classmethod
    def run(
        cls,
        spec_or_path: GuildSource,
        url: str | None = None,
        *,
        agents: Iterable[str] | None = None,
        resources: Mapping[str, object] | None = None,
        shards: Iterable[int] | None = None,
    ) -> Self:
        """Host the guild's agents in this process, or only those in `agents`.

        The objects in `resources` take the place of the file's resources of those names. With `shards`, it
        serves only the shards of those numbers, which count from 0.
        """
        guild = read_source(spec_or_path, hosting=True)
        assert isinstance(guild, GuildSpec)
        known = [agent.id for agent in guild.agents]
        hosted = known if agents is None else list(agents)
        for agent in hosted:
            if agent not in known:
                raise UnknownAgent(f"The guild has no agent {agent!r}.{did_you_mean(agent, known)}")
        served = None if shards is None else list(shards)
        if served is not None and not (served and set(served) <= set(range(guild.shards))):
            raise InvalidValue(
                f"The guild has `shards: {guild.shards}`, so name shards from 0 to {guild.shards - 1}, "
                f"and not {served}."
            )
        return cls(guild, url, hosted, resources, served)

    @classmethod
    def connect(cls, spec_path_or_id: GuildSource, url: str | None = None) -> Self:
        """Be a client of a guild whose workers run elsewhere, or later."""
        return cls(read_source(spec_path_or_id, hosting=False), url, None)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self._spec.name if self._spec else self._connection.catalog.about.name or self._id

    @property
    def settings(self) -> Settings:
        """Those of the spec that was given, else those that the guild's workers declared."""
        return self._spec.settings if self._spec else self._connection.settings

    async def __aenter__(self) -> Self:
        if self._open:
            raise BrokerError("This Guild is open already. Call Guild.connect() again for a second one.")
        spec = self._spec
        hostings = [Hosting.of(a, spec) for a in spec.agents if a.id in (self._hosted or ())] if spec else []
        async with AsyncExitStack() as exits:
            exits.push_async_callback(self._resources.close)
            for hosting in hostings:
                await self._resources.supply(hosting, self._own_spec())
            exits.push_async_callback(self._locator.leave)
            keys = Keys(self._id)
            connector = Connector(
                await self._locator.enter(memory_will_do=self._hosted is not None), keys.prefix
            )
            exits.callback(connector.close)
            broker = Broker(connector, keys, timeout=_CONNECT_TIMEOUT, patience=_CONNECT_TIMEOUT)
            exits.push_async_callback(broker.close)
            await check_server(broker)
            shards = await find_shards(broker, spec.shards if spec else None)
            exits.push_async_callback(shards.close)
            catalog = Catalog(broker, spec.settings if spec else None, shards)
            await catalog.refresh()
            for shard in shards:
                shard.set_timeouts(
                    timeout=catalog.settings.redis_timeout, patience=catalog.settings.send_timeout
                )
            self._open = Connection.to(shards, catalog, self._declare_missing, self._observer)
            exits.push_async_callback(self._close)
            if spec:
                await self._declare_missing()
            if spec and self._hosted is not None:
                self._worker = Worker(spec, hostings, shards, self._observer, self._served)
                await self._worker.start()
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exits.aclose()

    async def _close(self) -> None:
        connection, worker, self._worker = self._connection, self._worker, None
        try:
            if worker:
                await worker.stop()
        finally:
            self._open = None
            await connection.close()

    @property
    def _connection(self) -> Connection:
        if self._open is None:
            raise BrokerError("The guild is not open. Use it as in `async with Guild.connect(…) as guild:`.")
        return self._open

    async def _declare_missing(self) -> None:
        spec, catalog = self._spec, self._connection.catalog
        if spec is None:
            raise UnknownAgent(
                f"Redis has no guild {self._id!r}. Start a worker, or connect with the guild's file."
            )
        await catalog.refresh()
        agents = []
        for agent in spec.agents:
            stored = catalog.directory.agents.get(agent.id)
            if stored and stored.revision < spec.revision:
                with suppress(SpecError):  # A client need not have the class of an agent that is declared.
                    agents.append(describe(Hosting.of(agent, spec), spec))
            elif not stored and agent.id not in catalog.about.retired:
                agents.append(describe(Hosting.of(agent, spec), spec))
        await catalog.update(declaration(spec, agents, self._connection.keys, overwrite=False))

    # Sending

    async def send(
        self,
        to: AgentId | str,
        message: object,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        idempotency_key: str | None = None,
    ) -> Receipt:
        """Returns once Redis has the message, which may be long before it is handled.

        It arrives after `delay`, or when the guild's clock reaches `at`, which is an aware `datetime`.
        """
        target, delay_ms = self._target(to), 0 if delay is None else milliseconds(delay)
        at_ms = None if at is None else send_time(at, delay)
        connection = self._connection.at(target.key)
        identity, _, deliver = connection.address(target, message, idempotency_key, delay_ms, at_ms)
        identity.strict = self._strict_keys
        await connection.writer.submit(deliver, identity)
        return Receipt(identity.message_id, identity.message_id)

    async def publish(
        self, topic: TopicId | str, message: object, *, idempotency_key: str | None = None
    ) -> Receipt:
        topic_id = as_topic_id(topic)
        connection = self._connection.at(topic_id.type)  # so that its events keep their order
        identity, head, body = connection.compose(f"topic {topic_id}", message, idempotency_key)
        identity.strict = self._strict_keys
        head["topic"] = check_length(str(topic_id), self.settings.max_key_length)
        await connection.writer.submit(
            lambda batch: batch.publish(topic_id.type, topic_id.source, head, body, None), identity
        )
        return Receipt(identity.message_id, identity.message_id)

    async def broadcast(
        self, protocol: Protocol | str, message: object, *, idempotency_key: str | None = None
    ) -> Receipt:
        """Send to every agent that speaks the protocol. The receipt lists them."""
        gathering.refuse_dialogue(protocol)
        connection = self._connection.at(DEFAULT_KEY)
        identity, head, body = connection.compose(
            f"protocol {getattr(protocol, 'digest', protocol)}", message, idempotency_key
        )
        recipients: list[AgentId] = []

        def deliver(batch: Batch) -> None:
            recipients[:] = gathering.find_speakers(batch.directory, protocol, message, None, None)
            for recipient in recipients:
                batch.deliver(recipient.type, recipient.key, head, body)

        await connection.writer.submit(deliver, identity)
        return Receipt(identity.message_id, identity.message_id, tuple(recipients))

    def _target(self, to: AgentId | str) -> AgentId:
        target = as_agent_id(to)
        check_length(target.key, self.settings.max_key_length)
        return target

    # Asking

    @overload
    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: type[T],
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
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
        idempotency_key: str | None = None,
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
        idempotency_key: str | None = None,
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
        idempotency_key: str | None = None,
    ) -> Any: ...

    async def ask(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Any:
        """The answer, as the class that `expect` or a `Request` names, or else as JSON data.

        Raises `Refused`, `RemoteError`, `AskTimeout` or `Cancelled`. A request never starts after its
        timeout, but one that has started is not stopped by it.
        """
        expect = expected_for(message, expect)
        return await self._request(
            to, message, timeout, idempotency_key, agreement_listener(on_agree)
        ).result(expect)

    def ask_stream(
        self,
        to: AgentId | str,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        on_agree: Callable[[], object] | None = None,
        idempotency_key: str | None = None,
    ) -> AnswerStream[Any]:
        """Ask at once, and follow what the responder streams."""
        expect = expected_for(message, expect)
        return AnswerStream(
            lambda receive: self._request(to, message, timeout, idempotency_key, receive, stream=True),
            expect,
            on_agree,
        )

    def _request(
        self,
        to: AgentId | str,
        message: object,
        timeout: Duration,
        idempotency_key: str | None,
        on_progress: Callable[[str, bytes], None] | None,
        *,
        stream: bool = False,
    ) -> OpenRequest:
        target, limit = self._target(to), seconds(timeout)
        connection = self._connection.at(target.key)
        identity, head, deliver = connection.address(target, message, idempotency_key)
        identity.strict = self._strict_keys
        head["ttl"] = int(limit * 1000)
        if stream:
            head["stream"] = "asker"
        return OpenRequest(
            connection, identity, head, deliver, to=target, timeout=limit, on_progress=on_progress
        )

    async def gather(
        self,
        targets_or_protocol: Targets,
        message: object,
        *,
        expect: Expected = None,
        timeout: Duration = ASK_TIMEOUT,
        quorum: int | None = None,
        idempotency_key: str | None = None,
    ) -> Gathered[Any]:
        """Ask several instances, or a protocol's speakers, until `quorum` have answered or time is up."""
        encode(message, self.settings), seconds(timeout)  # Bad arguments raise once, not for each target.
        gathering.refuse_dialogue(targets := targets_or_protocol)
        catalog = self._connection.catalog
        if isinstance(targets, Protocol | str):
            await catalog.refresh()
            asked = gathering.find_speakers(catalog.directory, targets, message, None, None)
        else:
            for target in (asked := gathering.listed(targets)):
                await catalog.agent(target.type)
        return await gathering.gather(
            asked,
            lambda to: self.ask(to, message, expect=expect, timeout=timeout, idempotency_key=idempotency_key),
            quorum,
        )

    # Watching

    def listen(self, topic: TopicId | str, *, after: str | None = None) -> LogReader[TopicEvent]:
        """Follow a topic from now, from a cursor, or with `after="0"` from the oldest event kept.

        `balances` gives the events of every source, and `balances/alice` those of one. `orders.*` is a
        pattern, which gives those of every topic that matches.
        """
        return topics.listen(self._connection, topic, after)

    @overload
    async def state(self, agent_id: AgentId | str, *, expect: None = None) -> dict[str, Any] | None: ...

    @overload
    async def state(self, agent_id: AgentId | str, *, expect: type[T]) -> T | None: ...

    async def state(self, agent_id: AgentId | str, *, expect: type | None = None) -> Any:
        """An instance's committed state, as the class `expect` or else as JSON data. None if it has none."""
        return await self._connection.read_state(as_agent_id(agent_id), expect)

    def instances(self, agent: str, *, prefix: str = "") -> AsyncIterator[AgentId]:
        """The agent's instances that have state and whose key starts with `prefix`, in no order."""
        return instances.with_state(self._connection, agent, prefix)

    async def wait_idle(self, timeout: Duration = 60) -> None:
        """Wait until no message is queued or running. Timers and waiting handlers do not count."""
        await idleness.wait_idle(self._connection, seconds(timeout))

    async def directory(self) -> Directory:
        """The guild's agents and live workers."""
        return await self._connection.directory()

    def user(self, user_id: str) -> User:
        return User(self._connection, user_id)

    # Changing

    async def cancel(self, conversation_id: str) -> None:
        """Stop a conversation's running, waiting and queued work. Once this returns, none of it commits."""
        check_name(conversation_id, "conversation id")
        await self._connection.write_everywhere(
            partial(Batch.cancel_conversation, conversation_id=conversation_id)
        )

    async def set_state(
        self, agent_id: AgentId | str, state: object, *, timeout: Duration = ASK_TIMEOUT
    ) -> None:
        """Replace an instance's whole state, after the messages that are in its inbox now.

        Raises `Refused` if the state does not fit, and `AskTimeout` if its turn does not come in time.
        """
        await instances.set_state(self._connection, self._target(agent_id), state, seconds(timeout))

    async def delete(self, agent_id: AgentId | str, *, timeout: Duration = ASK_TIMEOUT) -> None:
        """Remove an instance's state, after the messages that are in its inbox now. Raises `AskTimeout`."""
        await instances.delete(self._connection, self._target(agent_id), seconds(timeout))

    async def dead_letters(self, *, limit: int | None = None) -> list[DeadLetter]:
        """Oldest first."""
        return await dead_letters.oldest(self._connection, limit)

    async def retry_dead(self, id: str, *, resume: bool = False) -> None:
        """Put a dead letter back at the end of its inbox.

        Its handler starts from the beginning, or with `resume` goes on from its last checkpoint. Raises
        `NotFound` if it is gone, and `Cancelled` if its conversation was cancelled, which leaves it in place.
        """
        await dead_letters.retry(self._connection, id, resume=resume)

    async def discard_dead(self, id: str) -> None:
        """Raises `NotFound` if it is gone, as when somebody else has just retried it."""
        await dead_letters.discard(self._connection, id)

    async def subscribe(self, agent: AgentId | str, topic: TopicId | str, *, key: str | None = None) -> None:
        """Add a topic or pattern. With `key`, or an agent as `type/key`, that instance gets every source."""
        target = as_agent_id(agent)
        key = key or (target.key if "/" in shortest_form(agent) else None)
        await membership.subscribe(self._connection, target.type, shortest_form(topic), key)

    async def unsubscribe(self, agent: AgentId | str, topic: TopicId | str) -> None:
        """One that the guild file lists comes back when a worker with that file starts."""
        await membership.unsubscribe(self._connection, as_agent_id(agent).type, shortest_form(topic))

    async def remove(self, agent: AgentId | str, *, force: bool = False) -> None:
        """Take an agent out, and keep its state. With `force`, its messages become dead letters."""
        await membership.remove(self._connection, shortest_form(agent), force=force)

    async def register(
        self, type: str, cls: builtins.type[BaseAgent], factory: Callable[..., Any] | None = None
    ) -> None:
        """Host an agent in this process. One that the spec has keeps its properties and topics.

        `factory` makes each instance. It may be async, and may take the instance's `AgentId`.
        """
        async with self._registering:
            await self._host(registered(self._own_spec(), type, cls, factory))

    async def register_instance(self, agent_id: AgentId | str, agent: BaseAgent) -> None:
        """Host this very object. Its type is then hosted by this process alone."""
        target = self._target(agent_id)
        async with self._registering:
            before = self._worker.hostings.get(target.type) if self._worker else None
            await self._host(with_instance(self._own_spec(), before, target, agent))

    def _own_spec(self) -> GuildSpec:
        if self._spec:
            return self._spec
        about = self._connection.catalog.about
        return GuildSpec(
            id=self._id,
            name=about.name,
            description=about.description,
            revision=about.revision,
            limits=dict(about.limits),
            shards=about.shards,
            settings=self.settings,
            gateway=GatewaySpec.model_validate(about.gateway, extra="ignore"),
        )

    async def _host(self, hosting: Hosting) -> None:
        connection = self._connection
        await self._resources.supply(hosting, self._own_spec())
        if self._worker is None:
            shards = Shards(shard.broker for shard in connection.shards)
            self._worker = Worker(self._own_spec(), [], shards, self._observer)
            await self._worker.start()
        await self._worker.host(hosting, connection.catalog)

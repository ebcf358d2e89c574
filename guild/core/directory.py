"""The directory of a guild's agents, and the rules that find a message's recipients in it.

`AgentInfo` is part of the storage format.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, field_validator

from guild.core.errors import InvalidValue, NoSpeakers, UnknownAgent, did_you_mean
from guild.core.ids import DEFAULT_KEY, AgentId, check_text
from guild.core.props import Scope
from guild.core.protocols import Protocol
from guild.core.sessions import DialogueProtocol
from guild.core.threads import thread_key


def check_pattern(topic: str) -> str:
    if not re.fullmatch(r"[\w.*-]+", topic):
        raise InvalidValue(f"{topic!r} is not a topic or pattern. Use letters, digits, '_.-' and '*'.")
    return topic


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # What a later release adds is written back.


class Subscription(_Record):
    """A topic or a pattern with `*`. With a `key`, every source goes to that one instance."""

    model_config = ConfigDict(extra="ignore")  # Users make these too.

    topic: str
    key: str | None = None

    @field_validator("topic")
    @classmethod
    def _check_topic(cls, topic: str) -> str:
        return check_pattern(topic)

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str | None) -> str | None:
        return key if key is None else check_text(key, "subscription key")


class HandlerInfo(_Record):
    name: str
    type: str
    """The wire name of the message that it takes, or `*`."""
    events: bool
    requests: bool
    description: str = ""
    json_schema: dict[str, Any] = {}
    query: bool = False
    wire_schema: dict[str, Any] | None = None
    """`json_schema` with the fields' own names, if some have aliases. A handler reads either form."""
    answer_schema: dict[str, Any] = {}
    """Empty if neither the handler nor its message says what it answers."""


class ProtocolInfo(_Record):
    name: str
    version: str
    digest: str
    responds: bool = True
    """False for an agent that only ever opens this dialogue."""


class ProxyInfo(_Record):
    user_id: str | None
    default_target: str | None
    history_ttl: float
    turn_timeout: float


class AgentInfo(_Record):
    """What the guild knows of one agent."""

    id: str
    name: str
    description: str = ""
    scope: Scope = "shared"
    partitions: int
    user_facing: bool = False
    revision: int = 0
    topics: tuple[Subscription, ...] = ()
    """Every subscription in force."""
    added_topics: tuple[Subscription, ...] = ()
    """Those among them that `subscribe` made, which outlive a worker's declaration."""
    handlers: tuple[HandlerInfo, ...] = ()
    protocols: tuple[ProtocolInfo, ...] = ()
    periods: dict[str, float] = {}
    """Seconds between ticks, by `@every` method."""
    crons: dict[str, tuple[str, ...]] | None = None
    """Schedules such as `UTC 0 9 * * *`, by `@cron` method. None in a record that format 1 wrote."""
    maps: tuple[str, ...] = ()
    """The names of the `StateMap`s that it has or once had."""
    proxy: ProxyInfo | None = None
    host: str | None = None
    """The only worker that may host it, when it has a registered instance."""


def stored_agent(agent: AgentInfo) -> bytes:
    """Format 1 refuses a scope that it does not know, so `thread` is stored as a mark beside `user`."""
    fields = agent.model_dump(mode="json")
    return orjson.dumps(fields | {"scope": "user", "per_thread": True} if agent.scope == "thread" else fields)


def read_agent(stored: bytes) -> AgentInfo:
    fields = orjson.loads(stored)
    return AgentInfo.model_validate(fields | {"scope": "thread"} if fields.pop("per_thread", 0) else fields)


class WorkerInfo(_Record):
    id: str
    host: str
    pid: int
    revision: int
    agents: tuple[str, ...]
    format: int = 1
    """The newest storage format that it reads."""
    tenure: str = ""
    """Changes each time that the worker starts over. Its permits at a limit then lapse."""


class Directory:
    """A guild's agents at one moment. Iterate over it, or look one up by id."""

    def __init__(self, agents: Iterable[AgentInfo] = (), workers: Iterable[WorkerInfo] = ()) -> None:
        self.agents = {agent.id: agent for agent in sorted(agents, key=lambda agent: agent.id)}
        self.workers = tuple(workers)
        self._partitions = sum(agent.partitions for agent in self)
        self._subscribers: dict[str, list[tuple[AgentInfo, str | None]]] = {}

    def __iter__(self) -> Iterator[AgentInfo]:
        return iter(self.agents.values())

    def __len__(self) -> int:
        return len(self.agents)

    def __contains__(self, agent: object) -> bool:
        return agent in self.agents

    def __getitem__(self, agent: str) -> AgentInfo:
        try:
            return self.agents[agent]
        except KeyError:
            hint = did_you_mean(agent, self.agents) or f" It has: {', '.join(self.agents) or 'none'}."
            raise UnknownAgent(f"The guild has no agent {agent!r}.{hint}") from None

    def __repr__(self) -> str:
        return f"<Directory of {', '.join(self.agents)}>"

    def user_facing(self) -> list[AgentInfo]:
        """The agents that a user may name as a target."""
        defaults = {agent.proxy.default_target for agent in self if agent.proxy}
        return [agent for agent in self if agent.user_facing or agent.id in defaults]


def is_large(directory: Directory) -> bool:
    """Whether it has more inboxes than a worker can watch cheaply, so that writers name those they add to."""
    return directory._partitions > 256


def instance_key(agent: AgentInfo, key: str, user: str | None, thread: str | None = None) -> str:
    """In a user's conversation, the key `default` stands for that user, or for their thread."""
    if not user or key != DEFAULT_KEY or agent.scope == "shared":
        return key
    return thread_key(user, thread) if agent.scope == "thread" or agent.proxy else user


def subscribers(
    directory: Directory, topic: str, source: str, user: str | None, thread: str | None = None
) -> Collection[tuple[str, str]]:
    """The instances, as (type, key), that get an event: each once, however many patterns match."""
    cache = directory._subscribers
    matches = cache.get(topic)
    if matches is None:
        if len(cache) > 4096:
            cache.clear()
        matches = cache[topic] = [
            (agent, each.key)
            for agent in directory
            for each in agent.topics
            if fnmatchcase(topic, each.topic)
        ]
    return (
        {(agent.id, instance_key(agent, key or source, user, thread)) for agent, key in matches}
        if matches
        else ()
    )


def speakers(
    directory: Directory,
    protocol: Protocol | str,
    user: str | None,
    besides: str | None = None,
    thread: str | None = None,
) -> tuple[list[AgentId], list[str]]:
    """Return the instances that speak a protocol, and the agents that have another digest for its name."""
    digest, name = (protocol, protocol) if isinstance(protocol, str) else (protocol.digest, protocol.name)
    by_name = isinstance(protocol, DialogueProtocol)  # A move finds its handler by the name.
    spoken = [(agent, each) for agent in directory if agent.id != besides for each in agent.protocols]
    matching = {
        agent.id: AgentId(agent.id, instance_key(agent, DEFAULT_KEY, user, thread))
        for agent, each in spoken
        if each.digest == digest and each.responds and (each.name == name or not by_name)
    }
    differing = [
        f"{agent.id} (version {each.version}, digest {each.digest})"
        for agent, each in spoken
        if each.name == name and each.digest != digest
    ]
    if not matching:
        raise NoSpeakers(
            f"No other agent speaks {name!r} with the digest {digest}. "
            + (
                f"It is spoken with another digest by {', '.join(differing)}: use the same messages."
                if differing
                else "Add it to an agent's `protocols`, and start that agent."
            )
        )
    return list(matching.values()), differing


def proxy_for(directory: Directory, user: str) -> AgentInfo:
    """The proxy that serves this user alone, else the one that serves everybody."""
    for served in (user, None):
        for agent in directory:
            if agent.proxy and agent.proxy.user_id == served:
                return agent
    raise UnknownAgent(
        f"The guild has no user proxy that serves {user!r}. "
        "Add an agent with `class_name: guild.UserProxyAgent`, or check its `user_id`."
    )

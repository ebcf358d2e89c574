"""Keeps this process's copy of the directory, and makes every change to the directory in Redis.

Scripts refuse a batch that was built on an old version, so a stale copy does no harm.

The first shard holds the directory itself. Each other shard has a *mirror* of it, with the same version, so
that it can work while the first is down. Whoever changes the directory updates the mirrors, and whoever finds
a mirror behind does so too.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict

from guild.core.directory import AgentInfo, Directory, WorkerInfo, proxy_for, read_agent, stored_agent
from guild.core.errors import DefinitionError, InvalidValue, NotFound
from guild.core.settings import Settings
from guild.core.workflows.limits import Limit
from guild.streams.broker import Broker
from guild.streams.shards import Shards, if_reachable

_MIRROR_WITHIN = 2.0


class StoredLimit(Limit):
    model_config = ConfigDict(extra="allow")  # What a later release adds is written back.


class About(BaseModel, extra="allow"):
    """What Redis holds of a guild besides its agents. Part of the storage format."""

    name: str = ""
    description: str = ""
    revision: int = 0
    shards: int = 1
    settings: dict[str, Any] = {}
    """Only those that differ from the defaults."""
    routes: list[dict[str, str | None]] = []
    """For drawing. Workers route by their own file."""
    gateway: dict[str, Any] = {}
    """The doors that are open, for gateways that have no guild file."""
    limits: dict[str, StoredLimit] = {}
    """For showing. Workers keep to those of their own file."""
    retired: dict[str, AgentInfo] = {}
    """Removed agents, whose state is still stored."""


@dataclass(slots=True)
class Edit:
    """A change to the directory, which a function fills in after looking at the current one."""

    about: About
    agents: dict[str, AgentInfo | None] = field(default_factory=dict)
    must_be_empty: dict[str, str] = field(default_factory=dict)
    """The names of keys that must hold nothing in any shard, each with the error to give if it does."""


class Catalog:
    def __init__(
        self, broker: Broker, settings: Settings | None = None, shards: Shards | None = None
    ) -> None:
        """It follows the directory in `broker`'s shard."""
        self.directory = Directory()
        self.about = About()
        self.version = ""
        self.generation = ""
        """Changes when Redis has lost the guild. Empty while the guild is not declared."""
        self.settings = settings or Settings.model_validate({})
        self.on_change: Callable[[], None] = lambda: None
        self._own_settings = settings is not None
        self._broker = broker
        self._shards = shards or Shards([broker])
        self._checked_at = -1.0
        self._lock = asyncio.Lock()

    def for_shard(self, shard: int) -> "Catalog":
        """A catalog of another shard's mirror, which starts from what this one knows."""
        other = Catalog(self._shards[shard], self.settings, self._shards)
        other.directory, other.about, other.version = self.directory, self.about, self.version
        other._own_settings = self._own_settings
        return other

    async def catch_up(self) -> None:
        """Like `refresh`, and it first brings this shard's mirror up to date."""
        if self._broker.keys.shard:
            await self._update_mirror(self._broker)
        await self.refresh()

    async def find_newer(self, than: str) -> bool:
        """Whether there is a newer version. It needs the first shard only if the mirror has none."""
        await self.refresh()
        if self.version == than and self._broker.keys.shard:
            await self.catch_up()
        return self.version != than

    async def refresh(self, since: float | None = None) -> None:
        """Catch up with all that was declared before `since`, a `monotonic()` time, or before now."""
        since = monotonic() if since is None else since
        async with self._lock:
            if self._checked_at > since:
                return
            started = monotonic()
            if await self._broker.directory_version() != self.version.encode():
                await self._load()
            self._checked_at = started

    async def agent(self, agent_id: str) -> AgentInfo:
        """Find an agent. If it is unknown, refresh the copy before raising `UnknownAgent`."""
        while agent_id not in self.directory and await self.find_newer(self.version):
            pass
        return self.directory[agent_id]

    async def proxy(self, user: str) -> AgentInfo:
        """Find a user's proxy. If there is none, refresh the copy before raising `NotFound`."""
        while True:
            try:
                return proxy_for(self.directory, user)
            except NotFound:
                if not await self.find_newer(self.version):
                    raise

    async def with_workers(self) -> Directory:
        await self.refresh()
        workers, _ = await self._broker.roster()
        return Directory(self.directory, map(WorkerInfo.model_validate_json, workers))

    async def update(self, change: Callable[[Directory, Edit], None]) -> None:
        """Apply a change to the latest directory, and repeat it if another process changed that first."""
        while True:
            await self.refresh()
            edit = Edit(self.about.model_copy(deep=True))
            change(self.directory, edit)
            agents = {
                agent_id: stored_agent(info) if info else b""
                for agent_id, info in edit.agents.items()
                if info != self.directory.agents.get(agent_id)
            }
            if self.version and not agents and edit.about == self.about:
                break
            if self._broker.keys.shard:
                await Catalog(self._shards[0], self.settings, self._shards).update(change)
                return await self.catch_up()
            if await self._declare(edit, agents):
                await self.refresh()
                break
        if not self._broker.keys.shard:
            mirror = partial(if_reachable, read=self._update_mirror, within=_MIRROR_WITHIN)
            await asyncio.gather(*map(mirror, self._shards[1:]))
        return None

    async def _declare(self, edit: Edit, agents: dict[str, bytes]) -> bool:
        """False if the directory has changed since it was read."""
        for agent_id, info in edit.about.retired.items():
            if info.scope == "thread":
                edit.about.retired[agent_id] = AgentInfo.model_validate_json(stored_agent(info))
        for broker in self._shards[1:]:
            for name, error in edit.must_be_empty.items():
                if await broker.holds_anything(broker.keys.prefix + name):
                    raise InvalidValue(error)
        keys = self._broker.keys
        edit.about.shards = keys.shards
        reply = await self._broker.declare(
            version=self.version,
            new_version=secrets.token_hex(8),
            about=edit.about.model_dump_json().encode(),
            agents=agents,
            must_be_empty=[keys.prefix + name for name in edit.must_be_empty],
        )
        if reply not in ("ok", "stale"):
            raise InvalidValue(edit.must_be_empty[keys.name_of(reply)])
        return reply == "ok"

    async def _update_mirror(self, shard: Broker) -> None:
        """The mirror is read first, so what replaces it is never older."""
        home = self._shards[0]
        while await shard.directory_version() != await home.directory_version():
            mirror, original = await shard.read_directory(), await home.read_directory()
            if original.about is None:
                return
            gone = {orjson.loads(agent)["id"]: b"" for agent in mirror.agents}
            await shard.declare(
                version=mirror.version,
                new_version=original.version,
                about=original.about,
                agents=gone | {orjson.loads(agent)["id"]: agent for agent in original.agents},
                must_be_empty=(),
            )

    async def _load(self) -> None:
        stored, keys = await self._broker.read_directory(), self._broker.keys
        about = About.model_validate_json(stored.about or b"{}")
        if stored.version and about.shards != keys.shards:
            raise DefinitionError(
                f"Redis holds the guild {keys.guild_id!r} with `shards: {about.shards}`, and this process "
                f"has `shards: {keys.shards}`. Put the stored number in the guild file, and start it again. "
                f"To change the number, use `guild backup` and `guild restore --shards {keys.shards}`."
            )
        self.generation, self.version, self.about = stored.generation, stored.version, about
        self.directory = Directory(map(read_agent, stored.agents))
        if not self._own_settings:
            self.settings = Settings.model_validate(self.about.settings, extra="ignore")
        self.on_change()


async def find_shards(first: Broker, count: int | None) -> Shards:
    """The brokers of a guild that has this many shards, or as many as Redis says."""
    if count is None:
        count = About.model_validate_json((await first.read_directory()).about or b"{}").shards
    return Shards.around(first, count)

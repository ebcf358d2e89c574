"""Keeps this process's copy of the directory, and makes every change to the directory in Redis.

Scripts refuse a batch that was built on an old version, so a stale copy does no harm.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from pydantic import BaseModel, ConfigDict

from guild.core.directory import AgentInfo, Directory, WorkerInfo, proxy_for, read_agent, stored_agent
from guild.core.errors import InvalidValue, NotFound
from guild.core.settings import Settings
from guild.core.workflows.limits import Limit
from guild.streams.broker import Broker


class StoredLimit(Limit):
    model_config = ConfigDict(extra="allow")  # What a later release adds is written back.


class About(BaseModel, extra="allow"):
    """What Redis holds of a guild besides its agents. Part of the storage format."""

    name: str = ""
    description: str = ""
    revision: int = 0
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
    """Keys that must hold nothing, each with the error to give if it does."""


class Catalog:
    def __init__(self, broker: Broker, settings: Settings | None = None) -> None:
        self.directory = Directory()
        self.about = About()
        self.version = ""
        self.generation = ""
        """Changes when Redis has lost the guild. Empty while the guild is not declared."""
        self.settings = settings or Settings.model_validate({})
        self.on_change: Callable[[], None] = lambda: None
        self._own_settings = settings is not None
        self._broker = broker
        self._checked_at = -1.0
        self._lock = asyncio.Lock()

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
        if known := self.directory.agents.get(agent_id):
            return known
        await self.refresh()
        return self.directory[agent_id]

    async def proxy(self, user: str) -> AgentInfo:
        """Find a user's proxy. If there is none, refresh the copy before raising `NotFound`."""
        try:
            return proxy_for(self.directory, user)
        except NotFound:
            await self.refresh()
            return proxy_for(self.directory, user)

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
                return None
            for agent_id, info in edit.about.retired.items():
                if info.scope == "thread":
                    edit.about.retired[agent_id] = AgentInfo.model_validate_json(stored_agent(info))
            reply = await self._broker.declare(
                version=self.version,
                new_version=secrets.token_hex(8),
                about=edit.about.model_dump_json().encode(),
                agents=agents,
                must_be_empty=list(edit.must_be_empty),
            )
            if reply == "ok":
                return await self.refresh()
            if reply != "stale":
                raise InvalidValue(edit.must_be_empty[reply])

    async def _load(self) -> None:
        stored = await self._broker.read_directory()
        self.generation, self.version = stored.generation, stored.version
        self.about = About.model_validate_json(stored.about or b"{}")
        self.directory = Directory(map(read_agent, stored.agents))
        if not self._own_settings:
            self.settings = Settings.model_validate(self.about.settings, extra="ignore")
        self.on_change()

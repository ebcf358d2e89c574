"""The user's object behind an instance, and its state."""

import asyncio
import copy
import dataclasses
import inspect
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from guild.core.agent import AgentMetadata, BaseAgent, being_made
from guild.core.codec import SelfWriting, codec_for
from guild.core.errors import DefinitionError, LimitExceeded, Refused, StateError, describe, did_you_mean
from guild.core.ids import AgentId
from guild.core.settings import Settings
from guild.core.workflows.state_map import MapStore, StateMap
from guild.journal import activity
from guild.outbound.declarations import Hosting

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Actor:
    __slots__ = (
        "_foreign",
        "_hosting",
        "_key",
        "_settings",
        "agent",
        "blueprint",
        "clean",
        "good",
        "maps",
        "saved",
        "state_ttl",
    )

    def __init__(self, hosting: Hosting, key: str, settings: Settings) -> None:
        self._hosting = hosting
        self.blueprint = hosting.blueprint
        self.state_ttl = hosting.spec.state_ttl
        self._key = key
        self._settings = settings
        self._foreign = b""
        """Stored fields that only newer code knows, as a JSON object. They are written back as they were."""
        self.agent: BaseAgent | None = None
        self.saved: bytes | None = None
        """The state that Redis has, or will have once the queued changes are committed, if known."""
        self.good: bytes | None = None
        """The state to go back to when a handler fails."""
        self.maps: MapStore | None = None
        """Its `StateMap`s, as the present run sees them."""
        self.clean = False
        """Whether `agent` exists and holds exactly that state."""

    @property
    def needs_closing(self) -> bool:
        return self.agent is not None and type(self.agent).close is not BaseAgent.close

    async def prepare(self, state: bytes | None = None) -> BaseAgent:
        """The agent, with its last good state, or with the one given."""
        if self.agent is None:
            token = activity.current.set(None)  # What `on_start` sets going is no part of this handler.
            try:
                self.agent = await self._start()
            finally:
                activity.current.reset(token)
        elif state is None:
            state = self.good
        if state:
            await self._load(self.agent, state)
        return self.agent

    async def view(self, state: bytes | None) -> None:
        """Become an object for one query. It is not started, and so it need not be closed."""
        hosting = self._hosting
        if original := hosting.ready_made.get(self._key):
            if self.blueprint.custom_state:  # `load_state` could write into objects that a copy shares.
                raise DefinitionError(
                    f"A @query needs an object of its own, and a registered {type(original).__name__} "
                    "with load_state cannot be copied. Register its class, or make the method an @rpc."
                )
            state = state or hosting.first_states.get(self._key)
            self._hosting = dataclasses.replace(hosting, ready_made={self._key: copy.copy(original)})
        agent = await self._blank()
        if state:
            await self._load(agent, state)
        self.agent, self.clean = agent, True

    def dump(self, agent: BaseAgent) -> bytes | None:
        """The state model's JSON. For an agent with `save_state`, use `snapshot`."""
        codec = self.blueprint.state_codec
        if codec is None:
            if "state" in agent.__dict__:
                raise DefinitionError(
                    f"{type(agent).__name__} sets self.state, which would never be saved. "
                    "Annotate it in the class, as in `state: YourModel`."
                )
            return b"{}" if self.blueprint.maps else None  # That lists it among the instances with state.
        state = codec.dump(agent.state, self._settings)
        if self._foreign:
            state = self._foreign if state == b"{}" else state[:-1] + b"," + self._foreign[1:]
        return self._checked(state)

    async def snapshot(self, agent: BaseAgent) -> bytes | None:
        if not self.blueprint.custom_state:
            return self.dump(agent)
        state = await agent.save_state()
        written = state if isinstance(state, SelfWriting) else dict(state)
        return self._checked(codec_for(Any).dump(written, self._settings))

    async def replace_state(self, state: bytes) -> None:
        """Load another state under a running handler, which may hold a reference to the state's object."""
        assert self.agent
        before = getattr(self.agent, "state", None)
        await self._load(self.agent, state)
        if self.blueprint.state_class and before is not self.agent.state:
            _copy_fields(self.agent.state, before)
            self.agent.state = before

    def keep(self, state: bytes | None) -> bytes | None:
        """Make this the last good state, and return it if Redis needs to be told."""
        changed = state != self.saved
        self.saved = self.good = state
        return state if changed else None

    def go_back_to(self, state: bytes | None) -> None:
        self.saved, self.good, self.clean = None, state, False

    async def vet(self, state: bytes) -> bytes:
        """A state from outside as the agent would store it. Raises `Refused` if it does not fit.

        The stored state is not loaded for this, so one that no longer fits can be replaced.
        """
        name, data = self.blueprint.cls.__name__, codec_for(Any)
        if not (self.blueprint.state_class or self.blueprint.custom_state):
            raise Refused(f"{name} keeps no state.")
        agent, self.clean = self.agent or await self._blank(), False
        try:
            await self._load(agent, state)
            stored = await self.snapshot(agent) or b"{}"
        except (StateError, LimitExceeded) as error:
            raise Refused(f"The state does not fit {name}. {describe(error.__cause__ or error)}") from None
        known = data.load(stored)
        if unknown := [field for field in data.load(state) if field not in known]:
            raise Refused(
                f"The state of {name} has no field {unknown[0]!r}.{did_you_mean(unknown[0], known)}"
            )
        return stored

    def forget(self) -> None:
        self.go_back_to(None)
        self._foreign = b""

    async def close(self, log: "FilteringBoundLogger") -> None:
        agent, self.agent, self.clean = self.agent, None, False
        if agent is not None and (task := asyncio.current_task()):
            cancels = task.cancelling()
            try:
                async with asyncio.timeout(self._settings.grace):
                    await asyncio.create_task(agent.close())
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and task.cancelling() > cancels:
                    raise  # Any other cancel comes from something that `close` has awaited.
                log.exception("close() failed", agent=str(agent.id))

    def _checked(self, state: bytes) -> bytes:
        if len(state) > self._settings.max_state_bytes:
            raise LimitExceeded(
                "max_state_bytes",
                f"The state is {len(state)} bytes, over {self._settings.max_state_bytes}. "
                "Spread it over more keys, or store the bulk elsewhere.",
            )
        return state

    async def _blank(self) -> BaseAgent:
        hosting, blueprint = self._hosting, self.blueprint
        agent = await self._make()
        if blueprint.state_class and "state" not in agent.__dict__:
            agent.state = blueprint.state_class()
        if self._key in hosting.ready_made:
            if self._key not in hosting.first_states:
                hosting.first_states[self._key] = await self.snapshot(agent)
            self.good = self.good or hosting.first_states[self._key]
        return agent

    async def _start(self) -> BaseAgent:
        agent = await self._blank()
        if self.good:
            await self._load(agent, self.good)
        if type(agent).on_start is not BaseAgent.on_start or not self.good:
            await agent.on_start()
            self.good = await self.snapshot(agent)
        return agent

    async def _make(self) -> BaseAgent:
        hosting, spec = self._hosting, self._hosting.spec
        agent_id = AgentId(spec.id, self._key)
        metadata = AgentMetadata(spec.id, self._key, spec.name, spec.description)
        agent = hosting.ready_made.get(self._key)
        if agent is None:
            token = being_made.set((agent_id, metadata, hosting.props, hosting.resources))
            try:
                made = hosting.factory(agent_id) if hosting.factory else hosting.blueprint.cls()
                agent = await made if inspect.isawaitable(made) else made
            finally:
                being_made.reset(token)
        else:
            agent.__dict__.update(hosting.resources)  # It may still have those of an earlier worker.
        if not isinstance(agent, hosting.blueprint.cls):
            raise DefinitionError(
                f"The factory of {spec.id!r} returned {type(agent).__name__}. "
                f"Return a {hosting.blueprint.cls.__name__}, or register the class that it makes."
            )
        agent.id, agent.metadata = agent_id, metadata
        agent.__dict__.setdefault("props", hosting.props)
        for attribute, resource in hosting.resources.items():
            agent.__dict__.setdefault(attribute, resource)
        for name, (key_type, value_type) in self.blueprint.maps.items():
            agent.__dict__[name] = StateMap(name, key_type, value_type, lambda: self.maps)
        return agent

    async def _load(self, agent: BaseAgent, state: bytes) -> None:
        blueprint = self.blueprint
        try:
            if blueprint.custom_state:
                await agent.load_state(codec_for(Any).load(state))
            elif blueprint.state_codec:
                agent.state = blueprint.state_codec.load(state)
                if self._hosting.outdated:
                    self._keep_foreign_fields(agent, state)
        except Exception as error:
            raise StateError(
                f"The stored state of {agent.id} cannot be loaded, and was left as it is. {describe(error)} "
                "Give new fields a default, or convert old state in a model_validator(mode='before')."
            ) from error

    def _keep_foreign_fields(self, agent: BaseAgent, state: bytes) -> None:
        self._foreign, data = b"", codec_for(Any)
        known = data.load(self.dump(agent) or b"{}")
        if foreign := {name: value for name, value in data.load(state).items() if name not in known}:
            self._foreign = data.dump(foreign, self._settings)


def _copy_fields(source: Any, target: Any) -> None:
    if isinstance(source, BaseModel):
        target.__setstate__(source.__getstate__())
    else:
        for field in dataclasses.fields(source):
            object.__setattr__(target, field.name, getattr(source, field.name))

"""`GuildUnderTest`: a guild that runs inside a test."""

import asyncio
import math
from collections.abc import Mapping
from time import monotonic
from typing import Any, Self, TypeVar

from guild.api.guild import Guild
from guild.client.dead_letters import DeadLetter
from guild.client.locator import GuildSource, read_source
from guild.core.durations import Duration, milliseconds, seconds
from guild.core.errors import AskTimeout, DefinitionError
from guild.core.ids import AgentId, TopicId
from guild.core.messages import RawMessage, decode, is_message_class, wire_name
from guild.spec.models import GuildSpec
from guild.testing.failures import CheckFailed, FirstFailure
from guild.testing.idleness import next_event, schedulers
from guild.testing.observer import CheckingObserver, Errors
from guild.testing.specs import Fake, adapted, class_and_factory, own_code

T = TypeVar("T")

_PATIENCE = 60.0


class GuildUnderTest(Guild):
    """A `Guild` whose handlers' exceptions come out of its `async with` block. It ignores `GUILD_URL`."""

    def __init__(
        self,
        source: GuildSource,
        *,
        url: str | None = None,
        fakes: Mapping[str, Fake] | None = None,
        properties: Mapping[str, Mapping[str, Any]] | None = None,
        settings: Mapping[str, Any] | None = None,
        resources: Mapping[str, object] | None = None,
        replay: bool = False,
        may_raise: Errors = (),
    ) -> None:
        """`fakes` and `properties` go by agent id. `may_raise` has the exceptions that fail no test."""
        real, fakes = read_source(source, hosting=True), fakes or {}
        assert isinstance(real, GuildSpec)
        spec = adapted(real, fakes, properties or {}, settings or {})
        self._fakes = {agent_id: class_and_factory(fake) for agent_id, fake in fakes.items()}
        self._in_memory = not url or url.startswith("memory:")
        hosted = [agent.id for agent in spec.agents if agent.id not in fakes]
        super().__init__(spec, url or f"memory://{spec.id}", hosted, resources)
        self._failure = FirstFailure()
        self._observer = self._checks = CheckingObserver(
            self._failure, may_raise, own_code(spec, fakes) if replay else ()
        )
        self._letters_read: set[str] = set()
        self._skew_ms = 0

    async def __aenter__(self) -> Self:
        __tracebackhide__ = True
        await super().__aenter__()
        try:
            for agent_id, (cls, factory) in self._fakes.items():
                await self.register(agent_id, cls, factory)
            self._failure.raise_once()
        except BaseException:
            await super().__aexit__()
            raise
        self._failure.attach()
        return self

    async def __aexit__(self, *raised: object) -> None:
        __tracebackhide__ = True
        self._failure.detach()
        try:
            if not any(raised) and not self._failure.error:
                await self._until_idle(_PATIENCE)
                await self._check_dead_letters()
        finally:
            await super().__aexit__()
            self._failure.raise_once()

    async def wait_idle(self, timeout: Duration = _PATIENCE) -> None:
        """Wait until nothing more will happen unless the clock is advanced or a message is sent."""
        __tracebackhide__ = True
        await self._until_idle(seconds(timeout))

    async def advance(self, duration: Duration) -> None:
        """Let this much of the guild's time pass, and return when all that it set off is done.

        The clock stops at each timer on the way, so one that another has set fires in its turn.
        """
        __tracebackhide__ = True
        left_ms = milliseconds(duration)
        now_ms, due_ms = await self._until_idle(_PATIENCE)
        # The real time that handlers take comes on top, or a chain of timers would overrun the duration.
        while left_ms:
            step_ms = math.ceil(min(due_ms - now_ms, left_ms))
            await self._skip(step_ms)
            left_ms -= step_ms
            now_ms, due_ms = await self._until_idle(_PATIENCE)

    async def sent(
        self, cls: type[T], *, to: AgentId | TopicId | str | None = None, by: AgentId | str | None = None
    ) -> list[T]:
        """Once the guild is idle, the messages of this class that agents have sent, oldest first.

        `to` is an agent or a topic and `by` an agent, with or without a key. `RawMessage` means any class.
        """
        __tracebackhide__ = True
        if not is_message_class(cls):
            raise DefinitionError(f"sent() takes a message class, not {cls!r}.")
        await self._until_idle(_PATIENCE)
        return [
            decode(cls, head["type"], body)
            for address, head, body in self._checks.sent
            if (cls is RawMessage or head["type"] == wire_name(cls))
            and _names(to, address)
            and _names(by, head["sender"])
        ]

    async def dead_letters(self, *, limit: int | None = None) -> list[DeadLetter]:
        """Once the guild is idle. A dead letter that the test has read does not fail it."""
        __tracebackhide__ = True
        await self._until_idle(_PATIENCE)
        letters = await super().dead_letters(limit=limit)
        self._letters_read.update(letter.id for letter in letters)
        return letters

    async def _skip(self, step_ms: int) -> None:
        await self._connection.write_everywhere(lambda batch: batch.advance_clock(step_ms))
        self._skew_ms += step_ms

    async def _until_idle(self, patience: float) -> tuple[int, float]:
        """The guild's time, and when something is next due."""
        __tracebackhide__ = True
        connection, deadline, pause = self._connection, monotonic() + patience, 0.001
        while True:
            self._failure.raise_once()
            tenures = self._worker.tenures if self._worker else []
            if tenures and all(tenure.clock.skew_ms == self._skew_ms for tenure in tenures):
                times = await next_event(connection, tenures)
                if times and times[0] < times[1]:
                    self._failure.raise_once()
                    return times
            if monotonic() > deadline:
                break
            await asyncio.sleep(pause := min(pause * 1.5, 0.05))
        busy = ", ".join(
            sorted(instance.address for each in schedulers(tenures) for instance in each.working)
        )
        raise AskTimeout(
            f"The guild is still busy after {patience:g} s{busy and f', at {busy}'}. "
            "A handler should wait with ctx.sleep(), which advance() ends, and not with asyncio.sleep()."
        )

    async def _check_dead_letters(self) -> None:
        __tracebackhide__ = True
        lines = [
            f"  {letter.type} to {letter.agent}: {letter.error}"
            for letter in await super().dead_letters()
            if letter.id not in self._letters_read
            and (str(letter.agent), letter.message_id) not in self._checks.excused
        ]
        if lines:
            remedy = "If the test expects that, read them with `await guild.dead_letters()`."
            raise CheckFailed("\n".join(["These messages became dead letters:", *lines, remedy]))

    async def _close(self) -> None:
        try:
            if self._worker and not self._in_memory:
                await self._worker.stop()
                for shard in self._connection.shards:
                    await shard.broker.delete_guild()
        finally:
            await super()._close()


def _names(wanted: AgentId | TopicId | str | None, address: str) -> bool:
    return wanted is None or str(wanted) in (address, address.partition("/")[0])

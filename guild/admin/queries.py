"""`Admin`: the questions that an operator asks of a guild."""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial

from guild.admin import traffic
from guild.admin.dead_letters import (
    BulkResult,
    DeadCounts,
    apply_to_each,
    letters_page,
    matching,
    read_counts,
)
from guild.admin.instances import Instance, instances_page, read_instance
from guild.admin.journals import Call, read_calls
from guild.admin.paging import Page, shard_by_shard
from guild.admin.shards import read_sharded_status
from guild.admin.status import Status, read_status
from guild.admin.trace import Trace, read_trace
from guild.admin.traffic import Filter, Handled, Missed
from guild.admin.unfinished import Unfinished, handlers_page, with_compensations
from guild.client import dead_letters
from guild.client.connection import Connection
from guild.client.dead_letters import DeadLetter
from guild.core.errors import NotFound
from guild.core.ids import as_agent_id, check_name, check_text
from guild.outbound.clock import moment
from guild.spec.drawing import Drawing, draw_guild
from guild.spec.models import Route
from guild.streams.broker import Broker
from guild.streams.commands import timers


class Admin:
    """The queries on an open guild. A result comes from several reads, so it is not a snapshot."""

    def __init__(self, connection: Connection, guild_id: str) -> None:
        self._connection = connection
        self._guild_id = guild_id

    async def _refreshed(self) -> Connection:
        """Return the connection with its directory refreshed.

        It raises if Redis has no such guild, since a mistyped id would otherwise look like a healthy one.
        """
        connection = self._connection
        await connection.catalog.refresh()
        if not connection.catalog.generation:
            raise NotFound(
                f"Redis has no guild {self._guild_id!r}. Check the id and the URL, or start a worker."
            )
        return connection

    async def now(self) -> datetime:
        """The guild's time, by which the times in other results are to be judged."""
        return moment((await timers.guild_time(self._connection.broker))[0])

    async def status(self, *, most: int = 10, slow_after: float = 60.0) -> Status:
        """Lists up to `most` retrying messages, and as many waiting ones.

        A message that nothing holds up is stuck once it is `slow_after` seconds old.
        """
        if len(self._connection.shards) > 1:
            return await read_sharded_status(
                self._connection, self._guild_id, most=most, slow_after=slow_after
            )
        return await read_status(await self._refreshed(), self._guild_id, most=most, slow_after=slow_after)

    async def drawing(self, *, refresh: bool = True) -> Drawing:
        """Draw the agents and routes that the guild has declared in Redis."""
        catalog = (await self._refreshed() if refresh else self._connection).catalog
        return draw_guild(catalog.directory, map(Route.model_validate, catalog.about.routes))

    async def recent(self, most: int, wanted: Filter | None = None) -> list[Handled]:
        """The last attempts that match, oldest first."""
        return await traffic.recent_everywhere(await self._refreshed(), most, wanted or Filter())

    async def follow(self, wanted: Filter | None = None, *, last: int = 0) -> AsyncIterator[Handled | Missed]:
        """The `last` attempts that match, and then each new one."""
        async for row in traffic.follow(await self._refreshed(), wanted or Filter(), last=last):
            yield row

    async def trace(self, conversation_id: str) -> Trace:
        """Raises `NotFound` if nothing of the conversation is found."""
        check_name(conversation_id, "conversation id")
        connection = await self._refreshed()
        trace = await read_trace(connection, conversation_id)
        if not trace.spans and not trace.cancelled:
            deep = "" if trace.searched_all else "deep in a long queue, or "
            raise NotFound(
                f"Found nothing of the conversation {conversation_id}. Check the id. It may also be {deep}"
                f"older than the last {connection.settings.handled_log_length:,} messages."
            )
        return trace

    async def instances(
        self, agent: str, *, prefix: str = "", cursor: str | None = None, most: int = 50
    ) -> Page[str]:
        """The agent's instances that have state, and whose key starts with `prefix`."""
        connection = await self._refreshed()
        stored = await connection.stored_agent(agent)
        prefix = prefix and check_text(prefix, "prefix")
        return await shard_by_shard(
            connection, cursor, most, lambda broker, *page: instances_page(broker, stored, prefix, *page)
        )

    async def instance(self, instance_id: str) -> Instance:
        connection, target = await self._refreshed(), as_agent_id(instance_id)
        return await read_instance(
            connection.at(target.key).broker, await connection.stored_agent(target.type), target.key
        )

    async def handlers(
        self, *, agent: str | None = None, state: str | None = None, cursor: str | None = None, most: int = 50
    ) -> Page[Unfinished]:
        """The handlers that wait or are parked, or with `state` only one of those kinds."""

        async def read(broker: Broker, cursor: str | None, most: int) -> Page[Unfinished]:
            page = await handlers_page(broker, agent, state, cursor, most)
            return Page(await with_compensations(broker, page.items), page.next)

        return await shard_by_shard(await self._refreshed(), cursor, most, read)

    async def journal(self, journal_id: str, *, cursor: str | None = None) -> Page[Call]:
        """Raises `NotFound` once its handler has ended."""
        check_name(journal_id, "journal id")
        *others, last = (await self._refreshed()).shards
        for shard in others:
            with suppress(NotFound):
                return await read_calls(shard.broker, journal_id, cursor)
        return await read_calls(last.broker, journal_id, cursor)

    async def dead_letters(
        self,
        *,
        agent: str | None = None,
        reason: str | None = None,
        payloads: bool = True,
        after: str | None = None,
    ) -> AsyncIterator[DeadLetter]:
        """Yield the present dead letters, oldest first. `agent` is an agent or an instance."""
        async for letter in matching(await self._refreshed(), agent, reason, payloads=payloads, after=after):
            yield letter

    async def newest_dead_letters(
        self,
        *,
        agent: str | None = None,
        reason: str | None = None,
        cursor: str | None = None,
        most: int = 50,
    ) -> Page[DeadLetter]:
        """They come without payloads."""
        return await letters_page(await self._refreshed(), agent, reason, cursor, most)

    async def dead_counts(self) -> DeadCounts:
        return await read_counts(await self._refreshed())

    async def dead_letter(self, letter_id: str) -> DeadLetter:
        return await dead_letters.find(await self._refreshed(), letter_id)

    async def retry_dead(self, ids: Iterable[str], *, resume: bool = False) -> BulkResult:
        return await apply_to_each(await self._refreshed(), partial(dead_letters.retry, resume=resume), ids)

    async def discard_dead(self, ids: Iterable[str]) -> BulkResult:
        return await apply_to_each(await self._refreshed(), dead_letters.discard, ids)

"""`Admin`: the questions that an operator asks of a guild."""

from collections.abc import AsyncIterator, Iterable
from functools import partial

from guild.admin import traffic
from guild.admin.dead_letters import BulkResult, DeadCount, apply_to_each, letters_page, matching, read_counts
from guild.admin.instances import Instance, instances_page, read_instance
from guild.admin.journals import Call, read_calls
from guild.admin.paging import Page
from guild.admin.status import Status, read_status
from guild.admin.trace import Trace, read_trace
from guild.admin.traffic import Filter, Handled, Missed
from guild.admin.unfinished import Unfinished, handlers_page, with_compensations
from guild.client import dead_letters
from guild.client.connection import Connection
from guild.client.dead_letters import DeadLetter, read_dead_letter
from guild.core.errors import NotFound
from guild.core.ids import as_agent_id, check_name, check_text
from guild.spec.drawing import Drawing, draw_guild
from guild.spec.models import Route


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

    async def status(self, *, most: int = 10, slow_after: float = 60.0) -> Status:
        """Lists up to `most` retrying messages, and as many waiting ones.

        A message that nothing holds up is stuck once it is `slow_after` seconds old.
        """
        return await read_status(await self._refreshed(), self._guild_id, most=most, slow_after=slow_after)

    async def drawing(self) -> Drawing:
        """Draw the agents and routes that the guild has declared in Redis."""
        catalog = (await self._refreshed()).catalog
        return draw_guild(catalog.directory, map(Route.model_validate, catalog.about.routes))

    async def recent(self, most: int, wanted: Filter | None = None) -> list[Handled]:
        """The last attempts that match, oldest first."""
        return await traffic.recent(await self._refreshed(), most, wanted or Filter())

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
        return await instances_page(
            connection.broker, stored, prefix and check_text(prefix, "prefix"), cursor, most
        )

    async def instance(self, instance_id: str) -> Instance:
        connection, target = await self._refreshed(), as_agent_id(instance_id)
        return await read_instance(connection.broker, await connection.stored_agent(target.type), target.key)

    async def handlers(
        self, *, agent: str | None = None, state: str | None = None, cursor: str | None = None, most: int = 50
    ) -> Page[Unfinished]:
        """The handlers that wait or are parked, or with `state` only one of those kinds."""
        broker = (await self._refreshed()).broker
        page = await handlers_page(broker, agent, state, cursor, most)
        return Page(await with_compensations(broker, page.items), page.next)

    async def journal(self, journal_id: str, *, cursor: str | None = None) -> Page[Call]:
        """Raises `NotFound` once its handler has ended."""
        check_name(journal_id, "journal id")
        return await read_calls((await self._refreshed()).broker, journal_id, cursor)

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
        return await letters_page((await self._refreshed()).broker, agent, reason, cursor, most)

    async def dead_counts(self) -> list[DeadCount]:
        return await read_counts((await self._refreshed()).broker)

    async def dead_letter(self, letter_id: str) -> DeadLetter:
        return read_dead_letter(await dead_letters.find(await self._refreshed(), letter_id))

    async def retry_dead(self, ids: Iterable[str], *, resume: bool = False) -> BulkResult:
        return await apply_to_each(await self._refreshed(), partial(dead_letters.retry, resume=resume), ids)

    async def discard_dead(self, ids: Iterable[str]) -> BulkResult:
        return await apply_to_each(await self._refreshed(), dead_letters.discard, ids)

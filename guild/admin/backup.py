"""Backs a guild up to a file, and restores it. Neither declares anything, as opening a `Guild` would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from time import monotonic

from guild.client.locator import GuildSource, Locator, read_source
from guild.core.errors import InvalidValue, NotFound
from guild.outbound.catalog import Catalog, find_shards
from guild.outbound.courier import Courier
from guild.spec.models import GuildSpec
from guild.streams.backup.export import export
from guild.streams.backup.file import create_backup, open_backup
from guild.streams.backup.resharding import reshard
from guild.streams.backup.restore import restore
from guild.streams.broker import Broker
from guild.streams.commands import outboxes
from guild.streams.connect.connector import Connector
from guild.streams.health import check_version
from guild.streams.keys import Keys
from guild.streams.shards import Shards

_TIMEOUT = 10.0


async def back_up(source: GuildSource, path: Path, url: str | None = None) -> float:
    """Write a guild to a file, and return for how many seconds its writes were paused."""
    guild = read_source(source, hosting=False)
    guild_id = guild if isinstance(guild, str) else guild.id
    async with _pinned_shards(guild_id, Locator(guild, url), None) as shards:
        await (catalog := Catalog(shards[0])).refresh()
        if not catalog.version:
            raise NotFound(
                f"Redis at {shards[0].connector.location} has no guild {guild_id!r}. "
                "Check the id and the URL."
            )
        async with aclosing(Courier(shards, catalog.settings)) as courier:
            pause_ids = [writer.id for writer in courier.writers]
            with create_backup(path, guild_id) as backup:
                started = monotonic()
                backup.finish(
                    await export(shards, backup, pause_ids, partial(_empty_outboxes, shards, courier))
                )
                return monotonic() - started


async def _empty_outboxes(shards: Shards, courier: Courier) -> None:
    """Carrying an answer can fill another outbox, so this goes on until all are empty at once."""
    while pairs := [
        (broker.keys.shard, target)
        for broker in shards
        for target in (await outboxes.sizes(broker)).by_target
    ]:
        await asyncio.gather(*(courier.flush(*pair) for pair in pairs))


async def restore_from(path: Path, url: str | None = None, shards: int | None = None) -> str:
    """Put the guild in a file on a server that does not hold it, and return its id.

    With `shards`, the guild gets that many.
    """
    with open_backup(path) as backup:
        spec = GuildSpec(id=backup.guild_id, revision=0)
        count, records = shards or backup.shards, backup.records()
        if count != backup.shards:
            records = reshard(records, backup.shards, count)
        async with _pinned_shards(backup.guild_id, Locator(spec, url), count) as brokers:
            await restore(brokers, records, backup.taken_ms)
        return backup.guild_id


@asynccontextmanager
async def _pinned_shards(guild_id: str, locator: Locator, count: int | None) -> AsyncIterator[Shards]:
    """A failover ends the work, since the next server may lack writes and cannot go on with a scan."""
    keys = Keys(guild_id)
    async with AsyncExitStack() as exits:
        exits.push_async_callback(locator.leave)
        location = await locator.enter(memory_will_do=False)
        if location.kind == "memory":
            raise InvalidValue("memory:// keeps nothing between commands. Give the URL of a real server.")
        exits.callback((connector := Connector(location, keys.prefix)).close)
        first = Broker(connector, keys, timeout=_TIMEOUT, patience=_TIMEOUT)
        exits.push_async_callback(first.close)
        await check_version(first)
        exits.push_async_callback((shards := await find_shards(first, count)).close)
        for broker in shards[1:]:
            await check_version(broker)
        pinned = Shards(broker.twin(pinned=True, identity=broker.identity) for broker in shards)
        exits.push_async_callback(pinned.close)
        yield pinned

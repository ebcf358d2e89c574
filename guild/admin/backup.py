"""Backs a guild up to a file, and restores it. Neither declares anything, as opening a `Guild` would."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from time import monotonic

from guild.client.locator import GuildSource, Locator, read_source
from guild.core.errors import InvalidValue, NotFound
from guild.spec.models import GuildSpec
from guild.streams.backup.export import export
from guild.streams.backup.file import create_backup, open_backup
from guild.streams.backup.restore import restore
from guild.streams.broker import Broker
from guild.streams.connect.connector import Connector
from guild.streams.health import check_version
from guild.streams.keys import Keys

_TIMEOUT = 10.0


async def back_up(source: GuildSource, path: Path, url: str | None = None) -> float:
    """Write a guild to a file, and return for how many seconds its writes were paused."""
    guild = read_source(source, hosting=False)
    guild_id = guild if isinstance(guild, str) else guild.id
    async with _pinned_broker(guild_id, Locator(guild, url)) as broker:
        if not (await broker.read_directory()).version:
            raise NotFound(
                f"Redis at {broker.connector.location} has no guild {guild_id!r}. Check the id and the URL."
            )
        with create_backup(path, guild_id) as backup:
            started = monotonic()
            backup.finish(await export(broker, backup.write))
            return monotonic() - started


async def restore_from(path: Path, url: str | None = None) -> str:
    """Put the guild in a file on a server that does not hold it, and return its id."""
    with open_backup(path) as backup:
        spec = GuildSpec(id=backup.guild_id, revision=0)
        async with _pinned_broker(backup.guild_id, Locator(spec, url)) as broker:
            await restore(broker, backup.records(), backup.taken_ms)
        return backup.guild_id


@asynccontextmanager
async def _pinned_broker(guild_id: str, locator: Locator) -> AsyncIterator[Broker]:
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
        broker = first.twin(pinned=True, identity=first.identity)
        exits.push_async_callback(broker.close)
        yield broker

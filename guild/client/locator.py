"""Works out which guild is meant, and which server holds it."""

import asyncio
import os
from pathlib import Path

from guild.core.errors import NotFound
from guild.core.ids import check_name
from guild.core.log import get_logger
from guild.spec.environment import load_env_file
from guild.spec.files import load_spec
from guild.spec.models import GuildSpec
from guild.spec.problems import refuse
from guild.streams.connect.urls import Location, parse_url
from guild.streams.private import NoServer, PrivateServer

GuildSource = GuildSpec | str | os.PathLike[str]

_FILE_ENDINGS = (".yaml", ".yml", ".json", ".toml")


def read_source(source: GuildSource, *, hosting: bool) -> GuildSpec | str:
    """Return the guild's spec, or its id if only that was given.

    The agents' classes are imported only for `hosting`, because a client need not have them.
    """
    if isinstance(source, GuildSpec):
        refuse(load_env_file(source.env_file, source.source))
        return source
    if hosting or not isinstance(source, str) or source.lower().endswith(_FILE_ENDINGS) or os.sep in source:
        return load_spec(Path(source), import_classes=hosting)
    return check_name(source, "guild id")


class Locator:
    """Finds a guild's server: the one at the URL, else at `GUILD_URL`, else the guild's private one.

    A private server is kept running from `enter` until `leave`.
    """

    def __init__(self, guild: GuildSpec | str, url: str | None) -> None:
        self._guild = guild
        self._url = url or os.environ.get("GUILD_URL")
        self._private: PrivateServer | None = None

    async def enter(self, *, memory_will_do: bool) -> Location:
        if self._url:
            return parse_url(self._url)
        guild = self._guild
        guild_id = guild if isinstance(guild, str) else guild.id
        folder = guild.source.parent if isinstance(guild, GuildSpec) and guild.source else Path.cwd()
        if isinstance(guild, str) and not (folder / ".guild" / guild_id).is_dir():
            raise NotFound(
                f"There is no guild {guild_id!r} in {folder}. Give its file in place of its id, "
                "or give its server's URL, or set GUILD_URL."
            )
        self._private = PrivateServer(folder, guild_id)
        acquiring = asyncio.ensure_future(asyncio.to_thread(self._private.acquire))
        try:
            return parse_url(await asyncio.shield(acquiring))
        except asyncio.CancelledError:
            await asyncio.wait([acquiring])
            raise
        except NoServer as error:
            self._private = None
            if not memory_will_do:
                raise
            get_logger(guild=guild_id).warning(f"Running in memory: nothing will be kept. {error}")
            return Location("memory")

    async def leave(self) -> None:
        private, self._private = self._private, None
        if private:
            await asyncio.to_thread(private.release)

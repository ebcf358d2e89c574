"""Watches a guild's files for `guild run --reload`."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from guild.spec.models import GuildSpec

# Not every JSON or TOML file: agents may write their data beside their code.
_WATCHED = (".py", ".yaml", ".yml")
_CHILDREN = (".js", ".mjs", ".cjs", ".ts", ".mts")


async def valid_changes(
    spec: "GuildSpec", validate: Sequence[str], log: "FilteringBoundLogger"
) -> AsyncGenerator[None]:
    """Yield after each change to the files that `guild validate` accepts.

    The check runs in a process of its own, because this one has imported the agents' old code.
    """
    from watchfiles import Change, DefaultFilter, awatch

    source, not_ignored = spec.source, DefaultFilter()
    assert source
    folders = {(source.parent / path).resolve() for path in (".", *spec.import_paths)}
    guild_file = str(source.parent.resolve() / source.name)
    watched = _WATCHED + _CHILDREN if any(agent.command for agent in spec.agents) else _WATCHED

    def matters(change: Change, path: str) -> bool:
        return (path.endswith(watched) or path == guild_file) and not_ignored(change, path)

    async for changes in awatch(
        *filter(Path.is_dir, folders), watch_filter=matters, ignore_permission_denied=True
    ):
        files = sorted({os.path.relpath(path) for _, path in changes})  # noqa: ASYNC240
        check = await asyncio.create_subprocess_exec(*validate, stdout=asyncio.subprocess.DEVNULL)
        if await check.wait() == 0:
            log.info("Reloading", changed=files)
            yield
        else:
            log.error("Not reloading until the problems above are mended", changed=files)

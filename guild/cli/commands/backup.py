"""`guild backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from guild.cli import loop, output
from guild.cli.options import GuildArgument, UrlOption
from guild.core.shards import MOST_SHARDS

BackupArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The backup file.")]


def backup(source: GuildArgument, file: BackupArgument, url: UrlOption = None) -> None:
    """Write a whole guild to a file. Workers and clients may run, and their writes wait meanwhile."""
    from guild.admin.backup import back_up

    paused = loop.run(back_up(source, file, url))
    output.show(f"Wrote {file}. The guild's writes waited for {paused:.2f} s.")


def restore(
    file: BackupArgument,
    shards: Annotated[
        int | None, typer.Option(min=1, max=MOST_SHARDS, metavar="N", help="Give the guild this many shards.")
    ] = None,
    url: UrlOption = None,
) -> None:
    """Put a backup's guild on a server that does not hold it. If it is cut off, run it again."""
    from guild.admin.backup import restore_from

    guild_id = loop.run(restore_from(file, url, shards))
    condition = f", with `shards: {shards}` in its file" if shards else ""
    output.show(f"Restored {guild_id}. Its workers can start now{condition}.")

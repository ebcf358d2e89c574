"""`guild backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from guild.cli import loop, output
from guild.cli.options import GuildArgument, UrlOption

BackupArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The backup file.")]


def backup(source: GuildArgument, file: BackupArgument, url: UrlOption = None) -> None:
    """Write a whole guild to a file. Workers and clients may run, and their writes wait meanwhile."""
    from guild.admin.backup import back_up

    paused = loop.run(back_up(source, file, url))
    output.show(f"Wrote {file}. The guild's writes waited for {paused:.2f} s.")


def restore(file: BackupArgument, url: UrlOption = None) -> None:
    """Put a backup's guild on a server that does not hold it. If it is cut off, run it again."""
    from guild.admin.backup import restore_from

    output.show(f"Restored {loop.run(restore_from(file, url))}. Its workers can start now.")

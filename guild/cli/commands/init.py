"""`guild init`."""

import re
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from guild.cli import output
from guild.core.errors import GuildError, InvalidValue
from guild.core.extras import install_hint


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it. It may be `.`.")],
) -> None:
    """Write a small project that runs, with a test. It overwrites nothing."""
    written = write_project(folder)
    enter = [] if folder.resolve() == Path.cwd() else [f"cd {shlex.quote(str(folder))}"]
    steps = [*enter, "guild chat guild.yaml --user alice", f"pytest    # first: {install_hint('test')}"]
    output.show(f"Wrote {', '.join(written)}. Next:\n")
    output.show("\n".join(f"  {step}" for step in steps))


def write_project(folder: Path) -> list[str]:
    """Write the template project into the folder, and return the names of its files."""
    try:
        guild_id = re.sub(r"[^A-Za-z0-9_]+", "-", folder.resolve().name)[:60].strip("-") or "guild"
        project = _project(guild_id)
        if folder.exists() and not folder.is_dir():
            raise InvalidValue(f"{folder} is a file. Name a folder.")
        if taken := [name for name in project if (folder / name).exists() or (folder / name).is_symlink()]:
            raise InvalidValue(
                f"{folder} already has {', '.join(taken)}, so nothing was written. Name another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in project.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise GuildError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    return list(project)


def _project(guild_id: str) -> dict[str, str]:
    # The suffix keeps pytest and the linters from taking these files for part of Guild.
    templates = sorted((files("guild.cli") / "template").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".in"): Template(file.read_text(encoding="utf-8")).substitute(id=guild_id)
        for file in templates
    }

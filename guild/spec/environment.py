"""Loads a guild's `env_file` into this process's environment."""

from pathlib import Path

from dotenv import load_dotenv

from guild.core.errors import describe
from guild.spec.parsing.paths import label, locate
from guild.spec.problems import Finding


def load_env_file(written: str | None, source: Path | None) -> list[Finding]:
    """Set the variables that are not set yet, and report what prevents that. The file need not exist."""
    if written:
        path = locate(written, source.parent if source else Path())
        try:
            load_dotenv(path, encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            return [Finding(("env_file",), f"Cannot read {label(path)} as UTF-8 text: {describe(error)}")]
    return []

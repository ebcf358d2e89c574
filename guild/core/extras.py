"""The command that installs one of Guild's optional extras, for use in error messages."""

import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "guild-agents"


def install_hint(extra: str) -> str:
    """Return a shell command that installs an extra's libraries for the running Python.

    Guild itself is on no package index, so the command names the libraries and not the extra. That also
    leaves the installed copy of Guild as it is.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", *_requirements(extra)])


def _requirements(extra: str) -> list[str]:
    try:
        declared = metadata.requires(DISTRIBUTION) or []
    except metadata.PackageNotFoundError:  # Guild is being run from a checkout that was never installed.
        return [f"{Path(__file__).parents[2]}[{extra}]"]
    marked = re.compile(rf"""(.+?)\s*;\s*extra == ["']{re.escape(extra)}["']""")
    return [match[1] for line in declared if (match := marked.fullmatch(line))]

"""How to start an agent's child process."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple


class Program(NamedTuple):
    command: tuple[str, ...]
    folder: Path
    agent: str
    properties: dict[str, Any]
    timeout: float

    def __str__(self) -> str:
        return f"`{shlex.join(self.command)}`"

"""Exit codes. A command raises a `GuildError`, and `main` prints it and ends with its code."""

from guild.core.errors import DefinitionError, GuildError, UnknownAgent

FAILED = 1
MISUSED = 2
"""A bad call or a bad guild file: the same command would fail again."""
INTERRUPTED = 130


def exit_code(error: GuildError) -> int:
    # `SpecError` and `InvalidValue` are both a `ValueError`.
    return MISUSED if isinstance(error, ValueError | DefinitionError | UnknownAgent) else FAILED

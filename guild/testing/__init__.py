"""Test your own agents. pytest finds the fixture `run_guild` by itself; these names are for annotations."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = ["CheckFailed", "GuildUnderTest"]

if _TYPE_CHECKING:
    from guild.testing.failures import CheckFailed
    from guild.testing.harness import GuildUnderTest
else:
    # Loaded on first use, because every pytest run in the environment imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'guild.testing' has no attribute {name!r}")
        return getattr(_import_module("guild.testing.harness"), name)

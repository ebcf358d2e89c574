"""Durable agents that talk through Redis Streams.

The names in `guild._public`, imported from here, and those that `guild.gateway`, `guild.testing` and
the adapters in `guild.integrations` export are the public surface. Every other module is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from typing import Any

    from guild._public import *  # noqa: F403
else:
    # Loaded on first use, so that `guild --help` imports neither pydantic nor redis.
    def __getattr__(name: str) -> "Any":
        if name == "__all__" or not name.startswith("_"):
            public = _import_module("guild._public")
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module 'guild' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))

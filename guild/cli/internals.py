"""The one place where commands reach past the public surface of `Guild`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guild.api.guild import Guild
    from guild.client.connection import Connection
    from guild.worker.worker import Worker


def connection_of(guild: "Guild") -> "Connection":
    return guild._connection


def worker_of(guild: "Guild") -> "Worker":
    """Return the worker of a guild that `Guild.run` has opened."""
    assert guild._worker
    return guild._worker

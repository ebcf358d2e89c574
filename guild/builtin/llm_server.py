"""Journals record an error under its module's name, so `ModelError` stays in this one."""

from guild.core.errors import GuildError


class ModelError(GuildError):
    """A model's server cannot be reached or refused the request, or the answer is of no use."""

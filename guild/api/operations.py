"""Hands the operator's tools the parts of a `Guild` that they use, so that they need not import it."""

from copy import copy
from typing import Any

from guild.admin import Admin
from guild.api.guild import Guild
from guild.spec.models import GuildSpec
from guild.telemetry.probes import ProbeTarget


def admin_of(guild: Guild) -> Admin:
    """The operator's queries on a guild. It raises `BrokerError` unless the guild is open."""
    return Admin(guild._connection, guild.id)


def spec_of(guild: Guild) -> GuildSpec | None:
    """The spec that the guild was given, if it was given more than an id."""
    return guild._spec


def summary_of(guild: Guild) -> GuildSpec:
    """That spec, or else one with the name, description and revision that the workers declared."""
    return guild._own_spec()


def declared_doors(guild: Guild) -> dict[str, Any]:
    """The `gateway` section that the workers declared, as of the latest look at the directory."""
    return guild._connection.catalog.about.gateway


def with_strict_keys(guild: Guild) -> Guild:
    """The open guild, but an idempotency key that comes again with other content raises `KeyReused`."""
    strict = copy(guild)
    strict._strict_keys = True
    return strict


def probe_target(guild: Guild) -> ProbeTarget:
    """What the probes report on. The guild need not be open yet."""
    return ProbeTarget(
        guild_id=guild.id,
        blocked_loop_limit=guild.settings.blocked_loop_limit,
        worker=lambda: guild._worker,
        status=lambda: admin_of(guild).status(),
    )

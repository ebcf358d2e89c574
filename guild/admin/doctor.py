"""Examines a guild's server, and says how to mend what would break Guild's promises."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Literal

from guild.client.locator import GuildSource, Locator, read_source
from guild.core.errors import BrokerError, DefinitionError
from guild.core.settings import MIB, Settings
from guild.outbound.catalog import Catalog, find_shards
from guild.streams.broker import Broker
from guild.streams.connect.connector import Connector
from guild.streams.health import check_version, server_config, server_info, wait_refusal
from guild.streams.keys import Keys
from guild.streams.rights import missing_rights

_TIMEOUT = 5.0
_NEARLY_FULL = 0.9

Info = dict[str, str]


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


async def examine(source: GuildSource, url: str | None = None) -> list[Finding]:
    """Check a guild's server. It connects by itself, so it works where opening a `Guild` fails."""
    guild = read_source(source, hosting=False)
    spec = None if isinstance(guild, str) else guild
    keys, settings = Keys(spec.id if spec else str(guild)), spec.settings if spec else None
    findings = []
    async with AsyncExitStack() as exits:
        exits.push_async_callback((locator := Locator(guild, url)).leave)
        try:
            connector = Connector(await locator.enter(memory_will_do=False), keys.prefix)
            exits.callback(connector.close)
            broker = Broker(connector, keys, timeout=_TIMEOUT, patience=_TIMEOUT)
            exits.push_async_callback(broker.close)
            await check_version(broker)
            count = spec.shards if spec else None
            with suppress(BrokerError):  # Whatever hides the stored number is found below.
                count = len(await find_shards(broker, count))
            exits.push_async_callback((shards := await find_shards(broker, count or 1)).close)
            for shard in shards:
                async for finding in _findings(shard, settings):
                    # Of the other shards, only what is wrong and new is said.
                    if not shard.keys.shard:
                        findings.append(finding)
                    elif finding.level != "ok" and finding not in findings:
                        findings.append(
                            replace(finding, detail=f"Shard {shard.keys.shard}: {finding.detail}")
                        )
        except (BrokerError, DefinitionError) as error:
            findings.append(Finding("guild" if findings else "server", "failed", str(error)))
    return findings


async def _findings(broker: Broker, settings: Settings | None) -> AsyncIterator[Finding]:
    await check_version(broker)
    if broker.connector.location.kind == "memory":
        yield Finding("server", "warning", "memory:// keeps nothing.", "Use a real server outside tests.")
        return
    info: Info = {}
    for section in ("server", "persistence", "memory", "replication"):
        info |= await server_info(broker, section)
    yield _server(info, str(broker.connector.location))
    if info:
        yield _persistence(info, await server_config(broker, "appendfsync"))
        yield _eviction(info)
        yield _memory(info)
    if missing := await missing_rights(broker):
        user = broker.connector.location.user
        remedy = f"Run `ACL SETUSER {user} {' '.join(missing)}` as an administrator."
        yield Finding("rights", "failed", f"This user lacks {', '.join(missing)}.", remedy)
        return
    yield Finding("rights", "ok", "This user may run every command that Guild needs.")
    catalog = Catalog(broker, settings)
    directory = await catalog.with_workers()
    if catalog.settings.wait_replicas and (refusal := await wait_refusal(broker)):
        yield Finding("replicas", "failed", refusal)
    elif info:
        yield _replicas(info, catalog.settings.wait_replicas)
    hosted = {agent for worker in directory.workers for agent in worker.agents}
    if not catalog.generation:
        yield Finding(
            "guild",
            "warning",
            "This server does not hold the guild.",
            "Check the id and the URL, or start it with `guild run`.",
        )
    elif unhosted := [agent.id for agent in directory if agent.id not in hosted]:
        yield Finding(
            "guild", "warning", f"No live worker hosts {', '.join(unhosted)}.", "Start one with `guild run`."
        )
    else:
        yield Finding("guild", "ok", "Every agent has a live worker.")


def _server(info: Info, location: str) -> Finding:
    if not info:
        detail = f"{location} refuses INFO, so its persistence, eviction and memory are unknown."
        return Finding(
            "server",
            "warning",
            detail,
            "Grant +info. Workers also use it to tell a failover from a reconnect.",
        )
    name = (
        f"Valkey {info['valkey_version']}"
        if "valkey_version" in info
        else f"Redis {info.get('redis_version', '')}"
    )
    if info.get("role") == "slave":
        return Finding(
            "server",
            "failed",
            f"{name} at {location} is a replica.",
            "Use the primary's URL, or a redis+sentinel:// one.",
        )
    return Finding("server", "ok", f"{name} at {location}.")


def _persistence(info: Info, fsync: str | None) -> Finding:
    check, always = "persistence", "Set `appendfsync always` to lose nothing that was acknowledged."
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return Finding(
            check,
            "failed",
            "The last write to disk failed.",
            "Free some disk space, and read the server's log.",
        )
    if info.get("aof_enabled") != "1":
        detail = (
            "The append-only file is off, so a restart loses all since the last snapshot, if there is one."
        )
        return Finding(check, "warning", detail, "Set `appendonly yes` and `appendfsync always`.")
    if fsync is None:
        return Finding(
            check,
            "warning",
            "The append-only file is on, but CONFIG does not say how often it is synced.",
            always,
        )
    if fsync != "always":
        return Finding(
            check, "warning", f"With appendfsync {fsync}, a crash can lose the last writes.", always
        )
    return Finding(check, "ok", "Every write is on disk before it is acknowledged.")


def _eviction(info: Info) -> Finding:
    policy, remedy = info.get("maxmemory_policy"), "Set `maxmemory-policy noeviction`."
    if policy == "noeviction":
        return Finding("eviction", "ok", "Redis deletes nothing when its memory is full.")
    if policy is None:
        return Finding("eviction", "warning", "The server does not name its eviction policy.", remedy)
    detail = (
        f"With maxmemory-policy {policy}, Redis silently deletes the guild's keys when its memory is full."
    )
    return Finding("eviction", "failed", detail, remedy)


def _memory(info: Info) -> Finding:
    used, limit = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    if not limit:
        detail = f"{used / MIB:,.0f} MiB used, with no limit, so a flood can get the server killed."
        return Finding("memory", "warning", detail, "Set `maxmemory` to about half of the machine's memory.")
    detail = f"{used / MIB:,.0f} of {limit / MIB:,.0f} MiB used."
    if used < _NEARLY_FULL * limit:
        return Finding("memory", "ok", detail)
    remedy = "Raise `maxmemory`, or let the backlog drain."
    return Finding(
        "memory",
        "warning" if used < limit else "failed",
        f"{detail} At the limit, sends are refused.",
        remedy,
    )


def _replicas(info: Info, wanted: int) -> Finding:
    connected = int(info.get("connected_slaves", 0))
    detail = f"{connected} connected, and a send waits for {wanted}."
    if connected < wanted:
        return Finding(
            "replicas", "failed", detail, "Bring the replicas back, or lower settings.wait_replicas."
        )
    if connected and not wanted:
        return Finding(
            "replicas",
            "warning",
            f"{detail} A failover can lose the last sends.",
            "Set settings.wait_replicas to 1.",
        )
    return Finding("replicas", "ok", detail)

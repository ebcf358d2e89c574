"""Finds out whether a server can keep Guild's promises."""

from contextlib import suppress

from guild.core.errors import BrokerError, Unavailable
from guild.streams.broker import Broker
from guild.streams.connect.connector import parse_info
from guild.streams.rights import missing_rights


async def server_info(broker: Broker, section: str) -> dict[str, str]:
    """A section of INFO, which hosted servers offer even when CONFIG is off. Empty if it is refused."""
    try:
        return parse_info(await broker.call("INFO", section))
    except Unavailable:
        raise
    except BrokerError:
        return {}


async def server_config(broker: Broker, name: str) -> str | None:
    """One of the server's settings, or None where CONFIG is turned off, as on most hosted servers."""
    try:
        reply = await broker.call("CONFIG", "GET", name)
    except Unavailable:
        raise
    except BrokerError:
        return None
    return reply[1].decode() if reply else None


async def wait_refusal(broker: Broker) -> str | None:
    """Why the server will not wait for replicas, as `settings.wait_replicas` needs. None if it will."""
    try:
        await broker.call("WAIT", 0, 1)
    except Unavailable:
        raise
    except BrokerError as error:
        return str(error)
    return None


async def check_version(broker: Broker) -> None:
    """Raise if the server cannot be reached, or is too old."""
    await broker.call("PING")
    version = (await server_info(broker, "server")).get("redis_version", "")
    with suppress(ValueError):
        if int(version.partition(".")[0]) < 7:
            raise BrokerError(
                f"The server at {broker.connector.location} is Redis {version}. "
                "Guild needs Redis 7.0 or Valkey 8, or newer."
            )


async def check_server(broker: Broker) -> list[str]:
    """Raise if the server cannot run Guild. Return a warning for each way in which it could lose data."""
    await check_version(broker)
    if broker.connector.location.kind == "memory":
        return []
    if missing := await missing_rights(broker):
        raise BrokerError(
            f"The user of Redis at {broker.connector.location} lacks rights that Guild needs. "
            f"Grant them with: ACL SETUSER {broker.connector.location.user} " + " ".join(missing)
        )
    policy = (await server_info(broker, "memory")).get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        return [
            f"Redis has maxmemory-policy {policy}, so it may evict messages and state. Set it to noeviction."
        ]
    return []

import asyncio
import sys
from pathlib import Path

from guild import Guild
from tests.protocols.conformance.tools import SPEC
from tests.support.gateways import serving
from tests.support.servers import RedisServer

VERSIONS = "2026-07-28", "2025-11-25"


async def main(kit, *more):
    """The kit sends no token, so the gateway has none either, as in development."""
    codes = []
    with RedisServer() as redis:
        for version in VERSIONS:
            async with Guild.run(SPEC, redis.url) as guild, serving(guild, secret=None) as site:
                expected = Path(__file__).with_name(f"expected-failures-{version}.yaml")
                url = f"{site.url}/mcp?user=kit-{version}"
                options = "--url", url, "--requirements", version, "--expected-failures", expected, *more
                codes.append(await (await asyncio.create_subprocess_exec(kit, "server", *options)).wait())
    return any(codes)


sys.exit(asyncio.run(main(*sys.argv[1:])))

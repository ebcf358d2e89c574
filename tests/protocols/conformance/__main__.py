import asyncio
import sys
from pathlib import Path

from guild import Guild
from guild.gateway.identity import HostSignIn
from tests.protocols.conformance.tools import SPEC
from tests.support.gateways import serving
from tests.support.servers import RedisServer

VERSIONS = "2026-07-28", "2025-11-25"


async def run_kit(kit, version, *more):
    with RedisServer() as redis:
        async with Guild.run(SPEC, redis.url) as guild, serving(guild, secret=None) as site:
            # The kit sends no token, and drops a URL's query. So this gateway for development has one user.
            site.app.state.gateway.sign_in = HostSignIn(lambda _: "kit")
            expected = Path(__file__).with_name(f"expected-failures-{version}.yaml")
            options = "--url", f"{site.url}/mcp", "--requirements", version, "--expected-failures", expected
            return await (await asyncio.create_subprocess_exec(kit, "server", *options, *more)).wait()


codes = [asyncio.run(run_kit(sys.argv[1], version, *sys.argv[2:])) for version in VERSIONS]
sys.exit(any(codes))

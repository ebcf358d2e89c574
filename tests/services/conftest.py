import pytest

from guild import Guild
from tests.services.shop import HOOK_SECRET, shop
from tests.support.gateways import serving


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("GUILD_JWT_SECRET", "GUILD_JWKS_URL", "GUILD_JWT_ISSUER", "GUILD_JWT_AUDIENCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOOK_SECRET", HOOK_SECRET)


@pytest.fixture
def spec():
    return shop()


@pytest.fixture
async def guild(spec, redis_url):
    async with Guild.run(spec, redis_url) as running:
        yield running


@pytest.fixture
async def site(guild, redis_url):
    """A gateway that knows only the guild's id, and so none of its classes."""
    async with serving(guild.id, redis_url) as served:
        yield served

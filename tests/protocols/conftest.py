import pytest

from guild import Guild
from tests.protocols.desk import Desk, Gateways, desk_spec


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def guild(redis_url, settings):
    Desk.gates.clear()
    Desk.stopped.clear()
    async with Guild.run(desk_spec(**settings), redis_url) as running:
        yield running


@pytest.fixture
def limits():
    return {}


@pytest.fixture
async def gateways(guild, redis_url, limits):
    running = Gateways(guild.id, redis_url)
    await running.replace(**limits)
    yield running
    await running.close()

import pytest

from guild import Guild
from guild.admin.doctor import examine
from tests.admin import shop
from tests.support.servers import RedisServer

SOUND = {"appendonly": "yes", "appendfsync": "always", "maxmemory": "100mb"}


@pytest.fixture
def server():
    with RedisServer(**SOUND) as started:
        yield started


async def troubles(url, **settings):
    """Those of the server, by check."""
    found = [each for each in await examine(shop.spec(**settings), url) if each.level != "ok"]
    return {
        each.check: (each.level, f"{each.detail} {each.remedy}") for each in found if each.check != "guild"
    }


async def test_a_sound_server_with_and_without_the_guild(server):
    *_, guild = await examine(shop.spec(), server.url)
    assert (guild.level, guild.detail) == ("warning", "This server does not hold the guild.")
    assert server.call("DBSIZE") == 0
    async with Guild.run(shop.spec(), server.url, agents=shop.all_but("mail")):
        assert (await examine("shop", server.url))[-1].detail == "No live worker hosts mail."
        async with Guild.run(shop.spec(), server.url):
            assert {each.level for each in await examine("shop", server.url)} == {"ok"}


@pytest.mark.parametrize(
    ("option", "value", "check", "level", "remedy"),
    [
        ("appendonly", "no", "persistence", "warning", "appendonly yes"),
        ("appendfsync", "everysec", "persistence", "warning", "appendfsync always"),
        ("maxmemory-policy", "allkeys-lru", "eviction", "failed", "noeviction"),
        ("maxmemory", "0", "memory", "warning", "Set `maxmemory`"),
        ("maxmemory", "1", "memory", "failed", "Raise `maxmemory`"),
    ],
)
async def test_a_bad_setting_is_named_with_its_remedy(server, option, value, check, level, remedy):
    server.call("CONFIG", "SET", option, value)
    found = await troubles(server.url)
    assert (list(found), found[check][0]) == ([check], level)
    assert remedy in found[check][1]


async def test_too_few_replicas(server):
    assert (await troubles(server.url, wait_replicas=1))["replicas"][0] == "failed"


@pytest.mark.parametrize(
    ("withheld", "check", "level", "words"),
    [
        ("-xadd", "rights", "failed", "+xadd"),
        ("-config", "persistence", "warning", "CONFIG does not say"),
        ("-info", "server", "warning", "refuses INFO"),
    ],
)
async def test_a_user_with_fewer_rights(server, withheld, check, level, words):
    server.call("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", withheld)
    found = await troubles(server.url.replace("://", "://app:secret@"))
    assert (list(found), found[check][0]) == ([check], level)
    assert words in found[check][1]


async def test_a_wrong_password_is_a_finding_that_does_not_repeat_it(server):
    (finding,) = await examine("shop", server.url.replace("://", "://app:hunter2@"))
    assert (finding.check, finding.level) == ("server", "failed")
    assert "refused the login" in finding.detail
    assert "hunter2" not in finding.detail
